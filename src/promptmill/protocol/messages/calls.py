"""A client's calls. The broker answers each with one Reply."""

from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from pydantic import Field

from .. import limits
from ..job_creator import Origin
from ..rows import Blob, Count, Row
from .common import ForTenant, JobId, Message, Method, Name, PauseMode, Priority, Seconds, Text

# How a job may be ended early. The last two are for batches over HTTP, and are cancelled jobs in every other way.
Ending = Literal["cancelled", "expired", "failed"]
ListedState = Literal["waiting", "running", "finished", "stopped", Ending]
RowSelection = Literal["all", "finished", "failed", "cut_off"]


@dataclass
class Reply(Message):
    call: Count
    value: Any = None
    error: tuple[str, str] | None = None  # a code and a message


@dataclass
class Call(ForTenant):
    call: Count = field(default=0, kw_only=True)


@dataclass
class GetStatus(Call):
    pass


@dataclass
class GetOverview(Call):
    """The status with its jobs in sum, which costs the same however many are over."""


@dataclass
class CheckToken(Call):
    """Answered with the name of a bearer token's key and its tenant, which is None for an admin's."""

    digest: Text


@dataclass
class ModelCall(Call):
    model: Text | None


@dataclass
class GetState(ModelCall):
    pass


@dataclass
class ChangeState(ModelCall):
    """Answered with the model's state, once its workers have taken it on."""

    action: Literal["pause", "resume", "sleep", "wake", "reload", "add_adapter", "remove_adapter"]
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

    method: Method
    arguments: Annotated[Blob, Field(max_length=limits.REQUEST_BYTES)]
    worker: Name | Count | None = None  # an id or a rank
    any_one: bool = False
    may_load: bool = True  # If the model is loaded on demand and has no worker, the call then waits for one.


@dataclass
class GetDemand(Call):
    """Says which models are loaded on demand, and is answered with how much waits for each."""

    models: list[Text]
    taking_turns: list[Text]  # those among them whose workers end when another needs their GPUs


@dataclass
class OpenJob(Call):
    """Find the stored job of this name, or make it with this id."""

    job: JobId
    name: Name
    model: Text | None
    priority: Priority
    ttl_s: Seconds | None
    origin: Origin  # what made it


@dataclass
class FindJob(Call):
    name: Name


@dataclass
class ListJobs(Call):
    """Answered with a page of the stored jobs whose names have all these words, and with how many there are."""

    words: Annotated[str, Field(max_length=limits.NAME_CHARS)]
    state: ListedState | None
    offset: Count
    limit: Annotated[Count, Field(ge=1, le=1024)]


@dataclass
class JobCall(Call):
    job: JobId


@dataclass
class GetJob(JobCall):
    wait: bool = False  # answer only once it is finished, cancelled or stopped


@dataclass
class ReportRun(JobCall):
    """Gives a run's live job its name and its counts of rows, which only the run knows. Answered as `GetJob` is."""

    name: Name
    total: Count
    completed: Count
    failed: Count
    cut_off: Count
    prompt_tokens: Count


@dataclass
class AddRows(JobCall):
    """Answered with the first index, the count and the digest of the first batch that had this key."""

    key: Text
    digest: Annotated[Blob, Field(max_length=64)]
    rows: list[Row]
    bulk: bool = False  # a part of a list or a file, with more close behind
    keep_key: bool = True  # false if it is only there to make sending again safe


@dataclass
class CloseJob(JobCall):
    pass


@dataclass
class ReadRows(JobCall):
    """Outputs from `start` on: an index, or in "finished" order a cursor."""

    order: Literal["input", "finished"]
    start: Annotated[Count, Field(le=limits.JOB_ROWS + 1)]
    limit: Annotated[Count, Field(ge=1, le=limits.BATCH_ROWS)]
    wait: bool  # false leaves out what is unfinished


@dataclass
class BrowseRows(JobCall):
    """Answered at once with some of the selected rows from an index on, and with the next one's index or None."""

    selection: RowSelection
    start: Annotated[Count, Field(le=limits.JOB_ROWS + 1)]
    limit: Annotated[Count, Field(ge=1, le=limits.BATCH_ROWS)]
    with_requests: bool
    backwards: bool = False  # towards the first row


@dataclass
class ListFailed(JobCall):
    start: Annotated[Count, Field(le=limits.JOB_ROWS + 1)]


@dataclass
class RetryRows(JobCall):
    """Resume the job, and run these failed rows again."""

    rows: Annotated[list[Count], Field(max_length=limits.BATCH_ROWS)]


@dataclass
class TrimJob(JobCall):
    """Frees one batch, and answers whether there is more."""

    cursor: Annotated[Count, Field(le=limits.JOB_ROWS)]


@dataclass
class CancelJob(JobCall):
    ending: Ending = "cancelled"


@dataclass
class DeleteJob(JobCall):
    pass


@dataclass
class ExpireJob(JobCall):
    """Delete it this long from now."""

    ttl_s: Seconds


@dataclass
class DocumentCall(Call):
    """A document is answered as its id, shelf, version, tenant and value, or as None where there is none."""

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
