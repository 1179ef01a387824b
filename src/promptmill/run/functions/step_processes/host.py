"""The parent of the steps' processes. It ends them, and all that they have started, when the run ends or dies.

It never holds the user's data and runs no step, since a process whose libraries have started their threads is not safe
to fork.
"""

import importlib
import multiprocessing
import os
import signal
import sys
from contextlib import suppress
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from multiprocessing.reduction import recv_handle
from typing import NoReturn

import psutil

from promptmill.processes.death_signal import adopt_orphans, signal_when_gone

from .line import serve
from .serving import Server
from .shipping import let_multiprocessing_send_definitions


class Host:
    """The run calls its methods, and gives each process a number."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._processes: dict[int, BaseProcess] = {}

    def prepare(self, path: list[str], argv: list[str], libraries: list[str]) -> None:
        """Import the libraries, so that no process has to."""
        sys.path[:], sys.argv[:] = path, argv
        for name in libraries:
            with suppress(Exception):  # The step that needs it will say what is wrong.
                importlib.import_module(name)

    def start(self, number: int) -> None:
        """The process's end of its connection follows the request."""
        with Connection(recv_handle(self._connection)) as connection:
            process = multiprocessing.get_context("fork").Process(target=self._run, args=(connection, os.getpid()))
            process.start()
        self._processes[number] = process

    def end(self, number: int) -> int | None:
        """Kill it with all that it has started, and return its exit status."""
        process = self._processes.pop(number)
        process.kill()
        process.join()
        _kill_children(but={each.pid for each in self._processes.values()})
        return process.exitcode

    def count_computing(self) -> int:
        """How many processes want a core at this moment, with those that steps have started."""
        count = 0
        for process in psutil.Process().children(recursive=True):
            with suppress(psutil.Error):
                count += process.status() == psutil.STATUS_RUNNING
        return count

    def _run(self, connection: Connection, host: int) -> None:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal_when_gone(host, signal.SIGKILL)
        adopt_orphans()  # So the host's own orphans are always those of a process that has ended.
        self._connection.close()
        # The run learns of a crash when the connection closes, so no child of a step may hold it.
        os.set_inheritable(connection.fileno(), False)
        os.register_at_fork(after_in_child=connection.close)
        # Otherwise every process would draw the same numbers. Python's own generator sees to that by itself.
        for name in ("numpy.random", "torch"):
            if name in sys.modules:
                sys.modules[name].seed()
        let_multiprocessing_send_definitions()
        serve(connection, Server())


def _kill_children(but: set[int | None]) -> None:
    """Each one's own children then become ours, so this goes on until none is left."""
    while children := [child.pid for child in psutil.Process().children() if child.pid not in but]:
        for pid in children:
            os.kill(pid, signal.SIGKILL)
        for pid in children:
            os.waitpid(pid, 0)


def _end(*_: object) -> NoReturn:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    _kill_children(but=set())
    os._exit(0)


def main() -> None:
    """Its arguments are the run's process id, and the file descriptor of the connection."""
    run, descriptor = map(int, sys.argv[1:])
    os.set_inheritable(descriptor, False)
    adopt_orphans()
    signal.signal(signal.SIGTERM, _end)
    signal_when_gone(run, signal.SIGTERM)
    connection = Connection(descriptor)
    serve(connection, Host(connection))
    _end()


if __name__ == "__main__":
    main()
