"""Where a prompt parts from the others: from those that wait, from earlier ones, and probably from the next.

A prompt is given as vLLM's hashes of it. Each hash stands for all the tokens up to the end of one match unit, so a
place in a prompt is a number of units.
"""

from collections import Counter, deque
from collections.abc import Sequence
from typing import Any

QUESTION_TOKENS = 128  # So many of a prompt's last own tokens may be a question, which a later call replaces.
WORTH_A_GUESS = 384  # tokens. Room is spent on a call that may never come only if it would save this many.
_LONGEST_ENDING = 1024  # tokens
_ENDING_GRAIN = 16  # tokens
_COMPARED_ENDINGS = 8
_REMEMBERED_UNITS = 2**16


class Branches:
    """The tree of the waiting prompts, and a little of the earlier ones."""

    def __init__(self, unit: int) -> None:
        self._unit = unit
        self._waiting: dict[str, Sequence[bytes]] = {}
        self._rows_by_prefix: Counter[bytes] = Counter()
        self._started: set[bytes] = set()
        self._endings: deque[tuple[str | None, list[int]]] = deque(maxlen=_COMPARED_ENDINGS)

    def add(self, request: Any, hashes: Sequence[bytes]) -> None:
        """A row has begun to wait. The hashes are those of the prefixes that it may take from the cache."""
        self.remove(request.request_id)
        self._waiting[request.request_id] = hashes
        self._rows_by_prefix.update(hashes)
        self._endings.append((request.cache_salt, _ending_of(request)))

    def remove(self, name: str) -> None:
        """The row has started or was dropped. Nothing happens if it was not waiting."""
        hashes = self._waiting.pop(name, ())
        for each in hashes:
            if self._rows_by_prefix[each] > 1:
                self._rows_by_prefix[each] -= 1
            else:
                self._rows_by_prefix.pop(each)
        if len(self._started) > _REMEMBERED_UNITS:
            self._started.clear()
        self._started.update(hashes)

    def is_awaited(self, prefix: bytes) -> bool:
        """Whether a waiting row begins with the prefix that has this hash."""
        return prefix in self._rows_by_prefix

    def of_waiting_rows(self, name: str, hashes: Sequence[bytes], after: int) -> list[int]:
        """The places beyond `after` at which other waiting rows leave this prompt, in rising order."""
        own, places, companions = len(self._waiting.get(name, ())), [], 0
        for place in range(after, len(hashes)):
            before, companions = companions, self._rows_by_prefix.get(hashes[place], 0) - (place < own)
            if companions < before:
                places.append(place)
            if not companions:
                return places
        return [*places, len(hashes)] if companions else places

    def of_earlier_rows(self, hashes: Sequence[bytes], after: int) -> int:
        """How far beyond `after` the prompt follows one that has started. More rows are likely to do the same."""
        place = after
        while place < len(hashes) and hashes[place] in self._started:
            place += 1
        return place

    def of_next_call(self, request: Any) -> int:
        """A place that a second question about the same text, or the chat's next turn, will probably still share.

        What other prompts end with too is a template's question and the chat's generation prompt, which will go.
        """
        own = _ending_of(request)
        # With another salt it is another tenant's prompt, which a count of cached tokens must not give away.
        others = (other for salt, other in self._endings if salt == request.cache_salt and other != own)
        ending = max((_common_ending(own, other) for other in others), default=0)
        return int(max(0, request.num_prompt_tokens - ending - QUESTION_TOKENS) // self._unit)


def _ending_of(request: Any) -> list[int]:
    """A prompt that is given as embeddings has no tokens."""
    return list((request.prompt_token_ids or ())[-_LONGEST_ENDING:])


def _common_ending(one: list[int], other: list[int]) -> int:
    """How many tokens both end with, in whole grains."""
    length = 0
    while length + _ENDING_GRAIN <= min(len(one), len(other)):
        grain = slice(-length - _ENDING_GRAIN, -length or None)
        if one[grain] != other[grain]:
            break
        length += _ENDING_GRAIN
    return length
