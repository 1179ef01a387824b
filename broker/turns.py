"""The jobs that have work to hand out, in the order in which they came or were last served.

Each live call is a job, and a program may have tens of thousands in flight. So jobs that are alike stand in
a line, and a dispatch looks only at the front of each line.
"""

from collections import OrderedDict
from collections.abc import Iterator
from itertools import chain, groupby
from operator import itemgetter

from .state import Job

FRONT = 256  # up to so many jobs in a line, shares are exact; beyond, they take turns

_Kind = tuple[int, str, int | None]


class Turns:
    def __init__(self) -> None:
        self._lines: dict[_Kind, OrderedDict[Job, None]] = {}
        self.size = 0

    def __iter__(self) -> Iterator[Job]:
        return chain.from_iterable(self._lines.values())

    def join(self, job: Job) -> None:
        """A job that is in line keeps its place."""
        if _has_work(job) and job not in (line := self._lines.setdefault(_kind(job), OrderedDict())):
            line[job] = None
            self.size += 1

    def leave(self, job: Job) -> None:
        if (line := self._lines.get(_kind(job))) and job in line:
            del line[job]
            self.size -= 1
            if not line:
                del self._lines[_kind(job)]

    def to_the_back(self, job: Job) -> None:
        self.leave(job)
        self.join(job)

    def fronts(self, room: int) -> list[Job]:
        """The front of each line, down to the priority at which there are enough jobs to fill the room."""
        enough, for_any_worker, jobs = max(room, FRONT), 0, []
        for _, kinds in groupby(sorted(self._lines, key=itemgetter(0)), key=itemgetter(0)):
            for kind in kinds:
                front = self._front(self._lines[kind], enough)
                for_any_worker += sum(job.backlog.size > 0 and job.rank is None for job in front)
                jobs += front
            if for_any_worker >= enough:
                break
        return jobs

    def _front(self, line: OrderedDict[Job, None], most: int) -> list[Job]:
        front: list[Job] = []
        spent: list[Job] = []
        for job in line:
            (front if _has_work(job) else spent).append(job)
            if len(front) == most:
                break
        for job in spent:
            self.leave(job)
        return front


def _kind(job: Job) -> _Kind:
    return job.priority, job.tenant, job.rank


def _has_work(job: Job) -> bool:
    return bool(job.backlog.size or job.upstream) and not job.paused
