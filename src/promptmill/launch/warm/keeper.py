"""The keeper: the one process that outlives the command that started it. Its engines never outlive it.

Its workers dial whichever broker a file names, so lending them is writing that file.
"""

import logging
import os
import select
import signal
import socket
import sys
import time
from contextlib import closing
from dataclasses import asdict
from pathlib import Path
from typing import Any

from promptmill.errors import PoolError, PromptmillError
from promptmill.processes.child import read_spec
from promptmill.worker.supervision.settings import Settings
from promptmill.worker.supervision.supervisor import Supervisor

from ..scratch_folder import ScratchFolder
from .conditions import devices_of, model_files
from .keepers import WarmEngines
from .link import SOCKET_NAME, Link

log = logging.getLogger("promptmill")

_POLL_S = 0.05
_REQUEST_S = 2.0  # A command sends its request as soon as it has connected.


class Keeper(logging.Handler):
    """Call `run`, and always `end`. It passes what the supervisor logs on to the borrower."""

    def __init__(self, settings: Settings, conditions: str, borrower: Link) -> None:
        super().__init__()
        self._settings, self._conditions = settings, conditions
        self._borrower: Link | None = borrower
        self._waiting: list[Link] = []  # for the engines to end
        self._keep_s, self._idle_since = settings.keep_warm or 0.0, 0.0
        self._must_drain = False
        self._told: object = None  # what the borrower knows of the workers
        self._scratch = ScratchFolder()
        self._logs, self._address_file = self._scratch.path / "logs", self._scratch.path / "broker-address"
        self._supervisor: Supervisor | None = None
        self._listener = socket.socket(socket.AF_UNIX)

    def run(self, broker: str) -> None:
        """Returns once the engines are of no more use. Raises a PromptmillError if they cannot run."""
        self._logs.mkdir()
        with (self._logs / "keeper.log").open("ab") as output:
            os.dup2(output.fileno(), sys.stderr.fileno())
        self._listener.bind(os.fspath(self._scratch.path / SOCKET_NAME))
        self._listener.listen()
        # A local file may change while it is loaded, and one from the Hub may only be there afterwards.
        self._local_files = model_files(self._settings).local_states
        self._loaded_files: list[Path] | None = None
        self._supervisor = supervisor = Supervisor(
            self._settings, f"file:{self._address_file}", self._logs, self._scratch.path
        )
        self._point_workers_at(broker)
        while not supervisor.has_stopped and (self._borrower or self._is_worth_keeping()):
            readable, _, _ = select.select(list(filter(None, [self._listener, self._borrower])), [], [], _POLL_S)
            self._scratch.restore()
            if self._must_drain:
                supervisor.drain()
            # First, so that whatever a worker or the borrower did before a request counts for that request.
            supervisor.poll()
            if self._loaded_files is None and supervisor.info:
                self._loaded_files = model_files(self._settings).paths
            if self._borrower:
                self._serve_borrower(self._borrower)
            if self._listener in readable:
                self._answer(Link(self._listener.accept()[0]))

    def drain(self) -> None:
        self._must_drain = True

    def end(self, error: PromptmillError | None) -> None:
        """The links close with this process, which tells whoever waits on them that the GPUs are free."""
        if self._supervisor:
            self._supervisor.kill()
        self._scratch.close(keep_logs=bool(error and self._borrower and str(self._logs) in error.message))
        if self._borrower and error:
            self._borrower.send(failed=error.message, code=error.code)
        elif self._borrower:
            self._borrower.send(has_stopped=True)

    def emit(self, record: logging.LogRecord) -> None:
        print(record.getMessage(), file=sys.stderr)
        if self._borrower:
            self._borrower.send(log=record.getMessage(), level=record.levelno)

    def _is_worth_keeping(self) -> bool:
        """Of engines that nobody uses now."""
        assert self._supervisor
        is_usable = self._supervisor.info and not self._supervisor.was_controlled and not self._must_drain
        can_be_found = (self._scratch.path / SOCKET_NAME).exists()  # A cleaner may have removed it.
        return bool(is_usable and can_be_found and self._seconds_left() > 0)

    def _seconds_left(self) -> float:
        return self._idle_since + self._keep_s - time.monotonic()

    def _serve_borrower(self, borrower: Link) -> None:
        assert self._supervisor
        info, mains_are_ready = self._supervisor.info, self._supervisor.mains_are_ready
        if info and self._told != mains_are_ready:
            self._told = mains_are_ready
            borrower.send(info=asdict(info), mains_are_ready=mains_are_ready)
        request = (borrower.receive() or {}).get("request")
        if request == "drain":
            self.drain()
        elif request == "give_back" or borrower.has_ended:
            self._borrower, self._told, self._idle_since = None, None, time.monotonic()
            self._point_workers_at(None)
            self._supervisor.poll()  # Its last control may have ended since we looked.
            if self._is_worth_keeping():
                with closing(borrower):
                    borrower.send(stays_s=self._keep_s)
            else:
                self._waiting.append(borrower)

    def _answer(self, link: Link) -> None:
        message = link.receive(_REQUEST_S) or {}
        request = message.get("request")
        if request == "borrow" and self._suits(message["conditions"]):
            self._borrower = link
            self._keep_s = self._keep_s if message["keep_s"] is None else message["keep_s"]
            self._point_workers_at(message["broker"])
            link.send(is_lent=True)
            self._serve_borrower(link)
            return
        is_in_the_way = request == "make_room" and set(message["devices"]) & set(devices_of(self._settings))
        if request in ("describe", "stop") or is_in_the_way:
            link.send(**self._describe())
        if request == "stop" or (is_in_the_way and not self._borrower):
            self._keep_s = 0.0
        if self._borrower or self._is_worth_keeping():
            link.close()
        else:
            self._waiting.append(link)

    def _suits(self, conditions: str) -> bool:
        if self._borrower or conditions != self._conditions or not self._is_worth_keeping():
            return False
        try:
            files = model_files(self._settings)
        except OSError:  # A file is being replaced.
            return False
        return (files.local_states, files.paths) == (self._local_files, self._loaded_files)

    def _describe(self) -> dict[str, Any]:
        assert self._supervisor
        stops_in_s = None if self._borrower else max(0.0, self._seconds_left())
        model, gpus = self._settings.served_model, self._supervisor.gpus
        return asdict(WarmEngines(model, gpus, os.getpid(), str(self._logs), stops_in_s))

    def _point_workers_at(self, broker: str | None) -> None:
        assert self._supervisor
        self._address_file.write_text(broker or "")
        self._supervisor.change_broker()


def main() -> None:
    descriptor, spec = read_spec()
    keeper = Keeper(Settings.from_dict(spec["settings"]), spec["conditions"], Link(socket.socket(fileno=descriptor)))
    log.addHandler(keeper)
    log.setLevel(logging.INFO)
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: keeper.drain())
    error: PromptmillError | None = None
    try:
        keeper.run(spec["broker"])
    except PromptmillError as failure:
        error = failure
    except Exception as failure:
        error = PoolError(f"the engines could not be kept warm: {type(failure).__name__}: {failure}")
    keeper.end(error)
    os._exit(0)  # A normal exit would close the links while this process is still there.


if __name__ == "__main__":
    main()
