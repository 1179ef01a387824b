"""A network namespace for cluster managers, which listen widely and probe outside addresses."""

import contextlib
import ctypes
import os
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path

import psutil
import pytest

from tests.support import EXACT_FLAGS, descendants, is_alive, wait_until

SMALL_ENGINE = [*EXACT_FLAGS, "--kv-cache-memory-bytes", str(2**29)]

_CLONE_NEWNET = 0x40000000


@contextlib.contextmanager
def only_loopback():
    if not shutil.which("ip"):
        pytest.skip("needs iproute2's ip command")
    libc = ctypes.CDLL(None, use_errno=True)
    with Path("/proc/thread-self/ns/net").open() as outside:
        if libc.unshare(_CLONE_NEWNET) != 0:
            pytest.skip(f"cannot make a network namespace: {os.strerror(ctypes.get_errno())}")
        try:
            subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
            # With no address but 127.0.0.1, the C library takes it that there is no IPv4.
            subprocess.run(["ip", "address", "add", "127.0.0.2/8", "dev", "lo"], check=True)
            assert socket.if_nameindex() == [(1, "lo")]
            with tempfile.TemporaryDirectory(dir="/tmp") as folder:  # short enough for sockets
                yield Path(folder)
        finally:
            assert libc.setns(outside.fileno(), _CLONE_NEWNET) == 0


@contextlib.contextmanager
def daemon(command, log, env):
    with log.open("a") as output:
        process = subprocess.Popen(map(str, command), env=env, stdin=subprocess.DEVNULL, stdout=output, stderr=output)
    try:
        yield process
    finally:
        if process.poll() is None:
            kill_tree(process.pid)
        process.wait()


def kill_tree(pid):
    tree = [psutil.Process(pid), *descendants(pid)]
    for process in tree:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    wait_until(lambda: not any(map(is_alive, tree)))


def our_processes():
    """Every promptmill process below the tests, with the engines' own."""
    found = set()
    for process in descendants():
        with contextlib.suppress(psutil.NoSuchProcess):
            words = process.cmdline()
            if any(word in ("promptmill.worker", "promptmill.broker") or word.startswith("VLLM::") for word in words):
                found.add(process)
    return found
