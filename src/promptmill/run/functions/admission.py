"""Decides when a row's first call goes to a model. Its later calls go at once, and ahead of those of new rows.

A row is admitted while the engines have room, and while the contexts of the rows under way fit their caches. The rows
that wait are sorted by prefix.
"""

import asyncio
import time
from collections import deque
from collections.abc import Callable

from promptmill.protocol.cache_costs import CacheCosts
from promptmill.protocol.order import FAMILY_KEY_BYTES, ranks
from promptmill.protocol.rows import Output

from .cache_use import CacheUse
from .channel import Channel
from .row_state import Call, RowState
from .window import Window

_CACHE_SHARE = 0.9
_SPARE_SEQUENCES = 32
# Long prompts are gathered, to be sorted together, until they pause or this long has passed.
_POLL_S, _PAUSE_S, _GATHER_S = 0.005, 0.1, 2.0


class Gate:
    """Admits rows to one model. `admit_rows` must be running."""

    def __init__(self, window: Window, open_channel: Callable[[Callable[[Call, Output], None]], Channel]) -> None:
        self._window, self.channel = window, open_channel(self._finish)
        self._cache = CacheUse()
        self._max_sequences = self._cache_tokens = 0  # of the pool's ready workers
        self._sequences = 0  # of the calls that are running
        # What arrives while one segment is being admitted is sorted as the next.
        self._segment: deque[RowState] = deque()
        self._arrivals: list[RowState] = []
        self._arrived_at = 0.0
        self.changed = asyncio.Event()

    def set_sizes(self, max_sequences: int, cache_tokens: int, cache_costs: CacheCosts) -> None:
        """Set the limits to those of all the model's ready workers together."""
        self._max_sequences, self._cache_tokens = max_sequences, cache_tokens
        self._cache.costs = cache_costs
        self.changed.set()

    def submit(self, call: Call) -> None:
        """Its `output` is set once it has run."""
        row = call.row
        if row.gate:
            self._send(call)
            return
        if not row.parked:
            self._arrivals.append(row)
            self._arrived_at = time.monotonic()
            self.changed.set()
        row.parked.append(call)
        row.stop_clock()
        self._window.park(row, len(call.request.body))

    def cancel(self, call: Call) -> None:
        """Withdraw the call if it is parked, and abort it if it is running."""
        if call in call.row.parked:
            call.row.parked.remove(call)
            if not call.row.parked:
                call.row.start_clock()
        elif call in call.row.running:
            self.channel.abort(call)

    def admit(self, row: RowState) -> None:
        """Send its parked calls, whatever room there is."""
        calls, row.parked, row.gate = row.parked, [], self
        self._window.admit(row)
        if self._max_sequences:  # Otherwise it waits for a worker, and its clock starts with its first answer.
            row.start_clock()
        for call in calls:
            call.gate._send(call)  # noqa: SLF001, as the row may have called another model too

    def end(self, row: RowState) -> None:
        """Note the end of a row that this gate has admitted."""
        self._cache.note_end(row)

    async def admit_rows(self) -> None:
        """Runs until it is cancelled."""
        while await self.changed.wait():
            self.changed.clear()
            while self._segment or self._arrivals:
                if not self._segment:
                    await self._gather()
                    self._segment, self._arrivals = deque(_in_running_order(self._arrivals)), []
                    self._start_with_short_rows()
                elif not self._segment[0].parked:
                    self._segment.popleft()
                elif self._has_room_for(self._segment[0].parked[0]):
                    self.admit(self._segment.popleft())
                else:
                    break

    def _start_with_short_rows(self) -> None:
        """The cache is held back until a few rows have ended, which takes long if the longest answers start first."""
        limits = {row.parked[0].request.max_tokens for row in self._segment}
        if len(limits) > 1:
            self._segment.rotate(min(self._cache.rows_to_learn_from, len(self._segment)))

    def _has_room_for(self, call: Call) -> bool:
        if self._window.has_too_many_steps:
            return False
        # Always, since the rows under way may be waiting for a lock that a parked row holds.
        if not self._window.running_rows:
            return True
        # Twice what can run, so that the engines always have the next ones at hand.
        if not self._max_sequences or self._sequences >= 2 * self._max_sequences + _SPARE_SEQUENCES:
            return False
        is_bounded = self._cache_tokens and self._cache.matters
        return not is_bounded or self._cache.tokens_with(call) <= _CACHE_SHARE * self._cache_tokens

    async def _gather(self) -> None:
        if any(len(row.parked[0].request.key) >= FAMILY_KEY_BYTES for row in self._arrivals if row.parked):
            until = time.monotonic() + _GATHER_S
            while not self._window.is_settled and time.monotonic() < min(until, self._arrived_at + _PAUSE_S):
                await asyncio.sleep(_POLL_S)

    def _send(self, call: Call) -> None:
        row = call.row
        self._window.running_rows += not row.running
        row.running.add(call)
        self._sequences += call.samples
        self._cache.begin(call)
        self.channel.send(call, ahead=row.first_tokens > 0)

    def _finish(self, call: Call, output: Output) -> None:
        row = call.row
        row.running.remove(call)
        self._window.running_rows -= not row.running
        self._sequences -= call.samples
        self._cache.note_answer(call, output)
        row.start_clock()
        if not call.output.done():
            call.output.set_result(output)


def _in_running_order(rows: list[RowState]) -> list[RowState]:
    rows = [row for row in rows if row.parked]
    requests = [row.parked[0].request for row in rows]
    places = sorted(zip(ranks(requests), (request.key for request in requests), range(len(rows)), strict=True))
    return [rows[number] for _, _, number in places]
