"""A load shows its phase, and ends when it makes no progress."""

import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from promptmill import Client, Pool, PoolError
from promptmill.protocol.messages import Loading
from promptmill.worker import load_watch
from promptmill.worker.engines import EngineSpec
from promptmill.worker.engines.options import EngineOptions
from promptmill.worker.engines.vllm.startup.model_download import Download
from promptmill.worker.supervision.load_notices import LoadNotices
from promptmill.worker.supervision.settings import Settings
from promptmill.worker.supervision.supervisor import Supervisor
from tests.support import SIM, ready_workers, wait_until

FOR_EVER_MS = 10**6


def append(log, text):
    with log.open("a") as file:
        file.write(text)


def test_workers_that_could_not_start_never_look_ready_or_retired(tmp_path):
    settings = Settings.of("echo", {"load_ms": FOR_EVER_MS}, engine="sim", workers=1, load_timeout=0.1)
    supervisor = Supervisor(settings, f"ipc://{tmp_path}/none", tmp_path, tmp_path)
    with pytest.raises(PoolError, match="no progress"):
        wait_until(supervisor.poll)
    assert not supervisor.mains_are_ready and not supervisor.is_retired


def test_a_load_that_hangs_ends_with_an_error_that_names_its_log(tmp_path):
    with pytest.raises(PoolError, match=r"no progress for 1 s \(starting\).*--load-timeout") as failure:
        Pool("echo", tmp_path, engine="sim", load_ms=FOR_EVER_MS, load_timeout=1)
    assert Path(re.search("Its log is (.*)", failure.value.message)[1]).is_file()


@pytest.mark.slow
def test_each_phase_shows_on_the_terminal_and_in_status_and_a_frozen_load_is_ended(shell):
    serve, address = shell.start_listening("serve", *SIM, "--load-ms", FOR_EVER_MS, "--load-timeout", 5)
    log = shell.folder / "promptmill.state" / "logs" / "worker-0.log"
    with Client(address) as client:
        [worker] = wait_until(lambda: client.status()["workers"])
        job = client.submit("a")
        for line, phase in [
            ("INFO Starting to load model echo...\n", "loading weights"),
            ("INFO Dynamo bytecode transform time: 4.10 s\n", "compiling"),
            ("\rCapturing CUDA graphs (FULL):   0%\rCapturing CUDA graphs (FULL):  50%", "capturing graphs"),
        ]:
            append(log, line)
            wait_until(lambda phase=phase: phase in serve.stderr and phase in job.status()["waiting_for"])
        assert "loading (capturing graphs)" in shell.run("status", "--broker", address).stdout
        os.kill(worker["pid"], signal.SIGSTOP)
    assert serve.process.wait(30) == 1 and "no progress for 5 s (capturing graphs)" in serve.stderr


@pytest.mark.slow
def test_a_worker_that_waits_for_the_pool_to_wake_is_not_timed_out(shell):
    _, address = shell.start_listening("serve", *SIM)
    with Client(address) as client:
        wait_until(lambda: ready_workers(client))
        client.sleep()
        late = shell.start("worker", "--broker", address, *SIM, "--load-timeout", 2.5)
        wait_until(lambda: "waiting for the pool to wake" in late.stderr)  # That takes three seconds.
        client.wake_up()
        wait_until(lambda: len(ready_workers(client)) == 2)


def test_news_in_the_log_a_new_process_and_more_memory_are_progress_but_a_repeated_line_is_not(tmp_path, monkeypatch):
    monkeypatch.setattr(load_watch, "_POLL_S", 0.02)
    log = tmp_path / "log"
    log.write_text("Capturing CUDA graphs, in an earlier life\n")
    script = "import subprocess, sys\nfor line in sys.stdin: exec(line)"
    with subprocess.Popen([sys.executable, "-c", script], stdin=subprocess.PIPE, text=True, bufsize=1) as process:
        watch = load_watch.LoadWatch(EngineSpec("sim", "m", log=str(log)), process.pid)
        seconds = iter(range(10**6))

        def idles_while_it_repeats_itself():
            append(log, f"INFO 12:00:00.{next(seconds)} No available shared memory broadcast block found\n")
            return (watch.current().idle_s or 0) > 0.5

        try:
            for act in (
                lambda: append(log, "Loading safetensors checkpoint shards: 2/30\n"),
                lambda: process.stdin.write("weights = b'x' * 2**26\n"),
                lambda: process.stdin.write("compiler = subprocess.Popen('cat', stdin=subprocess.PIPE)\n"),
            ):
                wait_until(idles_while_it_repeats_itself)
                act()
                wait_until(lambda: (watch.current().idle_s or 0) < 0.5, 5)
            assert watch.current().phase == "starting"
        finally:
            watch.stop()


def test_a_download_counts_whole_files_and_those_that_arrive_but_none_that_was_abandoned(tmp_path):
    blobs, snapshot = tmp_path / "models--lab--m" / "blobs", tmp_path / "models--lab--m" / "snapshots" / "abc"
    download = Download(EngineSpec("vllm", "lab/m", EngineOptions(("--download-dir", str(tmp_path)))))
    assert download.sizes() is None
    blobs.mkdir(parents=True), snapshot.mkdir(parents=True)

    def write(name, size_bytes, at):
        (blobs / name).write_bytes(bytes(size_bytes))
        os.utime(blobs / name, (at, at))

    write("one", 1000, at=0)
    (snapshot / "model-1.safetensors").symlink_to(blobs / "one")
    write("old.incomplete", 1, at=0)
    assert download.sizes() is None
    write("one.killed.incomplete", 2, at=2**32)
    write("two.killed.incomplete", 4, at=2**32)
    write("two.again.incomplete", 300, at=2**32 + 1)
    assert download.sizes() == (1300, None)
    index_bytes = (snapshot / "model.safetensors.index.json").write_text(json.dumps({"metadata": {"total_size": 5000}}))
    assert download.sizes() == (1300 + index_bytes, 5000)


def test_the_terminal_gets_a_line_for_each_phase_and_more_for_a_download(caplog):
    notices = LoadNotices("m", Path("logs"))
    for second in range(100):
        download = Loading("downloading", second * 10**8, 3 * 10**9)
        notices.update(Loading("starting") if second < 5 else download if second < 30 else Loading("compiling"), second)
    assert [message.strip() for message in caplog.messages] == [
        "Loading m. The workers' logs are in logs",
        "00:05 downloading, 500 MB of 3.0 GB",
        "00:15 downloading, 1.5 GB of 3.0 GB",
        "00:25 downloading, 2.5 GB of 3.0 GB",
        "00:30 compiling",
        "01:30 compiling",
    ]
