"""Every message, by who sends it.

Within a session (see `link`) messages arrive once and in order. A session may end at any moment, and
the next one opens with the dialler's whole state, so each message must be safe to act on twice.
"""

from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from pydantic import Field

from . import limits
from .rows import Blob, Count, Output, Request, Row

JobId = Annotated[str, Field(pattern=r"^[0-9a-f]{32}$")]
Name = Annotated[str, Field(min_length=1, max_length=limits.NAME_CHARS)]
Text = Annotated[str, Field(max_length=4096)]
Priority = Annotated[int, Field(gt=-(2**63), lt=2**63)]
Seconds = Annotated[float, Field(gt=0, lt=1e12)]
WorkerState = Literal["loading", "ready", "draining", "dead"]


class Message:
    pass


@dataclass
class Route:
    """Where a live job's outputs go. The client takes only those that carry the token."""

    address: Text
    token: Text


# Between the broker and anyone


@dataclass
class Reset(Message):
    """The broker does not know this session, or has missed a part of it."""


@dataclass
class Refused(Message):
    """Dialling again would not help."""

    reason: Text


@dataclass
class Outputs(Message):
    """From a worker to the job's record: straight, or by way of the broker."""

    job: JobId
    outputs: list[Output]
    token: Text = ""


# From a worker


@dataclass
class WorkerInfo:
    id: Name  # a restarted worker keeps it
    host: Text
    pid: Count
    model: Text
    gpus: list[Text] = field(default_factory=list)
    side: bool = False  # it has a small cache, and only helps out with short answers


@dataclass
class WorkerHello(Message):
    info: WorkerInfo
    held: dict[JobId, list[Count]]  # running, or finished and not yet released
    active: Count  # how many of those are in the engine
    active_bytes: Count


@dataclass
class Report(Message):
    """The worker's credit. It has room for `limit` requests, less those that have not left its engine."""

    state: WorkerState
    limit: Count
    left: Count  # counted from the start of the session
    left_bytes: Count


@dataclass
class Heartbeat(Message):
    running: Count
    cache_usage: float
    unfinished_tokens: dict[JobId, Count]


@dataclass
class Died(Message):
    """The engine died or stalled while it held these requests."""

    cause: Text
    out_of_memory: bool
    running: dict[JobId, list[Count]]


@dataclass
class Bye(Message):
    """From a worker or a client that is about to stop."""


# To a worker


@dataclass
class Assign(Message):
    job: JobId
    route: Route | None
    requests: list[Request]


@dataclass
class Release(Message):
    """The record has these outputs: stop running them, or stop holding them."""

    job: JobId
    tickets: list[Count]


@dataclass
class Forget(Message):
    job: JobId


@dataclass
class WorkerPulse(Message):
    done: bool  # the pool has had jobs for this model, and none is unfinished


# From a client, about its live jobs


@dataclass
class ClientHello(Message):
    jobs: list[JobId]


@dataclass
class Ping(Message):
    pass


@dataclass
class Open(Message):
    job: JobId
    model: Text | None
    priority: Priority
    route: Route | None


@dataclass
class Feed(Message):
    job: JobId
    requests: list[Request]
    done: list[Count]
    unsent: Count
    output_tokens: Count  # of all its outputs so far
    paused: bool  # its reader is behind
    closed: bool  # the caller will add no more


@dataclass
class Close(Message):
    job: JobId


# To a client


@dataclass
class ClientPulse(Message):
    window: Count  # how many unfinished requests of a live job the broker wants
    unfinished_tokens: dict[JobId, Count]
    unserved: list[Text]  # the models that its live jobs need and no ready worker has


@dataclass
class Stopped(Message):
    """A live job cannot go on."""

    job: JobId
    code: Text
    reason: Text


@dataclass
class Reply(Message):
    call: Count
    value: Any = None
    error: tuple[str, str] | None = None  # a code and a message


# From a client, each answered by one Reply


@dataclass
class Call(Message):
    call: Count = field(default=0, kw_only=True)


@dataclass
class GetStatus(Call):
    pass


@dataclass
class OpenJob(Call):
    """Find the stored job of this name, or make it with this id."""

    job: JobId
    name: Name
    model: Text | None
    priority: Priority
    ttl_s: Seconds | None
    origin: Text  # what made it, so that one kind of producer does not add to another's job


@dataclass
class FindJob(Call):
    name: Name


@dataclass
class JobCall(Call):
    job: JobId


@dataclass
class GetJob(JobCall):
    wait: bool = False  # answer only once it is finished, cancelled or stopped


@dataclass
class AddRows(JobCall):
    """Answered with the first index, the count and the digest of the first batch that had this key."""

    key: Text
    digest: Annotated[Blob, Field(max_length=64)]
    rows: list[Row]
    bulk: bool = False  # a part of a list or a file, with more close behind


@dataclass
class CloseJob(JobCall):
    closed: bool = True


@dataclass
class ReadRows(JobCall):
    """Outputs from `start` on: an index, or in "finished" order a cursor."""

    order: Literal["input", "finished"]
    start: Annotated[Count, Field(le=limits.JOB_ROWS + 1)]
    limit: Annotated[Count, Field(ge=1, le=limits.BATCH_ROWS)]
    wait: bool  # false leaves out what is unfinished


@dataclass
class ListFailed(JobCall):
    start: Annotated[Count, Field(le=limits.JOB_ROWS + 1)]


@dataclass
class RetryRows(JobCall):
    """Resume the job, and run these failed rows again: as they were, or in a new form."""

    rows: Annotated[list[tuple[Count, Row | None]], Field(max_length=limits.BATCH_ROWS)]


@dataclass
class TrimJob(JobCall):
    """Frees one batch, and answers whether there is more."""

    cursor: Annotated[Count, Field(le=limits.JOB_ROWS)]


@dataclass
class CancelJob(JobCall):
    pass


@dataclass
class DeleteJob(JobCall):
    pass


ALL: tuple[type[Message], ...] = (
    *(Reset, Refused, Outputs, Bye),
    *(WorkerHello, Report, Heartbeat, Died),
    *(Assign, Release, Forget, WorkerPulse),
    *(ClientHello, Ping, Open, Feed, Close),
    *(ClientPulse, Stopped, Reply),
    *(GetStatus, OpenJob, FindJob, GetJob, AddRows, CloseJob, ReadRows),
    *(ListFailed, RetryRows, TrimJob, CancelJob, DeleteJob),
)
