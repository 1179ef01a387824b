"""Which workers are lost, restarting or stuck, since when, and why. It only informs `status`, and steers nothing."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from promptmill.protocol.messages import Loading, WorkerInfo

from ..scheduling.state import Worker

SILENT_S = 3.0
STALLED_S = 10.0
STALLED_LOAD_S = 120.0
CRASH_LOOP_S = 60.0  # a worker that was lost twice within this time must stay up as long to count as well again
REMEMBER_S = 86_400.0
MOST_REMEMBERED = 1024


class Trouble(NamedTuple):
    kind: Literal["lost", "restarting", "stuck"]
    since: float
    cause: str


@dataclass
class Loss:
    """The last time that the worker with this id was lost."""

    worker: Worker
    at: float
    cause: str
    count: int = 1
    is_repeat: bool = False

    def trouble_while_away(self, now: float) -> Trouble:
        """One that has come back before is expected again, after its supervisor's back-off."""
        is_expected = self.count > 1 and now - self.at < CRASH_LOOP_S
        return Trouble("restarting" if is_expected else "lost", self.at, self.cause)


class WorkerHealth:
    def __init__(self) -> None:
        self.losses: dict[str, Loss] = {}  # by worker id, oldest first

    def note_loss(self, worker: Worker, cause: str, now: float) -> None:
        """Only the first cause counts, since an engine's death is followed by its worker's."""
        earlier = self.losses.get(worker.info.id)
        if earlier and earlier.worker is worker:
            return
        self.losses.pop(worker.info.id, None)
        loss = self.losses[worker.info.id] = Loss(worker, now, cause)
        if earlier:
            loss.count, loss.is_repeat = earlier.count + 1, now - earlier.at < CRASH_LOOP_S
        if len(self.losses) > MOST_REMEMBERED:
            del self.losses[next(iter(self.losses))]

    def note_leaving(self, worker: Worker, cause: str | None, now: float) -> None:
        """Without a cause, or after it was told to drain, it has left on purpose and is not missed."""
        loss = self.losses.get(worker.info.id)
        if cause and worker.state != "draining":
            self.note_loss(worker, cause, now)
        elif loss and loss.worker is not worker:
            del self.losses[worker.info.id]

    def note_joining(self, info: WorkerInfo) -> None:
        """Call this once it has its rank."""
        if (loss := self.losses.get(info.id)) and info.restart_cause and loss.worker.info.pid != info.pid:
            loss.cause = info.restart_cause  # its supervisor has seen more than a closed connection
        # A machine that was replaced brings workers with new ids, which take the ranks that are free.
        for other in [loss.worker.info for loss in self.losses.values()]:
            if other.id != info.id and _place(other) == _place(info):
                del self.losses[other.id]

    def forget_old(self, now: float) -> None:
        while self.losses and now - next(iter(self.losses.values())).at > REMEMBER_S:
            del self.losses[next(iter(self.losses))]

    def trouble(self, worker: Worker, heard_at: float, now: float) -> Trouble | None:
        """Of a worker that is connected."""
        if worker.has_engine and now - heard_at > SILENT_S:
            return Trouble("stuck", heard_at, "it has stopped answering")
        if worker.has_engine and (stalled_s := worker.heartbeat.stalled_s or 0) > STALLED_S:
            return Trouble("stuck", heard_at - stalled_s, "its engine has work, and makes no progress")
        if (loading := loading_of(worker)) and (idle_s := loading.idle_s or 0) > STALLED_LOAD_S:
            return Trouble("stuck", heard_at - idle_s, "its load makes no progress")
        loss = self.losses.get(worker.info.id)
        if loss and (not worker.has_engine or (loss.is_repeat and now - loss.at < CRASH_LOOP_S)):
            return Trouble("restarting", loss.at, loss.cause)
        return None


def loading_of(worker: Worker) -> Loading | None:
    """How far its start has come, while it lasts. Its last heartbeat may be older than its state."""
    return worker.heartbeat.loading if worker.state == "loading" else None


def _place(info: WorkerInfo) -> tuple[object, ...]:
    """Side workers have no rank of their own."""
    return (info.model, info.host, info.gpus, info.rank) if info.side else (info.model, info.rank)
