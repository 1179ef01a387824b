"""Finding the request that kills an engine, with few restarts and without blaming a good one.

Whatever an engine held when it died is suspected. Suspects run on one worker, the *examiner*, with
nothing else beside them: in groups, then singly. One that finishes is cleared. One that has killed
an engine twice while alone is guilty. A request's *strikes* say how far it has come.

The fault may be the GPU's. So if the examiner clears nobody, the inquiry moves to another GPU, once.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field

from promptmill.protocol.messages import WorkerInfo

from .backlog import Entry
from .state import Job, Worker

GROUP = 32
KILLS_A_JOB = 10  # guilty requests, after which their job stops
IN_A_CROWD, IN_A_GROUP, ALONE_ONCE, GUILTY = range(1, 5)
SCENE_WAIT_S = 30.0  # for a worker that died to come back
LOAD_WAIT_S = 600.0  # and then for its engine, whose start may hang
_DEATHS_TO_DOUBT = 2


def strikes_after(strikes: int, held: int) -> int:
    """For a request whose engine died while it held this many."""
    if held == 1:
        return max(strikes + 1, ALONE_ONCE)
    return max(strikes, IN_A_GROUP if held <= GROUP else IN_A_CROWD)


@dataclass
class Inquiry:
    """Lasts from a death until no suspect is left."""

    waiting: dict[Job, dict[int, Entry]] = field(default_factory=dict)
    # The worker that died has to restart anyway, so examining there spares the others.
    scene: WorkerInfo | None = None
    scene_until: float = 0.0
    examiner: str | None = None
    examiner_deaths: int = 0
    has_cleared: bool = False
    has_moved: bool = False
    # How many requests of each job were in an engine that died, and whether a guilty one explains that.
    crowds: dict[Job, int] = field(default_factory=dict)
    explained: bool = False

    def add(self, job: Job, entry: Entry) -> None:
        self.waiting.setdefault(job, {})[entry.request.ticket] = entry

    def remove(self, job: Job, ticket: int) -> None:
        if job in self.waiting:
            self.waiting[job].pop(ticket, None)
            if not self.waiting[job]:
                del self.waiting[job]

    def drop(self, job: Job) -> None:
        self.waiting.pop(job, None)
        self.crowds.pop(job, None)
        self.explained |= any(entry.strikes for entry in job.entries.values())  # it may take the guilty one along

    def note_death(self, worker: WorkerInfo, now: float) -> None:
        """An inquiry that has moved waits for its examiner, and does not go back to the GPU that it left."""
        awaited = self.examiner or (self.scene.id if self.scene and self.has_moved else None)
        if awaited in (None, worker.id):
            self.scene, self.scene_until = worker, now + SCENE_WAIT_S
            self.examiner_deaths += self.examiner is not None

    def appoint(self, workers: Mapping[str, Worker], now: float) -> Worker | None:
        """The examiner, who may have to finish other work first. None while the scene is awaited."""
        examiner = workers.get(self.examiner or "")
        # One that has dialled again, or that drains, is not ready and still runs its suspects.
        if examiner and examiner.active:
            return examiner
        if not (examiner and examiner.state == "ready"):
            examiner = self._at_the_scene(workers, now) if self.waiting else None
        if self._doubts_the_scene() and (other := self._elsewhere(workers)):
            examiner, self.scene, self.has_moved, self.examiner_deaths = other, other.info, True, 0
        self.examiner = examiner.info.id if examiner else None
        return examiner

    def next_group(self) -> tuple[Job, list[Entry]]:
        job, strikes = self._least_suspected()
        size = min(GROUP, job.concurrency or GROUP) if strikes == IN_A_CROWD else 1
        group = [entry for entry in self.waiting[job].values() if entry.strikes == strikes][:size]
        for entry in group:
            self.remove(job, entry.request.ticket)
        return job, group

    def guilty_crowds(self) -> dict[Job, int]:
        """If neither one request nor one GPU did it, then it took many requests together."""
        return {} if self.explained or (self.has_moved and not self.examiner_deaths) else self.crowds

    def _least_suspected(self) -> tuple[Job, int]:
        """They go first, since they are likely to show that the examiner is sound."""
        fewest = ((job, min(entry.strikes for entry in entries.values())) for job, entries in self.waiting.items())
        return min(fewest, key=lambda pair: pair[1])

    def _doubts_the_scene(self) -> bool:
        """Whether it has died too often with nothing to show, or would next convict on its word alone."""
        if self.has_cleared or self.has_moved or not self.waiting:
            return False
        return self.examiner_deaths >= _DEATHS_TO_DOUBT or self._least_suspected()[1] == ALONE_ONCE

    def _at_the_scene(self, workers: Mapping[str, Worker], now: float) -> Worker | None:
        scene = workers.get(self.scene.id) if self.scene else None
        if scene and scene.state == "ready":
            return scene
        if now < self.scene_until + (LOAD_WAIT_S if scene and scene.state == "loading" else 0):
            return None
        return min((w for w in workers.values() if w.state == "ready"), key=lambda w: w.active, default=None)

    def _elsewhere(self, workers: Mapping[str, Worker]) -> Worker | None:
        """A side worker is the least to lose."""
        apart = [w for w in workers.values() if w.state == "ready" and self.scene and _are_apart(w.info, self.scene)]
        return min(apart, key=lambda worker: (not worker.info.side, worker.active), default=None)


def _are_apart(one: WorkerInfo, other: WorkerInfo) -> bool:
    return one.id != other.id and (one.host != other.host or set(one.gpus).isdisjoint(other.gpus))
