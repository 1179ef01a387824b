"""Real processes die, hang and are signalled, with the simulated engine."""

import contextlib
import os
import random
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import msgpack
import psutil
import pytest
import zmq

from promptmill import Client, Pool, SamplingParams
from promptmill.protocol import codec
from tests.support import SIM, descendants, is_alive, ready_workers, sentences, texts, wait_until


@pytest.mark.parametrize("seed", [1, *(pytest.param(seed, marks=pytest.mark.slow) for seed in (2, 3))])
def test_a_stored_job_and_a_live_call_finish_while_workers_and_the_broker_are_killed(shell, seed):
    rng = random.Random(seed)
    broker, address = shell.start_listening("broker")
    shell.start("worker", "--broker", address, *SIM, "--workers", 3, "--step-ms", 5, "--max-num-seqs", 8)
    stored, live = sentences(2000, words=8), sentences(2000, words=7)
    with Client(address) as client, ThreadPoolExecutor() as threads:
        job = client.submit(stored)
        call = threads.submit(lambda: list(client.as_completed(live)))
        victims = ["broker"] * 2 + ["worker"] * 5
        rng.shuffle(victims)
        for victim, after in zip(victims, sorted(rng.sample(range(1, 1200), 7)), strict=True):
            seen = wait_until(lambda after=after: (done := job.status()["completed"]) >= after and done)
            if victim == "worker":
                with contextlib.suppress(ProcessLookupError):
                    os.kill(rng.choice(wait_until(lambda: ready_workers(client)))["pid"], signal.SIGKILL)
            else:
                broker.stop(signal.SIGKILL)
                broker, _ = shell.start_listening("broker", bind=address)
                assert job.status()["completed"] >= seen
        assert job.status()["completed"] < 2000
        assert texts(job.results()) == stored
        assert sorted((index, output.outputs[0].text) for index, output in call.result()) == list(enumerate(live))
        assert len(list(job.results("finished"))) == 2000


def test_a_pool_restarts_its_own_broker():
    with Pool("echo", engine="sim", step_ms=2, max_num_seqs=4) as pool:
        outputs = pool.as_completed(sentences(200))
        first = next(outputs)
        [broker] = [child for child in descendants() if "promptmill.broker" in child.cmdline()]
        broker.kill()
        assert sorted(index for index, _ in [first, *outputs]) == list(range(200))


@pytest.mark.parametrize("option", ["crash_on", "hang_on"])
def test_a_row_that_kills_or_hangs_the_engine_fails_alone(option):
    prompts = sentences(150)
    prompts[77] = "this one is POISON"
    with Pool("echo", engine="sim", workers=2, step_ms=1, stall_timeout=0.5, **{option: "POISON"}) as pool:
        before = {worker["pid"] for worker in ready_workers(pool)}
        outputs = list(pool.submit(prompts).results())
        assert before & {worker["pid"] for worker in ready_workers(pool)}, "the other worker was not spared"
    assert outputs.pop(77).error.code == "engine_crash"
    assert texts(outputs) == prompts[:77] + prompts[78:]


@pytest.mark.slow
def test_a_frozen_workers_rows_run_elsewhere_and_it_is_restarted():
    with Pool("echo", engine="sim", workers=2, step_ms=5, max_num_seqs=4, stall_timeout=1) as pool:
        job = pool.submit(sentences(200))
        frozen = wait_until(lambda: [worker for worker in ready_workers(pool) if worker["requests"]])[0]
        os.kill(frozen["pid"], signal.SIGSTOP)
        assert texts(job.results()) == sentences(200)
        wait_until(lambda: len({worker["pid"] for worker in ready_workers(pool)} - {frozen["pid"]}) == 2)
        assert not psutil.pid_exists(frozen["pid"])


def test_a_dead_clients_live_job_is_cancelled():
    with Pool("echo", engine="sim") as pool:
        script = (
            f"import promptmill; promptmill.Client({pool.address!r}, listen=None).generate('a', {{'ignore_eos': True}})"
        )
        with subprocess.Popen([sys.executable, "-c", script]) as client:
            wait_until(lambda: ready_workers(pool)[0]["requests"])
            client.kill()
        wait_until(lambda: not pool.status()["jobs"] and not ready_workers(pool)[0]["requests"])


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("command", ["serve", "worker"])
def test_no_process_outlives_a_killed_parent(shell, command, frozen):
    parent, address = shell.start_listening(*(["serve", *SIM, "--workers", 2] if command == "serve" else ["broker"]))
    if command == "worker":
        parent = shell.start("worker", "--broker", address, *SIM, "--workers", 2)
    with Client(address) as client:
        workers = wait_until(lambda: len(ready := ready_workers(client)) == 2 and ready)
    tree = descendants(parent.pid)
    if frozen:
        os.kill(workers[0]["pid"], signal.SIGSTOP)
    parent.stop(signal.SIGKILL)
    wait_until(lambda: not any(map(is_alive, tree)), 10)


@pytest.mark.parametrize("to_every_process", [False, True])
def test_sigterm_finishes_what_fits_the_grace_time_and_gives_back_the_rest(shell, to_every_process):
    _, address = shell.start_listening("broker")
    worker = shell.start("worker", "--broker", address, *SIM, "--step-ms", 10, "--drain-timeout", 3)
    with Client(address) as client:
        job = client.submit(["fits", "does not"], [SamplingParams(ignore_eos=True, max_tokens=n) for n in (100, 5000)])
        wait_until(lambda: job.status()["running"] == 2)
        others = descendants(worker.pid) if to_every_process else ()
        worker.process.terminate()
        for process in others:
            process.terminate()
        assert worker.process.wait(15) == 0
        assert job.status().items() >= {"completed": 1, "failed": 0, "running": 0, "suspects": 0}.items()
        shell.start("worker", "--broker", address, *SIM, "--step-ms", 0)
        assert [len(output.outputs[0].token_ids) for output in job.results()] == [100, 5000]


@pytest.mark.parametrize(
    ("frame", "reason"),
    [
        (b"\xc1garbage", "not msgpack"),
        (msgpack.packb([99, "whatever comes later"]), "protocol version 99"),
        (msgpack.packb([codec.VERSION, 1, 0, "ClientHello", {"jobs": 5}]), "bad ClientHello"),
    ],
)
def test_a_bad_message_is_refused_and_harms_no_one(frame, reason):
    with Pool("echo", engine="sim", step_ms=1) as pool, zmq.Context() as context, context.socket(zmq.DEALER) as peer:
        job = pool.submit(sentences(100))
        peer.connect(pool.address)
        peer.send(frame)
        assert reason in codec.decode(peer.recv()).message.reason
        assert texts(job.results()) == sentences(100)


FAULTY_ENGINE = """
import sys

if "promptmill.worker" in sys.orig_argv:
    from promptmill.worker.engines.sim.engine import SimEngine

    def add(self, requests, add=SimEngine.add):
        if any(body.prompt == "poison" for _, body in requests):
            raise ZeroDivisionError
        add(self, requests)

    SimEngine.add = add
"""


def test_a_row_that_raises_in_the_workers_own_code_fails_alone(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(FAULTY_ENGINE)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    with Pool("echo", engine="sim", step_ms=1) as pool:
        good, bad = pool.generate(["a", "poison"], timeout=60)
    assert (texts([good]), bad.error.code) == (["a"], "engine_crash")
    assert "ZeroDivisionError" in bad.error.message
