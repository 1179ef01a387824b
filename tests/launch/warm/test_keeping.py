"""Warm engines from one command to the next. They are simulated."""

import json
import re
import signal

import psutil
import pytest

from promptmill import Pool, PoolError
from promptmill.launch.key_folder import KeyFolder
from promptmill.launch.warm import keepers
from tests.manual.pages import runs
from tests.support import SIM, descendants, is_alive, read_rows, ready_workers, wait_until, write_rows


def sim(model="echo", **options):
    return Pool(model, engine="sim", **options)


def worker_of(pool):
    assert pool.generate(["a b"])[0].text == "a b"
    return ready_workers(pool)[0]["pid"]


def used_worker(model="echo", **options):
    with sim(model, **options) as pool:
        return worker_of(pool)


def warm_processes():
    [engines] = keepers.list_engines()
    return {psutil.Process(engines.pid), *descendants(engines.pid)}


def have_ended(processes):
    return wait_until(lambda: not any(map(is_alive, processes)))


def start_a_long_run(shell, *words):
    write_rows(shell.folder / "long.jsonl", ["a"] * 10)
    flags = ["--step-ms", 5, "--param", "ignore_eos=true", "--max-tokens", 100_000, "--progress-interval", 0.1]
    running = shell.start("run", "long.jsonl", "-o", "out.jsonl", *SIM, "--keep-warm", "1m", *flags, *words)
    wait_until(lambda: re.search(r'"unfinished_response_tokens": [1-9]', running.stderr))
    return running


@runs("keep-warm.md#keeping-a-model-loaded", "example")
def test_the_manuals_commands(shell, example):
    write_rows(shell.folder / "reviews.jsonl", [{"text": "good"}])
    commands = example.replace("--model Qwen/Qwen3-8B", " ".join(SIM)).commands
    first, second, status, stop = (words[1:] for words in commands)

    assert "stays loaded for 15m" in shell.run(*first).stderr
    processes = warm_processes()
    again = shell.run(*second)
    assert "Using the warm engines of echo" in again.stderr and "stays loaded for 15m" in again.stderr
    assert read_rows(again.stdout)[0]["text"] == "Summarise in five words: good"
    assert warm_processes() == processes
    assert re.search(r"echo +- +\d+ +idle, stops in 15m", shell.call(*status).stdout)
    assert shell.call(*stop).stdout == "Stopped echo.\n"
    assert have_ended(processes) and list(shell.temporary.iterdir()) == []
    assert shell.call(*stop).stdout == "No engines are kept warm.\n"


def test_they_stop_when_they_have_been_idle_for_the_latest_time_that_was_given(shell):
    worker = used_worker(keep_warm="1h")
    processes = warm_processes()
    with sim(keep_warm=0.2) as pool:
        assert worker_of(pool) == worker
        # This takes longer than the idle time, which does not run while they are in use.
        [shown] = json.loads(shell.call("status", "--json", "--connect-timeout", 0.4).stdout)["warm"]
        assert (shown["model"], shown["stops_in_s"], worker_of(pool)) == ("echo", None, worker)
    assert have_ended(processes)


def test_idle_engines_yield_their_gpus_and_only_those(shell):
    worker = psutil.Process(used_worker("first", gpus="0", keep_warm="1m"))
    used_worker("second", gpus="1", keep_warm="1m")
    with sim("third", gpus="0"):
        assert not is_alive(worker)
        assert [(each.model, each.gpus) for each in keepers.list_engines()] == [("second", ["1"])]


def test_engines_that_are_in_use_are_neither_shared_nor_stopped(shell):
    with sim(keep_warm="1m") as pool:
        worker, processes = worker_of(pool), warm_processes()
        assert used_worker() != worker
        assert shell.call("stop").stdout == "echo is in use, and stops with its command.\n"
        assert worker_of(pool) == worker
    assert have_ended(processes)


def test_a_model_whose_files_have_changed_is_loaded_anew(shell):
    (shell.folder / "model").mkdir()
    (weights := shell.folder / "model/model.safetensors").write_text("one")
    worker = used_worker("model", keep_warm="1m")
    assert used_worker("model") == worker
    weights.write_text("two")
    assert used_worker("model") != worker and keepers.list_engines() == []


def call_that_fails(pool):
    """It may have changed an engine before it failed."""
    with pytest.raises(PoolError):
        pool.collective_rpc("unknown")


CONTROLS = {
    "reload_weights": lambda pool: pool.reload_weights(".", "v2"),
    "sleep": lambda pool: pool.sleep(),
    "pause": lambda pool: pool.pause_generation(),
    "collective_rpc": call_that_fails,
    "scale": lambda pool: pool.scale(2),
}


