"""What a worker needs of an engine. Three engines do it: vLLM, a simulated one, and one that calls an API.

An engine may import `protocol`, `fingerprint` and `worker.machine`, but no more of the worker, nor another engine.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, NoReturn, Protocol

from promptmill.errors import PoolError
from promptmill.protocol.bodies import Answer, Body

from .api.address import ApiServer
from .model_files import KnownFiles
from .options import EngineOptions

NO_CHAT_TEMPLATE = (
    "the model has no chat template: take its instruction-tuned version, give --chat-template, or send plain text"
)
CANNOT_START = "cannot_start"  # the code of a failed start that none of our speed-ups can have caused
REFUSED = "refused"  # the code of an error that no restart would mend
OUT_OF_MEMORY = "out_of_memory"  # the code with which a worker tells its supervisor of that death
# While an urgent request runs, a step starts no more prompts than make up this many tokens, so that it stays short.
PROMPT_TOKENS_BESIDE_URGENT = 2048


class EngineDeadError(PoolError):
    """The engine will never answer again."""

    @property
    def out_of_memory(self) -> bool:
        text = self.message.lower()
        return any(sign in text for sign in ("out of memory", "outofmemory", "allocate memory"))


@dataclass
class Placement:
    """How an engine shares its GPUs, or its machine, with others."""

    sharers: int = 1  # engines that divide the memory evenly
    cache_blocks: int | None = None  # known from an earlier start, when the memory could still be measured
    max_side_workers: int = 0  # side workers that this one may leave room for
    side_cache_bytes: int | None = None  # set for a side worker


@dataclass
class Nodes:
    """This machine's place in an engine that spans several."""

    count: int
    rank: int
    address: str  # of node 0
    port: int
    seed: int = 0  # the same on all of them, for an engine that was given none


@dataclass
class EngineSpec:
    kind: str
    model: str
    options: EngineOptions = field(default_factory=EngineOptions)
    served_model: str | None = None  # None is the same as `model`
    parallel_sizes: dict[str, int] = field(default_factory=dict)  # by vLLM's names, such as `tensor_parallel_size`
    placement: Placement = field(default_factory=Placement)
    number: int = 0  # among this machine's workers
    log: str | None = None  # where this process's output goes
    shared_attention: bool = True
    speculates: bool = False
    has_speedups: bool = True  # False after a start that failed with them
    quick_start: bool = False  # start without compiling, unless an option says how to compile
    nodes: Nodes | None = None
    api: ApiServer | None = None

    @property
    def is_follower(self) -> bool:
        """Whether it only runs ranks for an engine whose worker is on another node."""
        return self.nodes is not None and self.nodes.rank > 0


@dataclass
class EngineInfo:
    max_model_len: int
    max_num_seqs: int
    max_num_batched_tokens: int
    has_chat_template: bool
    default_sampling_params: dict[str, Any]
    is_pooling: bool = False
    tokenizer: str | None = None
    tokenizer_revision: str | None = None
    cache_blocks: int | None = None
    fewer_cache_blocks: int | None = None  # for the next start, if this engine runs out of memory
    cache_tokens: int = 0  # 0 where the model has no cache
    cache_costs: dict[str, Any] = field(default_factory=dict)  # the fields of a `CacheCosts`
    side_workers: int = 0
    side_cache_bytes: int | None = None
    fingerprint: dict[str, str] = field(default_factory=dict)  # what workers of one model must agree on
    old_fingerprint: dict[str, str] = field(default_factory=dict)  # the fields that release 0.2 gave other values
    files_changed_at: float = 0.0  # when the newest of the model's local files was written
    shared_attention: bool = False
    shared_attention_reason: str | None = "the simulated engine has no attention"  # why it is not in use
    speculation: str | None = None  # what drafts its tokens
    speculation_reason: str | None = "the engine is not vLLM"  # why nothing does
    is_quick_start: bool = False
    is_seeded: bool = False  # by the user, who may have given another machine's engine the same seed


class Load(NamedTuple):
    steps: int  # grows as long as the engine makes progress
    sequences: int  # one for each sample of each unfinished request, but for those that are downloading
    running: int  # the sequences that have started
    cache_usage: float
    downloading: int = 0  # the requests that wait for an image or the like
    downloading_slowly: int = 0  # those of them that have waited for a second or more


class Listener(Protocol):
    def finished(self, request_id: int, answer: Answer) -> None:
        """Once for each request that was not dropped. A bad request has an answer with an error."""

    def progressed(self, request_id: int, delta: Answer) -> None:
        """A streamed request's new tokens. Its answer still has them all."""

    def stepped(self) -> None: ...

    def noticed(self, text: str) -> None:
        """Something that the user should hear now. The text follows the worker's name."""


class Engine(Protocol):
    def load(self) -> EngineInfo:
        """Blocks, on a thread of its own. Raises a PromptmillError with the cause if it cannot start.

        On a follower it never returns, and raises such an error when a rank dies.
        """

    async def run(self, listener: Listener) -> NoReturn:
        """Works until it dies, and then raises EngineDeadError."""

    def add(self, requests: Sequence[tuple[int, Body]]) -> None: ...

    def hurry(self, request_ids: Sequence[int]) -> None:
        """Start these, which were just added, before the others. A running one may have to pause for them."""

    def drop(self, request_ids: Sequence[int]) -> None:
        """Stop these, and say nothing more of them."""

    def abort(self, request_ids: Sequence[int]) -> None:
        """Finish these soon, with the tokens that they have."""

    def current_load(self) -> Load: ...

    def started(self) -> set[int]:
        """The unfinished requests that would lose tokens if they were dropped."""

    def generated(self) -> dict[int, int]:
        """The tokens that each unfinished request has so far."""

    def sample_lengths(self) -> dict[int, dict[int, int]]:
        """The same, for each unfinished sample of each request that has started."""

    # Controls. Each raises an exception with the cause, and leaves the engine alive.

    async def pause(self, *, clear_cache: bool) -> None:
        """Freeze whatever is running."""

    async def resume(self) -> None: ...

    def check_can_sleep(self) -> None: ...

    async def sleep(self, level: int) -> None: ...

    async def wake(self, tags: list[str]) -> None:
        """It stays paused."""

    async def check_weights(self, path: str) -> None:
        """Find the faults that can be found without touching the weights in use."""

    async def load_weights(self, path: str | None) -> KnownFiles:
        """None is the model that the engine was started with. Nothing of the old weights stays cached."""

    async def add_adapter(self, name: str, path: str) -> None: ...

    async def remove_adapter(self, name: str) -> None: ...

    async def ask(self, method: str, arguments: dict[str, Any]) -> Any:
        """A call that leaves no state behind for a later worker to take on, such as `tokenize`."""


def make_engine(spec: EngineSpec) -> Engine:
    """This may take many seconds, since it imports the engine."""
    if spec.api:
        from .api.engine import ApiEngine

        return ApiEngine(spec.model, spec.api)
    if spec.kind == "sim":
        from .sim.engine import SimEngine

        return SimEngine(spec)
    from .vllm import make_vllm_engine

    return make_vllm_engine(spec)
