"""The parts that messages are made of, and the messages that both workers and clients use."""

from dataclasses import dataclass, field
from typing import Annotated, Literal

from pydantic import Field

from .. import limits
from ..keys import Z85
from ..rows import Count, Delta, Output

JobId = Annotated[str, Field(pattern=r"^[0-9a-f]{32}$")]
Name = Annotated[str, Field(min_length=1, max_length=limits.NAME_CHARS)]
Text = Annotated[str, Field(max_length=4096)]
Priority = Annotated[int, Field(gt=-(2**63), lt=2**63)]
Seconds = Annotated[float, Field(gt=0, lt=1e12)]
WorkerState = Literal["loading", "ready", "updating", "paused", "asleep", "failed", "draining", "dead"]
PauseMode = Literal["abort", "wait", "keep"]
# What workers can be asked. A look-up changes nothing, so any client may ask for one.
LookUp = Literal[
    "model_info", "identity", "tokenize", "detokenize", "get_supported_tasks", "is_tracing_enabled", "check_health"
]
Method = Literal[
    LookUp,
    "reset_prefix_cache",
    "reset_mm_cache",
    "collective_rpc",
    "start_profile",
    "stop_profile",
    "do_log_stats",
    "grow",
    "retire",
]


class Message:
    pass


@dataclass
class Route:
    """Where a live job's outputs go. The client takes only those that carry the token."""

    address: Text
    token: Text
    public: Z85 | None = None  # the key of the client's socket, in a pool with keys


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


@dataclass
class ForTenant(Message):
    """An admin may act as a tenant, as the gateway does. For a client, the broker fills in its own."""

    tenant: Name | None = field(default=None, kw_only=True)  # None sees every tenant's jobs


@dataclass
class Reset(Message):
    """The broker does not know this session, or has missed a part of it."""


@dataclass
class Refused(Message):
    """Dialling again would not help."""

    reason: Text
    code: Text = "protocol_error"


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


@dataclass
class Bye(Message):
    """From a worker or a client that is about to stop."""

    error: Text | None = None  # why a worker cannot go on
