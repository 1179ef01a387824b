"""Between a client and the broker, about its session and its live jobs."""

from dataclasses import dataclass, field

from ..keys import Z85
from ..rows import Count, Request
from ..work import Work
from .common import ForTenant, JobId, Message, Priority, Route, Text

# From a client


@dataclass
class ClientHello(Message):
    jobs: list[JobId]


@dataclass
class Ping(Message):
    pass


@dataclass
class Open(ForTenant):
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
    ahead: Count = 0  # this many of the first requests go on with earlier ones, and pass those that wait
    work_left: Work | None = None  # all that has no output yet, once no more can be added


@dataclass
class Close(Message):
    job: JobId


# To a client


@dataclass
class ClientPulse(Message):
    window: Count  # how many unfinished requests of a live job the broker wants
    unfinished_tokens: dict[JobId, Count]
    unserved: list[Text]  # the models that its live jobs need and no ready worker has, each with its load's phase
    seconds_left: dict[JobId, float] = field(default_factory=dict)


@dataclass
class WorkerKeys(Message):
    """Who may push outputs to the client's socket. It follows the hello, and each change of the keys."""

    keys: list[Z85]


@dataclass
class Stopped(Message):
    """A live job cannot go on."""

    job: JobId
    code: Text
    reason: Text
