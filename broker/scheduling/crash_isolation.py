"""Finding the request that kills an engine, with few restarts and without blaming a good one.

Every request that an engine held when it died is a *suspect*. Suspects run on one worker, the isolation
worker, with nothing else beside them: in groups, then singly. A suspect that finishes is cleared. One that has
killed an engine twice while alone is *poison*, and fails. A request's *strikes* say which stage it has reached.

The fault may be the GPU's. So if the isolation worker clears no suspect, the suspects move to another GPU, once.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field

from promptmill.protocol.messages import WorkerInfo

from .state import Job, Worker
from .waiting_requests import Entry

GROUP = 32
KILLS_A_JOB = 10  # a job stops once this many of its requests were poison
IN_A_BATCH, IN_A_GROUP, ALONE_ONCE, POISON = range(1, 5)
RESTART_WAIT_S = 30.0  # for a worker that died to come back
LOAD_WAIT_S = 600.0  # and then for its engine, whose start may hang
_DEATHS_TO_DOUBT = 2


def strikes_after(strikes: int, held: int) -> int:
    """For a request whose engine died while it held this many."""
    if held == 1:
        return max(strikes + 1, ALONE_ONCE)
    return max(strikes, IN_A_GROUP if held <= GROUP else IN_A_BATCH)


@dataclass
class CrashIsolation:
    """Lasts from a death until no suspect is left."""

    waiting: dict[Job, dict[int, Entry]] = field(default_factory=dict)
    # Suspects run on this worker if it is ready by `wait_until`. At first it is the worker that died, which has to
    # restart anyway, so the other workers are not disturbed.
    preferred: WorkerInfo | None = None
    wait_until: float = 0.0
    worker_id: str | None = None  # the isolation worker
    worker_deaths: int = 0
    has_cleared: bool = False
    has_moved: bool = False
    # How many requests of each job were in an engine that died, and whether a poison request explains the death.
    batch_sizes: dict[Job, int] = field(default_factory=dict)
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
        self.batch_sizes.pop(job, None)
        # The poison request may be among those that leave with the job.
        self.explained |= any(entry.strikes for entry in job.entries.values())

    def note_death(self, worker: WorkerInfo, now: float) -> None:
        """Suspects that have moved to another GPU wait for their worker there, and never go back to the first."""
        awaited = self.worker_id or (self.preferred.id if self.preferred and self.has_moved else None)
        if awaited in (None, worker.id):
            self.preferred, self.wait_until = worker, now + RESTART_WAIT_S
            self.worker_deaths += self.worker_id is not None

    def choose_worker(self, workers: Mapping[str, Worker], now: float) -> Worker | None:
        """The isolation worker, which may have other work to finish first. None while `preferred` is awaited."""
        chosen = workers.get(self.worker_id or "")
        # A worker that has reconnected, or that drains, is not ready but still runs its suspects.
        if chosen and chosen.active:
            return chosen
        if not (chosen and chosen.state == "ready"):
            chosen = self._preferred_or_idlest(workers, now) if self.waiting else None
        if self._doubts_the_gpu() and (other := self._elsewhere(workers)):
            chosen, self.preferred, self.has_moved, self.worker_deaths = other, other.info, True, 0
        self.worker_id = chosen.info.id if chosen else None
        return chosen

    def next_group(self) -> tuple[Job, list[Entry]]:
        job, strikes = self._least_suspected()
        size = min(GROUP, job.concurrency or GROUP) if strikes == IN_A_BATCH else 1
        group = [entry for entry in self.waiting[job].values() if entry.strikes == strikes][:size]
        for entry in group:
            self.remove(job, entry.request.ticket)
        return job, group

    def fatal_batch_sizes(self) -> dict[Job, int]:
        """If neither one request nor one GPU did it, then it took many requests together."""
        return {} if self.explained or (self.has_moved and not self.worker_deaths) else self.batch_sizes

    def _least_suspected(self) -> tuple[Job, int]:
        """The suspects with the fewest strikes go first, since they are likely to show that the GPU is sound."""
        fewest = ((job, min(entry.strikes for entry in entries.values())) for job, entries in self.waiting.items())
        return min(fewest, key=lambda pair: pair[1])

    def _doubts_the_gpu(self) -> bool:
        """Whether a worker that has cleared no suspect has died too often, or is about to mark one as poison."""
        if self.has_cleared or self.has_moved or not self.waiting:
            return False
        return self.worker_deaths >= _DEATHS_TO_DOUBT or self._least_suspected()[1] == ALONE_ONCE

    def _preferred_or_idlest(self, workers: Mapping[str, Worker], now: float) -> Worker | None:
        preferred = workers.get(self.preferred.id) if self.preferred else None
        if preferred and preferred.state == "ready":
            return preferred
        if now < self.wait_until + (LOAD_WAIT_S if preferred and preferred.state == "loading" else 0):
            return None
        return min((w for w in workers.values() if w.state == "ready"), key=lambda w: w.active, default=None)

    def _elsewhere(self, workers: Mapping[str, Worker]) -> Worker | None:
        """A ready worker on other GPUs. A side worker is preferred, since its death costs the least."""
        apart = [
            w for w in workers.values() if w.state == "ready" and self.preferred and _are_apart(w.info, self.preferred)
        ]
        return min(apart, key=lambda worker: (not worker.info.side, worker.active), default=None)


def _are_apart(one: WorkerInfo, other: WorkerInfo) -> bool:
    return one.id != other.id and (one.host != other.host or set(one.gpus).isdisjoint(other.gpus))
