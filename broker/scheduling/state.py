"""What the scheduler knows about a worker, a job and a lease."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

from promptmill.protocol.cache_costs import CacheCosts
from promptmill.protocol.keys import ADMIN
from promptmill.protocol.messages import Heartbeat, Route, WorkerInfo, WorkerState
from promptmill.protocol.parts import part_ticket, whole_ticket
from promptmill.protocol.rows import Output
from promptmill.protocol.work import Work

from .resting_rows import RestingRows
from .waiting_requests import Backlog, Entry


@dataclass(eq=False)
class Worker:
    peer: bytes
    info: WorkerInfo
    host: str = ""  # where it called from, in a pool with keys
    state: WorkerState = "loading"
    error: str | None = None  # why it could not take on the pool's state
    fingerprint: dict[str, str] = field(default_factory=dict)  # empty until it has loaded
    cache_tokens: int = 0
    cache_costs: CacheCosts = field(default_factory=CacheCosts)
    max_num_seqs: int = 0
    limit: int = 0
    # Requests that went into its engine, and that have left it, in this session.
    sent: int = 0
    sent_bytes: int = 0
    left: int = 0
    left_bytes: int = 0
    waiting: int = 0  # requests that wait for room in its engine
    owes_return: bool = False  # it has yet to answer a Recall
    # The ids of jobs, which `urgent_calls` keeps.
    least_urgent_job: str = ""
    urgent_jobs: set[str] = field(default_factory=set)
    heartbeat: Heartbeat = field(default_factory=lambda: Heartbeat(0, 0.0, {}))

    @property
    def has_engine(self) -> bool:
        return self.state not in ("loading", "dead")

    @property
    def active(self) -> int:
        return self.sent - self.left

    @property
    def active_bytes(self) -> int:
        return self.sent_bytes - self.left_bytes


@dataclass
class Division:
    """A request that runs as parts (see `protocol.parts`). Between them, they have each of its samples once."""

    unanswered: dict[int, Entry] = field(default_factory=dict)  # by ticket: waiting, suspected or leased
    # Their workers hold these until the record has the whole output, so that they outlast the broker.
    outputs: dict[int, Output] = field(default_factory=dict)


@dataclass(eq=False)
class Job:
    """The window that the scheduler holds of a job, whichever kind of record feeds it."""

    id: str
    model: str  # empty until the pool knows one
    priority: int = 0
    tenant: str = ADMIN
    route: Route | None = None
    rank: int | None = None  # the only worker that may run it

    entries: dict[int, Entry] = field(default_factory=dict)  # by ticket: waiting, suspected, leased or divided
    divisions: dict[int, Division] = field(default_factory=dict)
    size_bytes: int = 0
    backlog: Backlog = field(default_factory=Backlog)
    upstream: int = 0  # requests that the record still has to feed
    expects_more: bool = False  # its producer has not finished
    resting: RestingRows | None = None  # once a request has gone on with an earlier one, in a pool of several workers
    paused: bool = False
    concurrency: int = 0  # the most that one worker may hold; 0 is no limit

    # How long its prompts and answers are, which tells whether side workers can help.
    short_prompts: bool = False
    capped_answers: bool = False
    finished: int = 0
    output_tokens: int = 0
    unfinished_tokens: int = 0

    limits: Counter[str] = field(default_factory=Counter)  # how often each thing was what held it back
    work_left: Work | None = None  # as its record has counted it; None while more may come
    seconds_left: float | None = None

    @property
    def unfinished(self) -> int:
        return len(self.entries) + self.upstream

    def entry(self, ticket: int) -> Entry | None:
        """The request or the part that still has to run under this ticket."""
        if self.divisions and (division := self.divisions.get(whole_ticket(ticket))):
            return division.unanswered.get(ticket)
        return self.entries.get(ticket)

    def cut(self, entry: Entry, pieces: Iterable[range]) -> list[Entry]:
        """Put parts with these samples in the place of a request or of a part, and return them."""
        whole = whole_ticket(entry.request.ticket)
        unanswered = self.divisions.setdefault(whole, Division()).unanswered
        unanswered.pop(entry.request.ticket, None)
        new = [Entry(entry.request._replace(ticket=part_ticket(whole, each)), entry.strikes) for each in pieces if each]
        unanswered.update((part.request.ticket, part) for part in new)
        return new


class Leases:
    """Who holds which request. After a restart, a worker may hold one that no record has fed yet."""

    def __init__(self) -> None:
        self.holders: dict[str, dict[int, Worker]] = {}
        self._held: dict[Worker, dict[str, set[int]]] = {}
        self.total = 0  # of all that were ever added

    def of_job(self, job_id: str) -> dict[int, Worker]:
        return self.holders.get(job_id, {})

    def of_worker(self, worker: Worker) -> dict[str, set[int]]:
        return self._held.get(worker, {})

    def add(self, job_id: str, worker: Worker, tickets: list[int]) -> None:
        if tickets:
            self.total += len(tickets)
            self.holders.setdefault(job_id, {}).update(dict.fromkeys(tickets, worker))
            self._held.setdefault(worker, {}).setdefault(job_id, set()).update(tickets)

    def end(self, job_id: str, tickets: Iterable[int]) -> dict[Worker, list[int]]:
        """Returns who held them."""
        holders = self.of_job(job_id)
        ended: dict[Worker, list[int]] = {}
        for ticket in tickets:
            if worker := holders.pop(ticket, None):
                ended.setdefault(worker, []).append(ticket)
        if not holders:
            self.holders.pop(job_id, None)
        for worker, its_tickets in ended.items():
            held = self._held[worker]
            held[job_id].difference_update(its_tickets)
            if not held[job_id]:
                del held[job_id]
            if not held:
                del self._held[worker]
        return ended
