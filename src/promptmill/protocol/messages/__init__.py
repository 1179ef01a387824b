"""Every message, by who sends it.

Within a session (see `protocol.session`) messages arrive once and in order. A session may end at any moment, and
the next one opens with the dialler's whole state, so each message must be safe to act on twice.
"""

# ruff: noqa: F403, F405

from .calls import *
from .common import *
from .live import *
from .workers import *

ALL: tuple[type[Message], ...] = (
    *(Reset, Refused, Outputs, Abort, Bye),
    *(WorkerHello, Loaded, Report, Heartbeat, Died, Applied, RpcReply, Returned, PartOutputs),
    *(Assign, Recall, Release, Forget, SetState, RpcRequest, WorkerPulse),
    *(ClientHello, Ping, Open, Feed, Close),
    *(ClientPulse, WorkerKeys, Stopped, Reply),
    *(CheckToken, GetState, ChangeState, AskWorkers, GetDemand),
    *(GetStatus, GetOverview, OpenJob, FindJob, ListJobs, GetJob, AddRows, CloseJob, ReadRows),
    *(BrowseRows, ListFailed, RetryRows, TrimJob, CancelJob, DeleteJob, ExpireJob, ReportRun),
    *(GetDocument, PutDocument, ListDocuments, DeleteDocument, PutChunk, GetChunk),
)
