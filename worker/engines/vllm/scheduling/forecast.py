"""How full the cache will be over the next steps, if the rows that are running go on as earlier ones did.

A row takes more of the cache with every token, and gives all of it back when it ends. So reserving each
row's `max_tokens` would leave much of the cache empty, and reserving nothing makes vLLM preempt rows and
compute them again. The forecast lies between the two.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from .cache_layout import Layout

GRAIN = 16  # lengths and times are counted in spans of this many tokens
HORIZON = 512  # steps. A row that runs this long has saved about as much time as preempting it would waste.
_REMEMBERED_ROWS = 4096
_AHEAD = np.arange(HORIZON // GRAIN)


class Row(NamedTuple):
    """One sample of a request, in tokens."""

    generated: int
    max_tokens: int
    prompt: int
    shared: int = 0  # the first tokens, which other rows hold too
    unread: int = 0  # the last tokens of the prompt, if it has yet to start


class Lengths:
    """What the answers so far say about when a row will stop by itself."""

    def __init__(self, max_model_len: int) -> None:
        spans = (max_model_len + HORIZON) // GRAIN + 1
        self._ended, self._stopped = np.zeros(spans), np.zeros(spans)
        self._rows = 0

    def note_end(self, generated: int, *, by_itself: bool) -> None:
        """A row that was cut off or cancelled says only that it had not stopped before."""
        self._ended[generated // GRAIN] += 1
        self._stopped[generated // GRAIN] += by_itself
        self._rows += 1
        if self._rows % _REMEMBERED_ROWS == 0:
            self._ended /= 2
            self._stopped /= 2

    def log_survival(self, running: Sequence[Row]) -> np.ndarray:
        """For each span, the log of the chance that a row reaches it: the Kaplan-Meier estimate.

        The running rows count too, since the first answers to end are the shortest. At lengths that no row
        has reached, rows are expected to stop as often as they have on average.
        """
        unfinished = np.bincount([row.generated // GRAIN for row in running], minlength=len(self._ended))
        reached = (self._ended + unfinished)[::-1].cumsum()[::-1]
        average = self._stopped.sum() / (reached.sum() + 1)
        return np.concatenate([[0.0], np.log1p(-(self._stopped + average) / (reached + 1)).cumsum()])


class Forecast:
    """The free blocks of the cache at each time up to the horizon."""

    def __init__(self, layout: Layout, lengths: Lengths, running: Sequence[Row], free_blocks: int) -> None:
        self._layout, self._log_survival = layout, lengths.log_survival(running)
        columns = _columns(running)
        held_now = layout.blocks(columns.prompt + columns.generated, columns.shared).sum()
        self._free = free_blocks + held_now - self._held(columns).sum(0)

    def reserve(self, rows: Sequence[Row]) -> None:
        """Count these rows in, whether or not there is room."""
        self._free = self._free - self._held(_columns(rows)).sum(0)

    def admit(self, row: Row, siblings: int) -> bool:
        """Count the row in, if there is room for it and for so many more samples of its prompt."""
        own, of_a_sibling = self._held(_columns([row, row._replace(shared=row.prompt, unread=0)]))
        needed = own + siblings * of_a_sibling
        if (needed > np.maximum(self._free, 0)).any():
            return False
        self._free = self._free - own
        return True

    def _held(self, rows: Any) -> np.ndarray:
        """The blocks that each row is expected to hold at each time."""
        span, left = rows.generated // GRAIN, rows.max_tokens - rows.generated
        is_alive = np.exp(self._log_survival[span + _AHEAD] - self._log_survival[span]) * (left > _AHEAD * GRAIN)
        tokens, growth = rows.prompt + rows.generated + _AHEAD * GRAIN, np.minimum(GRAIN, left - _AHEAD * GRAIN)
        return is_alive * self._layout.blocks(tokens, rows.shared, rows.unread * (_AHEAD == 0), growth)


def _columns(rows: Sequence[Row]) -> Any:
    """A `Row` whose every field is a column, with a number for each of these."""
    return Row(*np.array(rows, dtype=np.int64).reshape(-1, len(Row._fields)).T[:, :, None])
