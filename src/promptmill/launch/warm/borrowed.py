"""A command's side of warm engines. To a `Launch` they look like a supervisor."""

import logging
import socket
import subprocess
import threading
from contextlib import closing, suppress

from promptmill.durations import in_words
from promptmill.errors import PoolError, PromptmillError, from_code
from promptmill.processes.child import send_spec, start_process
from promptmill.worker.engines import EngineInfo
from promptmill.worker.supervision.settings import Settings

from . import keepers
from .conditions import conditions_of
from .link import Link

log = logging.getLogger("promptmill")


class BorrowedWorkers:
    """They work for this command's broker until `kill` gives them back, or this process ends."""

    def __init__(self, link: Link) -> None:
        self._link = link
        self.info: EngineInfo | None = None
        self.mains_are_ready = self.has_stopped = False

    def poll(self, timeout_s: float = 0.0) -> None:
        """Raises a PromptmillError with the cause if the workers cannot run."""
        while message := self._link.receive(timeout_s):
            if "log" in message:
                log.log(message["level"], "%s", message["log"])
            elif "failed" in message:
                raise from_code(message["code"], message["failed"], PoolError)
            elif "info" in message:
                self.info, self.mains_are_ready = EngineInfo(**message["info"]), message["mains_are_ready"]
            elif "stays_s" in message:
                log.info("The model stays loaded for %s. `promptmill stop` ends it.", in_words(message["stays_s"]))
            elif "has_stopped" in message:
                self.has_stopped = True
        if self._link.has_ended and not self.has_stopped:
            raise PoolError("the process that kept the engines warm has ended, and they with it")

    def drain(self) -> None:
        """Whoever ends a command with SIGTERM wants its GPUs back, so these engines are not kept."""
        self._link.send(request="drain")

    def kill(self) -> None:
        """Give them back. If the keeper stops them, this returns once their GPUs are free."""
        with closing(self._link), suppress(PromptmillError):
            self._link.send(request="give_back")
            self.poll(keepers.PATIENCE_S)


def borrow(settings: Settings, broker: str) -> BorrowedWorkers | None:
    """Idle engines that are just what these settings would start, if there are any."""
    if not keepers.sockets():
        return None
    conditions = conditions_of(settings)
    for link in keepers.links():
        link.send(request="borrow", conditions=conditions, broker=broker, keep_s=settings.keep_warm)
        if link.receive(keepers.PATIENCE_S):
            log.info("Using the warm engines of %s.", settings.served_model)
            return BorrowedWorkers(link)
        link.close()
    return None


def start_keeper(settings: Settings, broker: str) -> BorrowedWorkers:
    """New engines, which outlive this process."""
    spec = {"settings": settings.as_dict(), "conditions": conditions_of(settings), "broker": broker}
    ours, theirs = socket.socketpair()
    with theirs:
        # If it shared our output, whoever reads that would wait for the keeper too.
        process = start_process("promptmill.launch.warm.keeper", theirs.fileno(), subprocess.DEVNULL)
    send_spec(process, spec)
    threading.Thread(target=process.wait, name="promptmill-keeper", daemon=True).start()  # So it leaves no zombie.
    return BorrowedWorkers(Link(ours))
