"""What the scheduler asks the broker to do: send to a worker, or tell a job's record."""

from dataclasses import dataclass

from promptmill.protocol.messages import Message
from promptmill.protocol.rows import Output

from .state import Job, Worker


@dataclass
class Send:
    worker: Worker
    message: Message


@dataclass
class Struck:
    job: Job
    strikes: dict[int, int]


@dataclass
class Blamed:
    job: Job
    ticket: int
    cause: str


@dataclass
class Throttled:
    job: Job


@dataclass
class Joined:
    """All the parts of a request have finished."""

    job: Job
    output: Output
    is_repeat: bool = False


Instruction = Send | Struck | Blamed | Throttled | Joined
