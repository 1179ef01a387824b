"""The Ray launcher on a real Ray: a head with no GPU, and two nodes that each claim to have two."""

import contextlib
import importlib.util
import os
import re
import signal
import subprocess
import sys
from concurrent import futures
from pathlib import Path

import psutil
import pytest

from promptmill import Client, PromptmillError, SamplingParams
from tests.deploy.sandbox import SMALL_ENGINE, daemon, kill_tree, our_processes
from tests.manual.pages import runs
from tests.support import (
    SIM,
    descendants,
    is_alive,
    read_rows,
    ready_workers,
    sentences,
    stop_and_see_nothing_left,
    texts,
    wait_until,
    write_rows,
)

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]

HEAD = "127.0.0.2:6379"
RAY = Path(sys.executable).with_name("ray")
ON_RAY = [*SIM, "--launcher", "ray"]


class Cluster(contextlib.ExitStack):
    def __init__(self, folder):
        super().__init__()
        self._folder = folder
        self.env = dict.fromkeys(("HOME", "TMPDIR", "RAY_TMPDIR"), str(folder)) | {"RAY_USAGE_STATS_ENABLED": "0"}
        self.nodes = {}

    def start(self, host, *options):
        log = self._folder / f"{host}.out"
        log.write_text("")
        command = [RAY, "start", "--block", f"--node-ip-address={host}", *options]
        env = {name: value for name, value in os.environ.items() if name != "CUDA_VISIBLE_DEVICES"} | self.env
        node = self.nodes[host] = self.enter_context(daemon([*command, f"--object-store-memory={10**8}"], log, env))
        wait_until(lambda: "Ray runtime started" in log.read_text() or node.poll() is not None, 120)
        assert node.poll() is None, log.read_text()

    def add_node(self, host):
        self.start(host, f"--address={HEAD}", "--num-cpus=2", "--num-gpus=2")

    def host_of(self, worker):
        (host,) = [host for host, node in self.nodes.items() if psutil.Process(worker["pid"]) in descendants(node.pid)]
        return host


@pytest.fixture(scope="module")
def cluster(sandbox):
    if importlib.util.find_spec("ray") is None:
        pytest.skip("needs Ray, which scripts/test --all installs")
    with Cluster(sandbox) as cluster:
        subprocess.run(
            [RAY, "get-auth-token", "--generate"], env=os.environ | cluster.env, check=True, capture_output=True
        )
        cluster.start("127.0.0.2", "--head", "--port=6379", "--num-cpus=0", "--num-gpus=0", "--include-dashboard=false")
        cluster.add_node("127.0.0.3")
        cluster.add_node("127.0.0.4")
        yield cluster


@pytest.fixture
def shell(cluster, shell):
    shell.env |= cluster.env | {"RAY_ADDRESS": HEAD}
    yield shell
    shell.close()
    wait_until(lambda: not our_processes(), 30)


def serve(shell, *words, timeout_s=90):
    """A standing pool with no key given, and its admin."""
    server = shell.start("serve", *words)
    wait_until(lambda: "Serving" in server.stderr or server.process.poll() is not None, timeout_s)
    assert "Serving" in server.stderr, server.stderr
    keys = Path(re.search(r"keys are in (\S+)", server.stderr)[1])
    return server, shell.enter_context(Client("tcp://127.0.0.1:5557", key=keys / "admin.key"))


def long_job(client, rows=24):
    job = client.submit(sentences(rows), SamplingParams(ignore_eos=True, max_tokens=400))
    wait_until(lambda: job.status()["running"])
    return job


def is_whole(job):
    return [len(text.split()) for text in texts(job.results(timeout=90))] == [400] * job.status()["total"]


def wait_for_successor(client, worker, timeout_s=90):
    def successors():
        return [each for each in ready_workers(client) if each["id"] == worker["id"] and each["pid"] != worker["pid"]]

    return wait_until(successors, timeout_s)[0]


@runs("deploy.md#ray", "command", None)
def test_the_manuals_command_runs_a_file(shell, command):
    write_rows(shell.folder / "prompts.jsonl", prompts := sentences(8))
    command.simulated().run(shell)
    assert [row["text"] for row in read_rows(shell.folder / "answers.jsonl")] == prompts


@runs("deploy.md#ray", None, "program")
def test_the_manuals_program_grows_its_pool_to_every_gpu(shell, program):
    with_gpus = '[0].text)\n    print(sorted(worker["gpus"] for worker in pool.status()["workers"]))'
    printed = program.simulated().replace("[0].text)", with_gpus).run(shell)
    assert printed.splitlines() == ["The capital of France is", str([["0"], ["0"], ["1"], ["1"]])]


