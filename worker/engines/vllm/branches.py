"""Where a prompt parts from the others: from those that wait, from earlier ones, and probably from the next.

A prompt is given as vLLM's hashes of it. Each hash stands for all the tokens up to the end of one match unit, so a
place in a prompt is a number of units.
"""

from collections import Counter, deque
from collections.abc import Sequence

QUESTION_TOKENS = 128  # So many of a prompt's last own tokens may be a question, which a later call replaces.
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
        self._endings: deque[list[int]] = deque(maxlen=_COMPARED_ENDINGS)

    def add(self, name: str, hashes: Sequence[bytes], token_ids: Sequence[int]) -> None:
        """A row has begun to wait. The hashes are those of the prefixes that it may take from the cache."""
        self.remove(name)
        self._waiting[name] = hashes
        self._rows_by_prefix.update(hashes)
        self._endings.append(list(token_ids[-_LONGEST_ENDING:]))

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

    def of_next_call(self, token_ids: Sequence[int]) -> int:
        """A place that a second question about the same text, or the chat's next turn, will probably still share.

        What other prompts end with too is a template's question and the chat's generation prompt, which will go.
        """
        own = list(token_ids[-_LONGEST_ENDING:])
        ending = max((_common_ending(own, other) for other in self._endings if other != own), default=0)
        return max(0, len(token_ids) - ending - QUESTION_TOKENS) // self._unit


def _common_ending(one: list[int], other: list[int]) -> int:
    """How many tokens both end with, in whole grains."""
    length = 0
    while length + _ENDING_GRAIN <= min(len(one), len(other)):
        grain = slice(-length - _ENDING_GRAIN, -length or None)
        if one[grain] != other[grain]:
            break
        length += _ENDING_GRAIN
    return length
