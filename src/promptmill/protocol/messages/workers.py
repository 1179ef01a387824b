"""Between a worker and the broker."""

from dataclasses import dataclass, field
from typing import Annotated, Literal, NamedTuple

from pydantic import Field

from ..cache_costs import CacheCosts
from ..keys import ADMIN, Grant
from ..rows import CUT, FAILED, OK, Blob, Count, Output, Request
from .common import JobId, Message, Method, Name, PoolState, Route, Seconds, Text, WorkerState

Phase = Literal[
    "waiting for the other nodes",
    "waiting for the pool to wake",
    "starting",
    "downloading",
    "loading weights",
    "compiling",
    "capturing graphs",
    "warming up",
]

# From a worker


@dataclass
class WorkerInfo:
    id: Name  # a restarted worker keeps it
    host: Text
    pid: Count
    model: Text
    gpus: list[Text] = field(default_factory=list)
    side: bool = False  # it has a small cache, and only helps out with short answers
    rank: Count = 0  # the one that it would like, until the broker has given it one
    capacity: Count | None = None  # how many workers its supervisor could run in all; None is any number
    restart_cause: Text | None = None  # how its last process ended, as its supervisor saw it


@dataclass
class WorkerHello(Message):
    info: WorkerInfo
    held: dict[JobId, list[Count]]  # running, or finished and not yet released
    active: Count  # how many of those are in the engine
    active_bytes: Count


@dataclass
class Loaded(Message):
    """Whatever bears on its engine's answers, which the workers of one model must agree on, and its sizes."""

    fingerprint: Annotated[dict[Name, Text], Field(max_length=64)]
    cache_tokens: Count = 0
    max_num_seqs: Count = 0
    cache_costs: CacheCosts = field(default_factory=CacheCosts)


@dataclass
class Report(Message):
    """The worker's credit. It has room for `limit` requests, less those that have not left its engine."""

    state: WorkerState
    limit: Count
    left: Count  # counted from the start of the session
    left_bytes: Count
    state_id: Text = ""
    waiting: Count = 0  # about so many requests wait for room in its engine


@dataclass
class Returned(Message):
    """The answer to a Recall. These requests had not started, and have left the engine."""

    tickets: dict[JobId, list[Count]]


@dataclass
class PartOutputs(Message):
    """The outputs of parts of requests (see `protocol.parts`), which the broker joins for the job's record."""

    job: JobId
    outputs: list[Output]


@dataclass
class Applied(Message):
    state_id: Text
    error: Text | None


@dataclass
class RpcReply(Message):
    rpc_id: Count
    value: Blob
    error: Text | None


@dataclass
class Tally:
    """What a worker has finished since its last heartbeat. Live outputs pass the broker by, so it cannot count them."""

    completed: Count = 0
    failed: Count = 0
    prompt_tokens: Count = 0
    cached_tokens: Count = 0
    output_tokens: Count = 0

    def count(self, output: Output, *, is_row: bool = True) -> None:
        """Count a finished request and its prompt."""
        self.completed += is_row and output.outcome in (OK, CUT)
        self.failed += output.outcome == FAILED
        self.prompt_tokens += output.prompt_tokens
        self.cached_tokens += output.cached_tokens


_Duration = Annotated[float, Field(ge=0, lt=1e12)]


class StepTimes(NamedTuple):
    """How long an engine's steps took. What is neither the answers' nor unknown went to prompts."""

    all_s: _Duration = 0.0
    answers_s: _Duration = 0.0
    unknown_s: _Duration = 0.0

    def plus(self, other: "StepTimes") -> "StepTimes":
        return StepTimes(self.all_s + other.all_s, self.answers_s + other.answers_s, self.unknown_s + other.unknown_s)

    def minus(self, other: "StepTimes") -> "StepTimes":
        return StepTimes(self.all_s - other.all_s, self.answers_s - other.answers_s, self.unknown_s - other.unknown_s)


@dataclass
class Loading:
    """How far an engine's start has come."""

    phase: Phase
    downloaded_bytes: Count | None = None
    total_bytes: Count | None = None
    idle_s: Seconds | None = None  # for how long it has made no progress


@dataclass
class Heartbeat(Message):
    running: Count
    cache_usage: float
    unfinished_tokens: dict[JobId, Count]
    tally: Tally = field(default_factory=Tally)
    stalled_s: Seconds | None = None  # for how long its engine has had work and made no step
    loading: Loading | None = None
    steps: StepTimes = field(default_factory=StepTimes)  # since its last heartbeat
    new_tokens: dict[JobId, Count] = field(default_factory=dict)  # made in those steps


@dataclass
class Died(Message):
    """The engine died or stalled while it held these requests."""

    cause: Text
    out_of_memory: bool
    running: dict[JobId, list[Count]]


# To a worker


@dataclass
class Assign(Message):
    job: JobId
    route: Route | None
    requests: list[Request]
    tenant: Name = ADMIN
    grants: list[Grant] = field(default_factory=list)
    is_urgent: bool = False  # they start at once, even in a full engine


@dataclass
class Recall(Message):
    """Another worker has room. Of the newest `count` requests, return those of these jobs that have not started."""

    jobs: list[JobId]
    count: Count


@dataclass
class Release(Message):
    """The record has these outputs: stop running them, or stop holding them."""

    job: JobId
    tickets: list[Count]


@dataclass
class Forget(Message):
    job: JobId


@dataclass
class SetState(Message):
    state: PoolState
    rank: Count


@dataclass
class RpcRequest(Message):
    rpc_id: Count
    method: Method
    arguments: Blob
    may_name_adapters: bool = False  # its sender may have a worker look at adapters that the pool does not have


@dataclass
class WorkerPulse(Message):
    done: bool  # the pool has had jobs for this model, and none is unfinished
