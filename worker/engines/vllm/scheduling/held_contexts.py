"""Holds the windows and states that a running row's next call will start from, in a job that has such calls.

A row lets go of them as soon as its prompt is read, so a crowded cache would evict them long before the answer ends.
Holding them leaves room for fewer rows. So it begins only when a row has come back to the text of one that had ended.
"""

from collections.abc import Sequence
from typing import Any

_ROWS_A_SIGN = 4096  # For so many rows after the last that came back, more are expected to.
_REMEMBERED_TEXTS = 2**14


class HeldContexts:
    """It takes references to cached blocks, as a row does."""

    def __init__(self, cache: Any, groups: Sequence[int]) -> None:
        """`groups` are the numbers of the cache's groups that do not keep every token."""
        self._cache, self._groups = cache, groups
        self._ended_texts: set[bytes] = set()
        self._rows_to_hold = 0
        self._reading: dict[Any, set[int]] = {}  # rows whose prompts are not read yet, and the lengths to hold
        self._held: dict[Any, list[Any]] = {}

    def note_end_of_text(self, prefix: bytes) -> None:
        """A row has ended that alone had this prefix."""
        if len(self._ended_texts) > _REMEMBERED_TEXTS:
            self._ended_texts.clear()
        self._ended_texts.add(prefix)

    def note_arrival(self, hashes: Sequence[bytes], *, was_idle: bool) -> None:
        """An engine that was idle is probably starting another job."""
        self._rows_to_hold = 0 if was_idle else max(0, self._rows_to_hold - 1)
        if texts := self._ended_texts.intersection(hashes):
            self._ended_texts -= texts
            self._rows_to_hold = _ROWS_A_SIGN

    def hold_once_read(self, request: Any, lengths: set[int]) -> None:
        """For a row that starts. What is held is the longest cached prefix within each of these numbers of tokens."""
        if self._rows_to_hold and not request.num_preemptions:
            self._reading[request] = lengths

    def begin_step(self) -> None:
        """A state gets its lasting block only in the step after the one that computes it."""
        for request in [each for each in self._reading if each.num_computed_tokens >= each.num_prompt_tokens]:
            blocks: dict[int, Any] = {}
            for tokens in self._reading.pop(request):
                found = self._cache.coordinator.find_longest_cache_hit(request.block_hashes, tokens)[0]
                blocks |= {each.block_id: each for group in self._groups for each in found[group] if not each.is_null}
            self._held[request] = list(blocks.values())
            self._cache.block_pool.touch(self._held[request])

    def release(self, request: Any) -> None:
        """The row has ended or was preempted."""
        self._reading.pop(request, None)
        if blocks := self._held.pop(request, None):
            self._cache.block_pool.free_blocks(blocks)

    def release_latest(self) -> bool:
        """Give up one row's blocks, which is cheaper than preempting a row. Returns whether any row had some."""
        if not self._held:
            return False
        self.release(next(reversed(self._held)))
        return True
