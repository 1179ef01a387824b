"""Finding the request that kills an engine, with few restarts and without blaming a good one.

Whatever an engine held when it died is suspected. Suspects run on one worker, the *examiner*, with
nothing else beside them: in groups, then singly. One that finishes is cleared. One that has killed
an engine twice while alone is guilty. A request's *strikes* say how far it has come.
"""

from dataclasses import dataclass, field

from .backlog import Entry
from .state import Job

GROUP = 32
KILLS_A_JOB = 10  # guilty requests, after which their job stops
IN_A_CROWD, IN_A_GROUP, ALONE_ONCE, GUILTY = range(1, 5)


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
    scene: str | None = None
    scene_until: float = 0.0
    examiner: str | None = None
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

    def next_group(self) -> tuple[Job, list[Entry]]:
        job, entries = next(iter(self.waiting.items()))
        strikes = min(entry.strikes for entry in entries.values())
        size = min(GROUP, job.concurrency or GROUP) if strikes == IN_A_CROWD else 1
        group = [entry for entry in entries.values() if entry.strikes == strikes][:size]
        for entry in group:
            self.remove(job, entry.request.ticket)
        return job, group
