"""The jobs that have work to hand out, in the order in which they came or last had a full turn.

Each live call is a job, and a program may have tens of thousands in flight. So jobs that are alike stand in
a line, and a dispatch looks only at the front of each line.
"""

from collections import Counter, OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count
from typing import NamedTuple

from . import side_workers
from .state import Job

FRONT = 256  # up to so many jobs in a line, shares are exact; beyond, they take turns
TURN = 64  # requests; with fewer, a job's prefix would leave the cache between its turns


class _Kind(NamedTuple):
    tenant: str
    rank: int | None
    suits_sides: bool


@dataclass(slots=True)
class _Place:
    kind: _Kind
    number: int
    served: int = 0


class Turns:
    def __init__(self) -> None:
        self._lines: dict[int, dict[_Kind, OrderedDict[Job, None]]] = {}  # by priority
        self._places: dict[Job, _Place] = {}
        self._numbers = count()

    def __iter__(self) -> Iterator[Job]:
        return iter(self._places)

    def join(self, job: Job) -> None:
        """A job that is in the right line keeps its place."""
        kind = _Kind(job.tenant, job.rank, side_workers.suit(job))
        if job in self._places and self._places[job].kind != kind:
            self.leave(job)
        if job not in self._places and _has_work(job):
            self._places[job] = _Place(kind, next(self._numbers))
            self._lines.setdefault(job.priority, {}).setdefault(kind, OrderedDict())[job] = None

    def leave(self, job: Job) -> None:
        if place := self._places.pop(job, None):
            lines = self._lines[job.priority]
            del lines[place.kind][job]
            if not lines[place.kind]:
                del lines[place.kind]
            if not lines:
                del self._lines[job.priority]

    def note_served(self, job: Job, requests: int) -> None:
        if place := self._places.get(job):
            place.served += requests
            if place.served >= TURN:
                self.leave(job)
                self.join(job)

    def fronts(self, room: int) -> list[Job]:
        """The front of each line, down to the priority at which there are enough jobs to fill the room."""
        enough, for_mains, for_sides, jobs = max(room, FRONT), 0, 0, []
        for priority in sorted(self._lines):
            only_sides = for_mains >= enough
            for kind, line in list(self._lines[priority].items()):
                if kind.suits_sides or not only_sides:
                    front = self._front(line, enough)
                    ready = sum(job.backlog.size > 0 for job in front) if kind.rank is None else 0
                    for_mains, for_sides = for_mains + ready, for_sides + ready * kind.suits_sides
                    jobs += front
            if for_sides >= enough:
                break
        return sorted(jobs, key=lambda job: self._places[job].number)

    def waiting(self, priority: int, front: list[Job]) -> Counter[bool]:
        """Requests that are tied to no worker, by whether they suit side workers. A job further back counts as one."""
        waiting: Counter[bool] = Counter()
        for kind, line in self._lines[priority].items():
            if kind.rank is None:
                waiting[kind.suits_sides] += len(line)
        for job in front:
            if job.rank is None:
                requests = job.backlog.size + job.upstream if job.backlog.size else 0
                waiting[self._places[job].kind.suits_sides] += requests - 1
        return waiting

    def _front(self, line: OrderedDict[Job, None], most: int) -> list[Job]:
        """Jobs that wait to be fed are part of it, and take nobody's place."""
        front: list[Job] = []
        spent: list[Job] = []
        for job in line:
            (front if _has_work(job) else spent).append(job)
            most -= job.backlog.size > 0 and not job.paused
            if not most:
                break
        for job in spent:
            self.leave(job)
        return front


def _has_work(job: Job) -> bool:
    return bool(job.backlog.size or job.upstream) and not job.paused