def test_a_pool_takes_the_clusters_gpus_behind_keys_and_gives_them_back(shell):
    script = """
from promptmill import Client, Pool, PromptmillError

with Pool("echo", engine="sim", launcher="ray", tensor_parallel_size=2) as pool:
    print(pool.generate("it works")[0].outputs[0].text)
    print([sorted(worker["gpus"]) for worker in pool.status()["workers"]])
    try:
        Client(pool.address).status()
    except PromptmillError as error:
        print("key" in error.message, len(Client(pool.address, key=pool.key_file).status()["workers"]))
pool = Pool("echo", engine="sim", launcher="ray", workers=4)  # and it is never closed
print(sorted(worker["gpus"] for worker in pool.status()["workers"]))
"""
    lines = shell.python("-c", script).stdout.splitlines()
    assert lines == ["it works", str([["0", "1"]] * 2), "True 2", str([["0"], ["0"], ["1"], ["1"]])]
    assert not our_processes() and not list(shell.temporary.iterdir())


def test_a_pool_uses_the_callers_connection_and_says_when_that_is_closed(shell):
    script = """
import ray
from promptmill import Pool, PoolError

ray.init()
with Pool("echo", engine="sim", launcher="ray", workers=1) as pool:
    print(pool.generate("it works")[0].outputs[0].text)
    ray.shutdown()
    try:
        pool.generate("no more", {"ignore_eos": True, "max_tokens": 5000})
    except PoolError as error:
        print(error.message, ray.is_initialized())
"""
    assert shell.python("-c", script).stdout == "it works\nRay was shut down, and the workers with it False\n"


def test_nodes_that_lack_the_package_are_an_error_and_not_a_restart_loop(shell):
    (shell.folder / "nodes" / "promptmill").mkdir(parents=True)
    (shell.folder / "nodes" / "promptmill" / "__init__.py").touch()
    script = f"""
import ray
from promptmill import Pool, PoolError

ray.init(runtime_env=dict(env_vars=dict(PYTHONPATH="{shell.folder}/nodes")), log_to_driver=False)
try:
    Pool("echo", engine="sim", launcher="ray", workers=2)
except PoolError as error:
    open("error", "w").write(error.message)
"""
    shell.python("-c", script, timeout=90)
    assert "No module named 'promptmill." in (shell.folder / "error").read_text()


def test_a_file_run_drains_on_sigterm_and_resumes(shell):
    prompts = sentences(32, words=60)
    write_rows(shell.folder / "in.jsonl", prompts)
    command = ["run", "in.jsonl", "-o", "out.jsonl", *ON_RAY, "--workers", 2, "--step-ms", 50, "--max-num-seqs", 4]
    run = shell.start(*command, "--progress-interval", 0.1)
    before = wait_until(run.completed, 90)
    assert run.stop(signal.SIGTERM) == 143
    again = shell.run(*command, "--progress-interval", 0.1)
    assert before < int(re.search(r'"completed": (\d+)', again.stderr)[1]) < 32
    assert [row["text"] for row in read_rows(shell.folder / "out.jsonl")] == prompts


def test_rays_notices_stay_out_of_the_rows_on_standard_output(shell):
    write_rows(shell.folder / "in.jsonl", prompts := sentences(4, words=100))
    words = ["run", "in.jsonl", *ON_RAY, "--workers", 1, "--step-ms", 20]
    with futures.ThreadPoolExecutor() as threads:
        run = threads.submit(shell.run, *words)
        (worker,) = wait_until(lambda: [each for each in our_processes() if "promptmill.worker" in each.cmdline()], 90)
        worker.parent().kill()
    assert [row["text"] for row in read_rows(run.result().stdout)] == prompts


def test_no_row_is_lost_with_a_worker_its_actor_or_its_node(shell, cluster):
    server, client = serve(shell, *ON_RAY, "--workers", 2, "--step-ms", 5)
    worker = ready_workers(client)[0]
    for kill in (psutil.Process.kill, lambda process: process.parent().kill()):
        job, process = long_job(client), psutil.Process(worker["pid"])
        kill(process)
        worker = wait_for_successor(client, worker)
        assert is_whole(job) and not is_alive(process)
    wait_until(lambda: "Ray has restarted worker" in server.stderr)

    job, host = long_job(client), cluster.host_of(worker)
    kill_tree(cluster.nodes.pop(host).pid)
    try:
        assert cluster.host_of(wait_for_successor(client, worker)) != host
        assert is_whole(job)
    finally:
        cluster.add_node(host)


