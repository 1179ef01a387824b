import json
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from promptmill import Client
from promptmill.cli import _COMMANDS
from tests.support import SIM, read_rows, ready_workers, sentences, wait_until, write_rows


@pytest.fixture
def served(shell):
    server, shell.env["PROMPTMILL_BROKER"] = shell.start_listening("serve", *SIM, "--workers", 2, "--step-ms", 2)
    wait_until(lambda: "Serving echo" in server.stderr)
    return server


def test_a_job_is_submitted_listed_read_and_deleted(shell, served):
    write_rows(shell.folder / "in.jsonl", [{"prompt": "a b c", "id": 1}, {"prompt": ""}])
    for _ in range(2):
        assert shell.run("submit", "in.jsonl", "--name", "nightly", "--ttl", "7d").stdout == "nightly\n"
    assert "other prompts" in shell.run("submit", "in.jsonl", "--name", "nightly", "-n", 2, status=1).stderr

    shell.run("results", "nightly", "-o", "out.jsonl", status=3)
    good, bad = read_rows(shell.folder / "out.jsonl")
    assert (good["input"]["id"], good["text"], bad["error"]["message"]) == (1, "a b c", "line 2: the prompt is empty")
    assert "--overwrite" in shell.run("results", "nightly", "-o", "out.jsonl", status=2).stderr
    assert shell.run("jobs").stdout.splitlines()[1].split()[:6] == ["nightly", "echo", "finished", "2", "1", "1"]

    status = json.loads(shell.run("status", "--json").stdout)
    assert [worker["state"] for worker in status["workers"]] == ["ready", "ready"]
    assert status["workers"][0].keys() >= {"id", "pid", "host", "model", "state"}
    assert status["jobs"][0].keys() >= {"name", "model", "state", "total", "completed", "failed", "running"}
    assert status["workers"][0]["id"] in shell.run("status").stdout

    shell.run("delete", "nightly")
    assert "no job named 'nightly'" in shell.run("results", "nightly", status=1).stderr
    assert served.stop(signal.SIGTERM) == 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "key"),
    [(["--task", "embed"], "embedding"), (["-n", 2], "completions"), (["--param", "logprobs=1"], "logprobs")],
)
def test_a_failed_row_that_is_read_before_any_other_has_the_keys_of_its_job(shell, options, key):
    _, shell.env["PROMPTMILL_BROKER"] = shell.start_listening("broker")
    write_rows(shell.folder / "in.jsonl", [{"prompt": ""}, {"prompt": "a b"}])
    name = shell.run("submit", "in.jsonl", *options).stdout.strip()
    [early] = read_rows(shell.run("results", name, "--partial", status=3).stdout)
    shell.start("worker", *SIM)
    failed, good = read_rows(shell.run("results", name, status=3).stdout)
    assert good[key] and list(early) == list(failed) == list(good)


@pytest.mark.slow
def test_a_job_is_cancelled_read_in_part_and_resumed(shell, served):
    slow = {"prompt": "slow", "sampling_params": {"ignore_eos": True, "max_tokens": 1500}}
    write_rows(shell.folder / "in.jsonl", [slow, {"prompt": "quick"}])
    name = shell.run("submit", "in.jsonl").stdout.strip()
    with Client(shell.env["PROMPTMILL_BROKER"]) as client:
        client.job(name).result(1)
        client.pause_generation(mode="keep")  # however long the command takes to start
        shell.run("cancel", name)
        client.resume_generation()
    assert [row["text"] for row in read_rows(shell.run("results", name, "--partial").stdout)] == ["quick"]
    shell.run("retry", name)
    assert [row["index"] for row in read_rows(shell.run("results", name, "--follow").stdout)] == [1, 0]


@pytest.mark.slow
def test_an_unnamed_submit_that_is_interrupted_leaves_no_job(shell, served):
    command = [sys.executable, "-m", "promptmill", "submit", "-"]
    with Client(shell.env["PROMPTMILL_BROKER"]) as client:
        with subprocess.Popen(command, stdin=subprocess.PIPE, env=shell.env) as submit:
            submit.stdin.write(b"a line that is long enough to fill the first look at the input\n" * 20_000)
            submit.stdin.flush()
            wait_until(client.jobs)
            submit.send_signal(signal.SIGINT)
            assert submit.wait() == 130
        assert client.jobs() == []


def test_a_job_from_a_file_has_its_columns_as_metadata_in_python(shell, served):
    write_rows(shell.folder / "in.jsonl", [{"prompt": "a", "id": "007"}])
    name = shell.run("submit", "in.jsonl").stdout.strip()
    with Client(shell.env["PROMPTMILL_BROKER"]) as client:
        assert client.job(name).result(0).metadata == {"prompt": "a", "id": "007"}


