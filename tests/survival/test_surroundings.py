"""A terminal closes, a reader stops reading, or a cleaner removes our folders."""

import fcntl
import os
import pty
import shutil
import signal
import subprocess
import sys
import termios

import pytest

from promptmill import Client
from tests.support import SIM, descendants, read_rows, ready_workers, sentences, texts, wait_until, write_rows


def start(shell, *words, **streams):
    shell.env.pop("PYTHONUNBUFFERED", None)
    command = [sys.executable, "-m", "promptmill", *map(str, words)]
    process = shell.enter_context(subprocess.Popen(command, cwd=shell.folder, env=shell.env, **streams))
    shell.callback(process.kill)
    return process


def is_nearly_full(pipe):
    unread = int.from_bytes(fcntl.ioctl(pipe, termios.FIONREAD, bytes(4)), sys.byteorder)
    return unread > fcntl.fcntl(pipe, fcntl.F_GETPIPE_SZ) - 8192


@pytest.mark.parametrize("stderr", [subprocess.DEVNULL, subprocess.STDOUT])
@pytest.mark.slow
def test_a_run_ends_on_sigterm_though_nobody_reads_its_output(shell, stderr):
    write_rows(shell.folder / "in.jsonl", sentences(3000))
    words = ["run", "in.jsonl", *SIM, "--step-ms", 0, "--state", "state", "--progress-interval", 0]
    run = start(shell, *words, stdout=subprocess.PIPE, stderr=stderr)
    wait_until(lambda: is_nearly_full(run.stdout))
    run.terminate()
    assert run.wait(30) == 143


@pytest.mark.slow
def test_a_run_drains_when_its_terminal_closes(shell):
    write_rows(shell.folder / "in.jsonl", ["a", "b " * 300])
    words = ["run", "in.jsonl", "-o", "out.jsonl", "--order", "finished", *SIM]
    window, terminal = pty.openpty()
    run = start(
        shell,
        *words,
        "--step-ms",
        10,
        stdin=terminal,
        stdout=terminal,
        stderr=terminal,
        start_new_session=True,
        preexec_fn=lambda: (signal.signal(signal.SIGHUP, signal.SIG_DFL), fcntl.ioctl(0, termios.TIOCSCTTY, 0)),
    )
    os.close(terminal)
    output = shell.folder / "out.jsonl"
    wait_until(lambda: output.exists() and output.stat().st_size)
    os.close(window)
    assert run.wait(30) == 143
    shell.run(*words, "--crash-on", "b")
    assert len(read_rows(output)) == 2


def test_under_nohup_a_closed_terminal_changes_nothing(shell):
    write_rows(shell.folder / "in.jsonl", ["a", "b " * 100])
    words = ["run", "in.jsonl", *SIM, "--step-ms", 10]
    run = start(shell, *words, stdout=subprocess.PIPE, preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_IGN))
    run.stdout.readline()
    run.send_signal(signal.SIGHUP)
    assert run.wait(30) == 0


POOL = """
import sys, promptmill
with promptmill.Pool("echo", "state", engine="sim", step_ms=1) as pool:
    print(pool.address, flush=True)
    sys.stdin.read()
"""


def test_the_worker_and_the_broker_restart_after_a_cleaner_has_removed_their_folders(shell):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    owner = shell.enter_context(
        subprocess.Popen([sys.executable, "-c", POOL], cwd=shell.folder, env=shell.env, **pipes)
    )
    with Client(owner.stdout.readline().strip()) as client:
        for victim in ("promptmill.worker", "promptmill.broker"):
            for folder in [*shell.temporary.iterdir(), shell.folder / "state/logs"]:
                shutil.rmtree(folder)
            [process] = [each for each in descendants(owner.pid) if victim in each.cmdline()]
            process.kill()
            wait_until(lambda process=process: {each["pid"] for each in ready_workers(client)} - {process.pid})
            assert texts(client.generate("live", timeout=30)) == ["live"]
            assert texts(client.submit("stored").results(timeout=30)) == ["stored"]
            assert {folder.stat().st_mode & 0o777 for folder in shell.temporary.iterdir()} == {0o700}