def test_scaling_takes_gpus_from_ray_and_waits_for_those_that_it_lacks(shell, cluster):
    server, client = serve(shell, *ON_RAY, "--workers", 1, "--step-ms", 5)
    client.scale(4)
    assert len({(cluster.host_of(worker), *worker["gpus"]) for worker in ready_workers(client)}) == 4
    job = long_job(client)
    client.scale(2)
    assert is_whole(job) and client.status()["totals"]["retries"] == 0
    client.scale(4)
    assert sorted(worker["rank"] for worker in ready_workers(client)) == [0, 1, 2, 3]

    with pytest.raises(PromptmillError, match="only 4 of 6"):
        client.scale(6)
    assert "Waiting for Ray to place 2 of 6 workers, each with 1 CPU and 1 GPU" in server.stderr
    cluster.add_node("127.0.0.5")
    try:
        client.scale(6)
        assert server.stop(signal.SIGTERM) == 0
        assert len(re.findall(r"Waiting for Ray to place \d of 6", server.stderr)) == 1
    finally:
        kill_tree(cluster.nodes.pop("127.0.0.5").pid)


def test_no_process_outlives_an_owner_that_is_killed(shell):
    server, client = serve(shell, *ON_RAY, "--workers", 2)
    actors = [psutil.Process(worker["pid"]).parent() for worker in ready_workers(client)]
    tree = {*actors, *(process for actor in actors for process in descendants(actor.pid))}
    server.stop(signal.SIGKILL)
    wait_until(lambda: not any(map(is_alive, tree)), 10)


def test_workers_on_ray_join_a_broker_that_is_already_there(shell):
    shell.run("keys", "keys")
    shell.start_listening("broker", "--key", "keys/broker.key", bind="tcp://127.0.0.2:*")
    words = ["--broker", "file:address", "--key", "keys/worker.key", "--exit-when-done"]
    workers = shell.start("worker", *ON_RAY, "--workers", 1, *words)
    with Client(f"file:{shell.folder}/address", key=shell.folder / "keys" / "client.key") as client:
        assert texts(client.submit("it works").results(timeout=90)) == ["it works"]
    assert workers.process.wait(60) == 0


@pytest.mark.parametrize(
    ("words", "address", "status", "cause"),
    [
        (["--model", "/absent/model", "--launcher", "ray", "--workers", 3], HEAD, 1, "/absent/model does not exist"),
        ([*ON_RAY, "--bind", "ipc://broker"], HEAD, 2, "other nodes cannot reach"),
        (ON_RAY, "127.0.0.2:1", 1, "cannot join the Ray cluster at 127.0.0.2:1"),
        (ON_RAY, "ray://127.0.0.2:10001", 2, "HOST:PORT"),
    ],
)
def test_a_start_that_fails_gives_its_cause_once(shell, words, address, status, cause):
    shell.env["RAY_ADDRESS"] = address
    errors = shell.run("run", "--prompt", "hello", *words, status=status).stderr
    assert errors.count(cause) == 1 and "estart" not in errors


@pytest.mark.vllm
def test_real_vllm_is_restarted_with_its_actor_and_dies_with_its_owner(shell, model_folder):
    (shell.folder / "model").symlink_to(model_folder)
    engine = ["--model", "./model", *SMALL_ENGINE, "--max-num-seqs", 4]
    server, client = serve(shell, *engine, "--launcher", "ray", "--workers", 1, timeout_s=300)
    job = client.submit(["The capital of France is"] * 40, SamplingParams(temperature=0, max_tokens=16))
    wait_until(lambda: job.status()["completed"], 120)
    (worker,) = ready_workers(client)
    psutil.Process(worker["pid"]).parent().kill()
    assert job.status()["completed"] < 40
    worker = wait_for_successor(client, worker, 300)
    answers = texts(job.results(timeout=300))
    assert len(answers) == 40 and len(set(answers)) == 1 and "Paris" in answers[0]

    engine = descendants(worker["pid"])
    assert any("EngineCore" in " ".join(process.cmdline()) for process in engine)
    for process in engine:
        if "resource_tracker" not in " ".join(process.cmdline()):  # which has to free the shared memory
            process.suspend()  # as one that hangs in a kernel, which never notices that its parent is gone
    stop_and_see_nothing_left(server, engine)


@pytest.mark.vllm
def test_a_model_that_vllm_cannot_load_is_not_tried_again(shell):
    (shell.folder / "model").mkdir()
    words = ["--model", "./model", *SMALL_ENGINE, "--launcher", "ray"]
    errors = shell.run("run", "--prompt", "hello", *words, status=1).stderr
    assert errors.count("could not start") == 1 and "estart" not in errors
    assert "config.json" in Path(re.search(r"Its log is (\S+)", errors)[1]).read_text()
