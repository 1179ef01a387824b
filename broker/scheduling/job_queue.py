"""The jobs that have work to hand out, in the order in which they came or last had a full turn.

Each live call is a job, and a program may have tens of thousands in flight. So jobs that are alike share
a queue, and a dispatch looks only at the front of each queue.
"""

from collections import Counter, OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count, zip_longest
from typing import NamedTuple

from . import side_workers
from .state import Job
from .urgent_calls import is_small

FRONT = 256  # up to so many jobs in a queue, shares are exact; beyond, they take turns
TURN = 64  # requests; with fewer, a job's prefix would leave the cache between its turns


class _Kind(NamedTuple):
    tenant: str
    rank: int | None
    suits_side_workers: bool
    is_small: bool


@dataclass(slots=True)
class _Place:
    kind: _Kind
    number: int
    served: int = 0


class JobQueue:
    def __init__(self) -> None:
        self._queues: dict[int, dict[_Kind, OrderedDict[Job, None]]] = {}  # by priority
        self._places: dict[Job, _Place] = {}
        self._numbers = count()

    def __iter__(self) -> Iterator[Job]:
        return iter(self._places)

    def join(self, job: Job) -> None:
        """A job that is in the right queue keeps its place."""
        kind = _Kind(job.tenant, job.rank, side_workers.suit(job), is_small(job))
        if job in self._places and self._places[job].kind != kind:
            self.leave(job)
        if job not in self._places and _has_work(job):
            self._places[job] = _Place(kind, next(self._numbers))
            self._queues.setdefault(job.priority, {}).setdefault(kind, OrderedDict())[job] = None

    def leave(self, job: Job) -> None:
        if place := self._places.pop(job, None):
            queues = self._queues[job.priority]
            del queues[place.kind][job]
            if not queues[place.kind]:
                del queues[place.kind]
            if not queues:
                del self._queues[job.priority]

    def note_served(self, job: Job, requests: int) -> None:
        if place := self._places.get(job):
            place.served += requests
            if place.served >= TURN:
                self.leave(job)
                self.join(job)

    def fronts(self, room: int) -> list[Job]:
        """The front of each queue, down to the priority at which there are enough jobs to fill the room."""
        enough, for_main_workers, for_side_workers, jobs = max(room, FRONT), 0, 0, []
        for priority in sorted(self._queues):
            only_side_workers = for_main_workers >= enough
            for kind, queue in list(self._queues[priority].items()):
                if kind.suits_side_workers or not only_side_workers:
                    front = self._front(queue, enough)
                    ready = sum(job.backlog.size > 0 for job in front) if kind.rank is None else 0
                    for_main_workers, for_side_workers = (
                        for_main_workers + ready,
                        for_side_workers + ready * kind.suits_side_workers,
                    )
                    jobs += front
            if for_side_workers >= enough:
                break
        return sorted(jobs, key=lambda job: self._places[job].number)

    def small_calls(self) -> Iterator[Job]:
        """The small jobs at the front of each queue, by priority. The queues of one priority take turns."""
        for priority in sorted(self._queues):
            queues = [queue for kind, queue in self._queues[priority].items() if kind.is_small]
            for turn in zip_longest(*[self._front(queue, FRONT) for queue in queues]):
                yield from (job for job in turn if job and is_small(job))

    def waiting(self, priority: int, front: list[Job]) -> Counter[bool]:
        """Requests that are tied to no worker, by whether they suit side workers. A job further back counts as one."""
        waiting: Counter[bool] = Counter()
        for kind, queue in self._queues[priority].items():
            if kind.rank is None:
                waiting[kind.suits_side_workers] += len(queue)
        for job in front:
            if job.rank is None:
                requests = job.backlog.size + job.upstream if job.backlog.size else 0
                waiting[self._places[job].kind.suits_side_workers] += requests - 1
        return waiting

    def _front(self, queue: OrderedDict[Job, None], most: int) -> list[Job]:
        """The first `most` jobs that have requests in hand. Jobs that wait to be fed are included, but not counted."""
        front: list[Job] = []
        spent: list[Job] = []
        for job in queue:
            (front if _has_work(job) else spent).append(job)
            most -= job.backlog.size > 0 and not job.paused
            if not most:
                break
        for job in spent:
            self.leave(job)
        return front


def _has_work(job: Job) -> bool:
    return bool(job.backlog.size or job.upstream) and not job.paused