@pytest.mark.slow
def test_the_results_of_several_files_name_their_source(shell, served):
    for name in "ab":
        write_rows(shell.folder / f"{name}.jsonl", [name])
    job = shell.run("submit", "a.jsonl", "b.jsonl").stdout.strip()
    assert [row["source"] for row in read_rows(shell.run("results", job).stdout)] == ["a.jsonl", "b.jsonl"]


def test_a_job_from_python_is_read_by_the_command(shell, served):
    with Client(shell.env["PROMPTMILL_BROKER"]) as client:
        client.submit(["a b"], name="py", metadata=[{"id": 7}])
    [row] = read_rows(shell.run("results", "py").stdout)
    assert (row["input"], row["text"]) == ({"prompt": "a b", "metadata": {"id": 7}}, "a b")


@pytest.mark.slow
def test_a_run_on_a_pool_resumes_and_leaves_no_job_there(shell, served):
    write_rows(shell.folder / "in.jsonl", ["quick", " ".join(["slow"] * 1500)])
    address = shell.env["PROMPTMILL_BROKER"]
    command = ["run", "in.jsonl", "-o", "out.jsonl", "--broker", address, "--progress-interval", 0.05]
    first = shell.start(*command)
    wait_until(first.completed)
    assert first.stop(signal.SIGINT) == 130
    with Client(address) as client:
        wait_until(lambda: client.status()["jobs"] == [], timeout_s=5)
        assert "1,500 tokens in" in shell.run(*command).stderr
        assert client.jobs() == []


def test_a_worker_exits_when_the_pools_jobs_are_done(shell):
    _, address = shell.start_listening("broker", bind="tcp://[::1]:*")
    worker = shell.start("worker", "--broker", address, *SIM, "--exit-when-done")
    with Client(address) as client:
        wait_until(lambda: ready_workers(client))
        assert client.generate("direct over IPv6")[0].outputs[0].text == "direct over IPv6"
        assert client.status()["broker"]["relayed_outputs"] == 0
        assert worker.process.wait(30) == 0


def test_a_job_waits_for_the_first_worker(shell):
    _, address = shell.start_listening("broker")
    with Client(address) as client:
        job = client.submit(sentences(3))
        assert "waiting for a worker" in shell.run("jobs", "--broker", address).stdout
        shell.start("worker", "--broker", address, *SIM)
        assert job.wait().items() >= {"model": "echo", "completed": 3}.items()


def test_a_second_broker_is_refused_the_folder_and_the_address(shell):
    _, address = shell.start_listening("broker", bind=f"ipc://{shell.temporary}/broker")
    assert "in use by another broker" in shell.run("broker", "--bind", "tcp://127.0.0.1:*", status=1).stderr
    assert "already in use" in shell.run("broker", "--bind", address, "--state", "other", status=1).stderr


def test_an_absent_broker_is_a_clear_error(shell):
    words = ["--broker", f"ipc://{shell.temporary}/none", "--connect-timeout", 0.2]
    assert "no broker answered" in shell.run("status", *words, status=1).stderr


@pytest.mark.parametrize("command", _COMMANDS)
def test_each_commands_help_has_an_example(shell, command):
    assert f"Example:\n    promptmill {command}" in shell.call(command, "--help").stdout


@pytest.mark.slow
def test_whoever_waits_for_a_stored_job_is_told_that_it_has_no_worker(shell, served, caplog):
    address = shell.env["PROMPTMILL_BROKER"]
    with Client(address) as client, ThreadPoolExecutor() as threads:
        job = client.submit("a", model="other")
        threads.submit(job.wait, 60)
        wait_until(lambda: "Waiting for a worker with other" in caplog.text)
        job.cancel()


def test_a_run_is_refused_a_model_that_the_pool_lacks(shell, served):
    said = shell.run(
        "run", "--prompt", "a", "--broker", shell.env["PROMPTMILL_BROKER"], "--model", "typo", status=1
    ).stderr
    assert "typo" in said and "echo" in said


def test_metadata_with_keys_that_are_not_text_can_be_read(shell, served):
    metadata = {(1, (2, 3)): "tuple", b"k": "bytes", 4: "number"}
    with Client(shell.env["PROMPTMILL_BROKER"]) as client:
        assert client.submit("a", name="odd", metadata=metadata).result(0).metadata == metadata
    [row] = read_rows(shell.run("results", "odd").stdout)
    assert row["input"]["metadata"] == {"[1, [2, 3]]": "tuple", "b'k'": "bytes", "4": "number"}
