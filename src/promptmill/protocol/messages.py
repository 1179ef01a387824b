"""Every message, by who sends it.

Within a session (see `link`) messages arrive once and in order. A session may end at any moment, and
the next one opens with the dialler's whole state, so each message must be safe to act on twice.
"""

from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from pydantic import Field

from . import limits
from .rows import Blob, Count, Delta, Output, Request, Row

JobId = Annotated[str, Field(pattern=r"^[0-9a-f]{32}$")]
Name = Annotated[str, Field(min_length=1, max_length=limits.NAME_CHARS)]
Text = Annotated[str, Field(max_length=4096)]
Priority = Annotated[int, Field(gt=-(2**63), lt=2**63)]
Seconds = Annotated[float, Field(gt=0, lt=1e12)]
WorkerState = Literal["loading", "ready", "updating", "paused", "asleep", "failed", "draining", "dead"]
PauseMode = Literal["abort", "wait", "keep"]


class Message:
    pass


@dataclass
class Route:
    """Where a live job's outputs go. The client takes only those that carry the token."""

    address: Text
    token: Text


@dataclass(frozen=True)
class Adapter:
    number: Count  # the caller's own id for it, which engines never see
    path: Text
    added: Text  # the id of the state that added it


@dataclass(frozen=True)
class Weights:
    path: Text | None = None  # None is the model as a worker first loads it
    version: Text = "default"
    added: Text = ""


@dataclass(frozen=True)
class PoolState:
    """What every engine of one model should be like. A worker gets work only while it has this `id`."""

    id: Text = ""
    paused: bool = False
    sleep_level: Literal[0, 1, 2] | None = None
    awake: tuple[Text, ...] = ()  # the parts that have been woken, while the rest sleeps
    weights: Weights = Weights()
    adapters: dict[Name, Adapter] = field(default_factory=dict)
    # How to get here from the state before.
    mode: PauseMode = "wait"
    clear_cache: bool = False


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
    deltas: list[Delta] = field(default_factory=list)  # they come before `outputs`


@dataclass
class Abort(Message):
    """From a client, and on to a worker: finish these with the tokens that they have."""

    job: JobId
    tickets: list[Count]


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
    state_id: Text = ""


@dataclass
class Applied(Message):
    state_id: Text
    error: Text | None


@dataclass
class Told(Message):
    ask: Count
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


@dataclass
class Heartbeat(Message):
    running: Count
    cache_usage: float
    unfinished_tokens: dict[JobId, Count]
    tally: Tally = field(default_factory=Tally)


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
class SetState(Message):
    state: PoolState
    rank: Count


@dataclass
class Ask(Message):
    ask: Count
    method: Name
    arguments: Blob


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
    rank: Count | None = None  # only the worker with this rank may run it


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
class ModelCall(Call):
    model: Text | None


@dataclass
class ChangeState(ModelCall):
    """Answered with the model's state, once its workers have taken it on."""

    action: Literal["none", "pause", "resume", "sleep", "wake", "reload", "add_adapter", "remove_adapter"]
    mode: PauseMode = "wait"
    clear_cache: bool = False
    level: Literal[0, 1, 2] = 1
    tags: list[Literal["weights", "kv_cache", "scheduling"]] | None = None
    name: Name = "default"  # of an adapter, or of a version of the weights
    path: Text = ""
    number: Count = 0


@dataclass
class AskWorkers(ModelCall):
    """Answered with the packed value of each worker that was asked, in order of rank."""

    method: Name
    arguments: Annotated[Blob, Field(max_length=limits.REQUEST_BYTES)]
    worker: Name | Count | None = None  # an id or a rank
    any_one: bool = False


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


@dataclass
class ExpireJob(JobCall):
    """Delete it this long from now."""

    ttl_s: Seconds


@dataclass
class DocumentCall(Call):
    """A document is answered as its id, shelf, version and value, or as None where there is none."""

    id: Annotated[str, Field(max_length=limits.NAME_CHARS)]


@dataclass
class GetDocument(DocumentCall):
    pass


@dataclass
class PutDocument(DocumentCall):
    """It is written only if it still has this version, 0 for a new one. Answered with the document as it then is."""

    version: Count
    shelf: Name
    label: Name
    expires_at: Seconds | None
    value: Annotated[Blob, Field(max_length=64 * 1024)]


@dataclass
class ListDocuments(DocumentCall):
    """Those of a shelf in order of id, from the one after `id`, which may be empty."""

    shelf: Name
    label: Name | None
    descending: bool
    limit: Annotated[Count, Field(ge=1, le=1024)]


@dataclass
class DeleteDocument(DocumentCall):
    pass


@dataclass
class PutChunk(DocumentCall):
    number: Count
    data: Annotated[Blob, Field(max_length=limits.BATCH_BYTES)]


@dataclass
class GetChunk(DocumentCall):
    """Answered with its data, or with None past the last."""

    number: Count


ALL: tuple[type[Message], ...] = (
    *(Reset, Refused, Outputs, Abort, Bye),
    *(WorkerHello, Report, Heartbeat, Died, Applied, Told),
    *(Assign, Release, Forget, SetState, Ask, WorkerPulse),
    *(ClientHello, Ping, Open, Feed, Close),
    *(ClientPulse, Stopped, Reply),
    *(ChangeState, AskWorkers),
    *(GetStatus, OpenJob, FindJob, GetJob, AddRows, CloseJob, ReadRows),
    *(ListFailed, RetryRows, TrimJob, CancelJob, DeleteJob, ExpireJob),
    *(GetDocument, PutDocument, ListDocuments, DeleteDocument, PutChunk, GetChunk),
)
