"""How many rows' functions have started. Starting them early gives admission a window of first calls to sort."""

import asyncio

from promptmill.protocol.limits import MIB

from .row_state import RowState

WINDOW_ROWS = 8192  # beside those that have a call running
WINDOW_BYTES = 128 * MIB  # of the cells and the requests of rows that are not admitted yet
# This many rows may be on their way to a first call, and no row is admitted while as many wait for steps.
BUSY_ROWS = 256
# Where models take turns, each window of rows costs a load of each, so it is larger. Its rows hold their answers.
TURN_ROWS = 65_536
TURN_BYTES = 1024 * MIB
_BYTES_A_TOKEN = 48  # its id in a list, and its text


class Window:
    """A `concurrency` takes the place of each of the limits on rows."""

    def __init__(self, concurrency: int | None) -> None:
        self._concurrency = concurrency
        self._started = self._preparing = self._waiting_bytes = self._gathered_bytes = 0
        self._changed = asyncio.Event()
        self.running_rows = 0
        self.stepping_rows = 0
        self.input_has_ended = self.has_turns = False

    @property
    def has_room(self) -> bool:
        """Whether another row may start."""
        if self._concurrency:
            return self._started < self._concurrency and self._waiting_bytes < WINDOW_BYTES
        # With turns, running rows count too: a call may have been sent to a model that has just given up its GPUs.
        is_full = self._started >= TURN_ROWS if self.has_turns else self._started - self.running_rows >= WINDOW_ROWS
        has_rows = self._preparing < BUSY_ROWS and not is_full
        return has_rows and not self.has_gathered_enough and self._waiting_bytes < WINDOW_BYTES

    @property
    def has_too_many_steps(self) -> bool:
        """Whether admitting more rows would only make the queue for steps longer."""
        # A model that is held back looks as if it had no calls left, and would lose its turn.
        return not self._concurrency and self.stepping_rows >= (WINDOW_ROWS if self.has_turns else BUSY_ROWS)

    @property
    def has_gathered_enough(self) -> bool:
        """Whether the rows that wait for another model's turn take so much memory that it should come."""
        return self._gathered_bytes >= TURN_BYTES

    @property
    def is_settled(self) -> bool:
        """Whether no more first calls will come until some have been admitted."""
        return not self._preparing and (self.input_has_ended or not self.has_room)

    async def wait_for_room(self) -> None:
        """Wait until another row may start."""
        while not self.has_room:
            self._changed.clear()
            await self._changed.wait()

    def start(self, row: RowState) -> None:
        """Its function is about to run."""
        self._started += 1
        self._preparing += 1
        self._charge(row, row.row.size_bytes)

    def wait(self, row: RowState, request_bytes: int) -> None:
        """The row has a call that waits to be admitted."""
        self._end_preparing(row)
        self._charge(row, request_bytes)

    def admit(self, row: RowState) -> None:
        """From here on, the room in the engines bounds its memory."""
        self._charge(row, -row.waiting_bytes)

    def set_aside(self, row: RowState) -> None:
        """The row waits for a model that is not loaded."""
        self._end_preparing(row)
        self._gather(row, row.row.size_bytes + row.most_tokens * _BYTES_A_TOKEN)

    def take_back(self, row: RowState) -> None:
        """That wait is over."""
        self._gather(row, 0)

    def end(self, row: RowState) -> None:
        """Its function has returned or raised."""
        self._started -= 1
        self._end_preparing(row)
        self.admit(row)

    def _end_preparing(self, row: RowState) -> None:
        self._preparing -= row.is_preparing
        row.is_preparing = False

    def _gather(self, row: RowState, size_bytes: int) -> None:
        self._gathered_bytes += size_bytes - row.gathered_bytes
        row.gathered_bytes = size_bytes
        self._changed.set()

    def _charge(self, row: RowState, size_bytes: int) -> None:
        row.waiting_bytes += size_bytes
        self._waiting_bytes += size_bytes
        self._changed.set()
