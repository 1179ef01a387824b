"""What runs on a node: a supervisor of one worker, on the GPUs that Ray gave it."""

import logging
import logging.handlers
import queue
import socket
import time
import uuid
from dataclasses import dataclass, replace

import ray

from promptmill.errors import PoolError, PromptmillError
from promptmill.protocol.keys import Key
from promptmill.worker.engines import EngineInfo
from promptmill.worker.supervision.settings import Settings
from promptmill.worker.supervision.supervisor import Supervisor, WorkerPosition

from ..scratch_folder import ScratchFolder
from ..warm import keepers

_REPORT_S = 0.25
_POLL_S = 0.02


@dataclass
class Report:
    host: str
    life: str  # changes when Ray restarts the actor
    warnings: list[str]
    error: PromptmillError | None = None
    info: EngineInfo | None = None  # set once the worker has been ready
    connected: bool = False
    is_done: bool = False
    has_left: bool = False  # it has drained, or `scale` has retired it
    to_add: int = 0


class WorkerActor:
    def __init__(self, settings: Settings, broker: str, key: Key | None, position: WorkerPosition) -> None:
        self._settings, self._broker, self._key, self._position = settings, broker, key, position
        self._life = uuid.uuid4().hex
        self._scratch = ScratchFolder()
        self._supervisor: Supervisor | None = None
        self._keep_log = False
        self._warnings: queue.SimpleQueue[logging.LogRecord] = queue.SimpleQueue()
        logging.getLogger("promptmill").addHandler(logging.handlers.QueueHandler(self._warnings))

    def look_after(self, drain: bool) -> Report:
        """Supervises for a moment. The owner calls this again as soon as it returns."""
        report = Report(socket.gethostname(), self._life, [])
        try:
            supervisor = self._supervisor = self._supervisor or self._start()
            if drain:
                supervisor.drain()
            deadline = time.monotonic() + _REPORT_S
            while time.monotonic() < deadline:
                self._scratch.restore()
                supervisor.poll()
                time.sleep(_POLL_S)
        except (PromptmillError, OSError) as error:
            report.error = (
                error if isinstance(error, PromptmillError) else PoolError(f"cannot start a process: {error}")
            )
            self._keep_log = str(self._scratch.path) in report.error.message
            return report
        while not self._warnings.empty():
            report.warnings.append(self._warnings.get().getMessage())
        report.info, report.connected, report.is_done = supervisor.info, supervisor.connected, supervisor.is_done
        report.has_left = supervisor.has_stopped or supervisor.is_retired
        report.to_add, supervisor.to_add = supervisor.to_add, 0
        return report

    def stop(self) -> None:
        """Once this returns, the GPUs' memory is free."""
        if self._supervisor:
            self._supervisor.kill()
        self._scratch.close(keep_logs=self._keep_log)

    def _start(self) -> Supervisor:
        gpus = ray.get_runtime_context().get_accelerator_ids()["GPU"]
        settings = replace(self._settings, launcher="local", workers=1, gpus=gpus)
        keepers.make_room_for(settings)
        return Supervisor(settings, self._broker, self._scratch.path, self._scratch.path, self._key, self._position)
