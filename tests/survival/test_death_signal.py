"""An engine's processes die with their parent, however vLLM starts them."""

import contextlib
import os
import signal

import psutil
import pytest

from tests.support import SIM, descendants, is_alive, wait_until

# The simulated engine starts a child and a grandchild while it loads, as vLLM starts its core and its ranks.
ENGINE = """
import multiprocessing, os, pathlib, signal, sys

def live(depth):
    if depth:
        multiprocessing.get_context(os.environ["METHOD"]).Process(target=live, args=[depth - 1]).start()
    pathlib.Path(f"{os.getpid()}.pid").touch()
    signal.pause()

if "promptmill.worker" in sys.orig_argv:
    from promptmill.worker.engines.sim.engine import SimEngine

    def load(self, load=SimEngine.load):
        multiprocessing.get_context(os.environ["METHOD"]).Process(target=live, args=[1]).start()
        return load(self)

    SimEngine.load = load
"""


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_an_engines_processes_end_when_all_of_ours_are_killed_at_once(shell, method):
    (shell.folder / "sitecustomize.py").write_text(ENGINE)
    path = os.pathsep.join([str(shell.folder), shell.env.get("PYTHONPATH", "")])
    shell.env |= {"METHOD": method, "PYTHONPATH": path}
    server, _ = shell.start_listening("serve", *SIM)
    wait_until(lambda: "Serving" in server.stderr and len(list(shell.folder.glob("*.pid"))) == 2)
    engines = {psutil.Process(int(file.stem)) for file in shell.folder.glob("*.pid")}
    ours = [server.process, *descendants(server.pid) - engines]
    assert all(map(is_alive, engines))
    # They are frozen first, so that no guardian can act.
    for number in (signal.SIGSTOP, signal.SIGKILL):
        for process in ours:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.send_signal(number)
    wait_until(lambda: not any(map(is_alive, engines)), 10)