@pytest.mark.parametrize(
    "name", ["sleep", *(pytest.param(name, marks=pytest.mark.slow) for name in CONTROLS if name != "sleep")]
)
def test_engines_that_a_control_has_changed_are_not_kept(shell, name):
    (shell.folder / "model.safetensors").write_text("other weights")
    with sim(keep_warm="1m") as pool:
        worker = psutil.Process(worker_of(pool))
        CONTROLS[name](pool)
    assert not is_alive(worker) and keepers.list_engines() == []


@pytest.mark.parametrize("number", [signal.SIGKILL, pytest.param(signal.SIGINT, marks=pytest.mark.slow)])
def test_they_outlast_a_command_that_is_killed_and_drop_its_rows(shell, number):
    running = start_a_long_run(shell)
    processes = warm_processes()
    running.stop(number)
    with sim(step_ms=5) as pool:
        [worker] = ready_workers(pool)
        assert psutil.Process(worker["pid"]) in processes and worker["requests"] == 0
        assert worker_of(pool) == worker["pid"]


@pytest.mark.slow
def test_sigterm_drains_and_stops_them(shell):
    running = start_a_long_run(shell, "--drain-timeout", 0.2)
    processes = warm_processes()
    assert running.stop(signal.SIGTERM) == 143
    assert "Finishing the rows that are running" in running.stderr and have_ended(processes)


@pytest.mark.slow
def test_they_do_not_outlive_their_keeper_and_the_command_says_so(shell):
    running = start_a_long_run(shell)
    processes = warm_processes()
    psutil.Process(keepers.list_engines()[0].pid).kill()
    assert running.process.wait(30) == 1 and "kept the engines warm has ended" in running.stderr
    assert have_ended(processes) and keepers.list_engines() == []


@pytest.mark.slow
def test_an_engine_that_dies_while_idle_is_there_again_for_the_next_command(shell):
    worker = used_worker(keep_warm="1m")
    [engines] = keepers.list_engines()
    psutil.Process(worker).kill()
    assert psutil.Process(used_worker()).ppid() == engines.pid


@pytest.mark.slow
def test_a_load_that_fails_or_is_interrupted_keeps_nothing(shell):
    with pytest.raises(PoolError, match=r"could not start.*made no progress") as failure:
        sim(keep_warm="1m", load_ms=600_000, load_timeout=1)
    assert (shell.folder / failure.value.message.rpartition("Its log is ")[2]).exists()
    running = shell.start("run", "--prompt", "a", *SIM, "--load-ms", 600_000, "--keep-warm", "1m")
    wait_until(lambda: "Loading echo" in running.stderr)
    processes = warm_processes()
    assert running.stop(signal.SIGINT) == 130 and have_ended(processes)


@pytest.mark.slow
def test_each_model_of_a_pool_is_kept_and_no_stored_job_is(shell):
    def workers(**options):
        with sim(gpus="0", **options) as pool:
            pool.add_model("judge", gpus="1")
            assert pool.jobs() == []
            assert [each.text for each in pool.submit(["a"], name="same", model="judge").results()] == ["a"]
            return {worker["model"]: worker["pid"] for worker in ready_workers(pool)}

    assert workers(keep_warm="1m") == workers()


@pytest.mark.slow
def test_of_models_that_take_turns_the_last_one_is_kept(shell):
    with sim(gpus="0", keep_warm="1m") as pool:
        first = psutil.Process(worker_of(pool))
        pool.add_model("judge", gpus="0")
        assert pool.generate(["a"], model="judge")[0].text == "a" and not is_alive(first)
        [judge] = ready_workers(pool)
    assert used_worker("judge", gpus="0") == judge["pid"]


@pytest.mark.slow
def test_a_service_takes_their_gpus_and_a_run_with_keys_cannot_keep_any(shell):
    used_worker(keep_warm="1m")
    processes = warm_processes()
    shell.start_listening("serve", *SIM)
    assert have_ended(processes)
    KeyFolder(shell.folder / "keys").create()
    with_keys = ["--bind", "tcp://127.0.0.1:*", "--key", "keys/broker.key", "--keep-warm", "1m"]
    assert "cannot be kept" in shell.run("run", "--prompt", "a", *SIM, *with_keys, status=2).stderr


def test_a_run_too_short_for_drafts_uses_warm_engines_that_may_draft(shell):
    write_rows(shell.folder / "in.jsonl", ["a"])
    command = ["run", "in.jsonl", *SIM, "--speculate", "auto", "--max-tokens", 8]
    shell.run(*command, "--keep-warm", "1m")
    assert "Using the warm engines" in shell.run(*command).stderr
