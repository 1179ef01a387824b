"""The owner's side: an actor for each worker. To a `Launch` it looks like a supervisor.

An engine that dies is restarted by its actor, on the same GPUs. An actor that dies, perhaps with its
node, is restarted by Ray wherever there is room. Ray also ends the actors when their owner is gone.
"""

import logging
import math
import time
import uuid
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import ray

from promptmill.errors import PoolError, PromptmillError, UsageError
from promptmill.protocol.keys import Key
from promptmill.worker.engines import EngineInfo
from promptmill.worker.process import HAND_OVER_S
from promptmill.worker.supervision.settings import MOST_WORKERS, Settings
from promptmill.worker.supervision.supervisor import FAILED_STARTS, WorkerPosition

from . import cluster
from .actor import Report, WorkerActor

log = logging.getLogger("promptmill")

_SLOW_PLACING_S = 10.0
_STOP_S = 15.0


@dataclass(eq=False)
class _Member:
    position: WorkerPosition
    actor: Any
    call: Any  # its `look_after` that is under way
    is_extra: bool  # `scale` asked for it, so the others go on if it cannot start
    heard_at: float = field(default_factory=time.monotonic)
    report: Report | None = None  # its last
    has_run: bool = False
    failed_starts: int = 0

    @property
    def is_placed(self) -> bool:
        return self.report is not None and time.monotonic() - self.heard_at < _SLOW_PLACING_S


class RayWorkers:
    def __init__(self, settings: Settings, broker: str, key: Key | None) -> None:
        self._broker, self._key = cluster.reachable_form(broker), key
        self._settings = settings
        if Path(settings.model).exists():  # the actors have another working folder
            model = str(Path(settings.model).absolute())
            self._settings = replace(settings, model=model, served_model_name=settings.served_model)
        self._gpus = cluster.gpus_for_each(settings)
        self._name = f"ray-{uuid.uuid4().hex[:4]}"
        self._members: list[_Member] = []
        self._unplaced = 0
        self._stop_by = math.inf
        self.info: EngineInfo | None = None  # from the first engine that is ready
        self.is_retired = False  # `scale` has taken away its last worker
        for _ in range(cluster.room_for(self._gpus) if settings.workers == "auto" else settings.workers):
            self._add(is_extra=False)

    @property
    def mains_are_ready(self) -> bool:
        return all(member.has_run for member in self._members)

    @property
    def connected(self) -> bool:
        return any(member.report and member.report.connected for member in self._members)

    @property
    def is_done(self) -> bool:
        return any(member.is_placed and member.report and member.report.is_done for member in self._members)

    @property
    def has_stopped(self) -> bool:
        return self._is_draining and (
            not any(member.is_placed for member in self._members) or time.monotonic() > self._stop_by
        )

    @property
    def _is_draining(self) -> bool:
        return self._stop_by < math.inf

    def poll(self) -> None:
        """Raises a PromptmillError with the cause if the workers cannot run."""
        if not ray.is_initialized():  # any other call would now start a cluster of its own
            raise PoolError("Ray was shut down, and the workers with it")
        by_call = {member.call: member for member in self._members}
        for call in ray.wait(list(by_call), num_returns=len(by_call), timeout=0)[0] if by_call else []:
            member = by_call[call]
            try:
                report = ray.get(call)
            except ray.exceptions.RayError as error:
                self._give_up(member, PoolError(f"Ray could not run the worker: {str(error).strip()}"))
            else:
                self._on_report(member, report)
        self._warn_of_waiting()

    def drain(self) -> None:
        """Go on polling until `has_stopped`."""
        if not self._is_draining:
            self._stop_by = time.monotonic() + self._settings.drain_timeout + HAND_OVER_S + 2

    def kill(self) -> None:
        self._stop_by = 0.0
        if ray.is_initialized():
            self._remove(list(self._members))

    def _add(self, *, is_extra: bool) -> None:
        taken = {member.position.number for member in self._members}
        position = WorkerPosition(self._name, min(set(range(len(taken) + 1)) - taken))
        options = {
            "num_cpus": 1,
            "num_gpus": self._gpus,
            "max_restarts": -1,
            "max_task_retries": -1,
            # Ray would kill the worker's guardian along with the worker, and leave the engine holding its GPUs.
            "runtime_env": {"env_vars": {"RAY_kill_child_processes_on_worker_exit": "false"}},
        }
        actor = ray.remote(**options)(WorkerActor).remote(self._settings, self._broker, self._key, position)
        self._members.append(_Member(position, actor, actor.look_after.remote(False), is_extra))

    def _on_report(self, member: _Member, report: Report) -> None:
        last, member.report, member.heard_at = member.report, report, time.monotonic()
        for warning in report.warnings:
            log.warning("On %s: %s", report.host, warning)
        if last and last.life != report.life:
            log.warning("Ray has restarted worker %s, on %s", member.position.id, report.host)
            member.failed_starts = 0 if last.info else member.failed_starts + 1
        if report.info:
            member.has_run, self.info = True, self.info or report.info
        if report.to_add and not self._is_draining:
            self._grow(report.to_add)
        if report.error:
            kind = UsageError if isinstance(report.error, UsageError) else PoolError
            self._give_up(member, kind(f"on {report.host}, {report.error.message}"))
        elif member.failed_starts >= FAILED_STARTS:
            cause = f"its actor died {FAILED_STARTS} times while the model loaded. Ray's logs on {report.host} say why"
            self._give_up(member, PoolError(f"the worker could not start: {cause}"))
        elif report.has_left:
            self._remove([member])
            self.is_retired = not self._members
        else:
            member.call = member.actor.look_after.remote(self._is_draining)

    def _grow(self, workers: int) -> None:
        """The caller has counted the workers that the broker sees, and so not those that wait for a place."""
        waiting = sum(not member.is_placed for member in self._members)
        for _ in range(min(workers - waiting, MOST_WORKERS - len(self._members))):
            self._add(is_extra=True)

    def _give_up(self, member: _Member, error: PromptmillError) -> None:
        others_run = any(other.has_run for other in self._members if other is not member)
        if not (self._is_draining or ((member.has_run or member.is_extra) and others_run)):
            raise error  # It stays a member until `kill`, or another thread might see the workers as all ready.
        self._remove([member])
        if not self._is_draining:
            log.warning("Going on without worker %s: %s", member.position.id, error.message)

    def _remove(self, members: list[_Member]) -> None:
        self._members = [member for member in self._members if member not in members]
        if stops := [member.actor.stop.remote() for member in members if member.is_placed]:
            ray.wait(stops, num_returns=len(stops), timeout=_STOP_S)
        for member in members:
            ray.kill(member.actor)

    def _warn_of_waiting(self) -> None:
        is_slow = any(time.monotonic() - member.heard_at > _SLOW_PLACING_S for member in self._members)
        unplaced = sum(not member.is_placed for member in self._members) if is_slow else 0
        if unplaced > self._unplaced:
            needs = f"1 CPU and {self._gpus} GPU{'s' * (self._gpus != 1)}"
            log.warning("Waiting for Ray to place %d of %d workers, each with %s", unplaced, len(self._members), needs)
        self._unplaced = unplaced
