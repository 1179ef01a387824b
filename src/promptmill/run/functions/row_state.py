"""What a pipeline knows about a row that has started, and about a call that has to run."""

import asyncio
from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

from promptmill.protocol.rows import Output, Row

from ..rows import RunRow


@dataclass(eq=False, slots=True)
class Reservation:
    """Room in a model's caches for one context of a row. It lasts until the row's next call, which takes its place."""

    model: str | None
    key: bytes
    prompt_bytes: int
    samples: int
    more_tokens: float  # of its answers, and of the turns that are expected to follow
    is_answered: bool = False
    is_counted: bool = False


@dataclass(eq=False, slots=True)
class RowState:
    """A row *prepares* until a call of its own is missing. It then *waits* until it is *admitted*."""

    row: RunRow
    is_preparing: bool = True
    waiting_bytes: int = 0  # its share of the window, until it is admitted
    waiting: list["Call"] = field(default_factory=list)
    is_admitted: bool = False
    first_model: str | None = None  # whose room it was admitted to
    running: set["Call"] = field(default_factory=set)
    out_of_turn: set["Call"] = field(default_factory=set)  # whose models have given their GPUs to another
    awaited_models: int = 0  # those calls, and its questions about such models
    gathered_bytes: int = 0  # its share of the window meanwhile
    is_over: bool = False
    steps: int = 0  # that it is waiting for
    queued_steps: int = 0  # those among them that wait for a process or a thread
    asked: Counter[Hashable] = field(default_factory=Counter)  # how often it has run each step

    reservations: list[Reservation] = field(default_factory=list)
    # The tokens of its first context and of its longest. They are 0 until an answer has come.
    first_tokens: int = 0
    most_tokens: int = 0
    continues: bool = False  # a call of its own has begun with the prompt of an earlier one

    timeout: asyncio.Timeout | None = None
    remaining_s: float | None = None  # of the timeout, while its clock stands

    def stop_clock(self) -> None:
        """Waiting for its turn does not count against a row."""
        if self.timeout and (deadline := self.timeout.when()) and not (self.is_over or self.timeout.expired()):
            self.remaining_s = deadline - asyncio.get_running_loop().time()
            self.timeout.reschedule(None)

    def set_clock_back(self, seconds: float) -> None:
        """For time that was not the row's own."""
        if self.timeout and (deadline := self.timeout.when()) and not (self.is_over or self.timeout.expired()):
            self.timeout.reschedule(deadline + seconds)

    def start_clock(self) -> None:
        """The clock goes on where it stood."""
        if self.awaited_models or (self.steps and self.queued_steps == self.steps):
            return
        if self.timeout and self.remaining_s is not None and not self.is_over:
            self.timeout.reschedule(asyncio.get_running_loop().time() + self.remaining_s)
            self.remaining_s = None


@dataclass(eq=False, slots=True)
class Call:
    """A request that has no kept answer."""

    row: RowState
    model: str | None
    request: Row
    samples: int
    key: bytes
    fingerprints: Sequence[str]
    output: asyncio.Future[Output]
    ticket: int | None = None  # in the live job, once it has been sent
    reservation: Reservation | None = None
