"""A state folder on a file system where each host has locks of its own."""

import os
import signal
import subprocess
import sys

import pytest
from filelock import SoftFileLease

from promptmill import locks
from tests.support import SIM, Running, read_rows, sentences, wait_until, write_rows

# The command runs as on such a host: it has a name of its own, and every lock that it asks for is granted.
_ON_A_HOST = """
import fcntl, runpy, socket, sys
name = sys.argv.pop(1)
socket.gethostname = lambda: name
fcntl.flock = lambda *_: None
from promptmill import locks
locks._LEASE_S, locks._RENEWAL_S = 3.0, 0.2
runpy.run_module("promptmill", run_name="__main__")
"""


def start_on(shell, host, *words):
    running = Running([sys.executable, "-c", _ON_A_HOST, host, *words], shell.folder, shell.env)
    shell.callback(running.close)
    return running


def test_a_killed_holder_that_nobody_has_waited_for_delays_no_one(tmp_path, monkeypatch):
    code = "import os, pathlib; from promptmill import locks\n"
    code += "with locks.holding_against_all_hosts(pathlib.Path('a.lock')): os.kill(os.getpid(), 9)"
    with subprocess.Popen([sys.executable, "-c", code], cwd=tmp_path) as killed:
        os.waitid(os.P_PID, killed.pid, os.WEXITED | os.WNOWAIT)
        assert (tmp_path / "a.lease").exists()
        acquire = SoftFileLease.acquire
        monkeypatch.setattr(SoftFileLease, "acquire", lambda lease, timeout: acquire(lease, timeout=0))
        with locks.holding_against_all_hosts(tmp_path / "a.lock") as is_ours:
            assert is_ours


@pytest.mark.slow
def test_a_broker_on_a_second_host_is_refused_until_the_first_is_dead(shell):
    def start(host):
        return start_on(shell, host, "broker", "--state", "pool", "--bind", "tcp://127.0.0.1:*", "--address-file", host)

    first = start("one")
    wait_until((shell.folder / "one").exists, 60)
    second = start("two")
    assert second.process.wait(60) == 1 and "in use by another broker" in second.stderr
    assert "one" in (shell.folder / "pool" / "broker.lease").read_text()
    first.stop(signal.SIGKILL)
    start("three")
    wait_until((shell.folder / "three").exists, 60)


@pytest.mark.slow
def test_a_run_on_a_second_host_is_refused_until_the_first_is_dead(shell):
    write_rows(shell.folder / "in.jsonl", sentences(3, words=200))
    words = ["run", "in.jsonl", "-o", "out.jsonl", *SIM]
    first = start_on(shell, "one", *words, "--step-ms", "5000")
    wait_until((shell.folder / "out.jsonl.state" / "manifest.json").exists, 60)
    second = start_on(shell, "two", *words)
    assert second.process.wait(60) == 1 and "another run is using" in second.stderr
    first.stop(signal.SIGKILL)
    assert start_on(shell, "three", *words, "--step-ms", "0").process.wait(100) == 0
    assert len(read_rows(shell.folder / "out.jsonl")) == 3
