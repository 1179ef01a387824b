"""An engine's shared memory outlives its processes, unless Python's resource tracker gets the time to free it."""

import signal
import sys

import psutil
import pytest

from tests.support import Running, descendants, is_alive, shared_memory, wait_until

CHILD = """
import signal
from multiprocessing.shared_memory import SharedMemory
memory = SharedMemory(create=True, size=1)
print("made", flush=True)
signal.pause()
"""
PARENT = """
import signal
from pathlib import Path
from promptmill.processes import Child
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
child = Child("holder", {}, Path("log"), {"PYTHONPATH": "."})
signal.sigwait([signal.SIGUSR1])
child.end()
"""


@pytest.mark.parametrize("name", ["SIGUSR1", "SIGKILL"], ids=["the parent ends it", "the parent is killed"])
def test_a_childs_shared_memory_goes_with_it(shell, name):
    (shell.folder / "holder.py").write_text(CHILD)
    (log := shell.folder / "log").touch()
    parent = Running([sys.executable, "-c", PARENT], shell.folder, shell.env)
    shell.callback(parent.close)
    wait_until(lambda: "made" in log.read_text() and len(psutil.Process(parent.pid).children()) == 2)
    tree = descendants(parent.pid)
    [file] = shared_memory(tree)
    parent.stop(signal.Signals[name])
    wait_until(lambda: not any(map(is_alive, tree)), 10)
    assert not file.exists()
