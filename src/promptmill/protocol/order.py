"""The order in which a job's requests start, whether the job is live or stored.

Requests with a long prefix in common are a family, and stay together for the sake of the prefix cache.
The family with the longest answer starts first, so that no long answer is left to run alone at the end.
"""

from collections.abc import Sequence

from .prefix import BLOCK, covered_bytes
from .rows import Request, Row

FAMILY_KEY_BYTES = 8 * BLOCK  # about 300 bytes of prompt
RANKS = 2**20  # answers of this many tokens or more are all alike
_ROWS_TO_JUDGE_BY = 1024
_SHORT_PROMPT_BYTES = 300


def ranks(requests: Sequence[Request | Row]) -> list[int]:
    """A number below `RANKS` for each request. They start in the order of their ranks, and then of their keys."""
    own = [RANKS - min(request.max_tokens or RANKS, RANKS) for request in requests]
    if len(set(own)) <= 1:
        return own
    best: dict[bytes, int] = {}
    for request, rank in zip(requests, own, strict=True):
        # A prompt that is too short to have a key shares nothing, and belongs to no family.
        if family := request.key[:FAMILY_KEY_BYTES]:
            best[family] = min(rank, best.get(family, rank))
    return [best.get(request.key[:FAMILY_KEY_BYTES], rank) for request, rank in zip(requests, own, strict=True)]


class FirstRows:
    """Tells from a job's rows so far whether the engines should wait for more, so that all are sorted together."""

    def __init__(self) -> None:
        self._count = self._prompt_bytes = 0
        self._limits: set[int] = set()

    def add(self, rows: Sequence[Row]) -> None:
        """Take in some more."""
        self._count += len(rows)
        self._prompt_bytes += sum(covered_bytes(row.key) for row in rows)
        if len(self._limits) < 2:
            self._limits.update(row.max_tokens for row in rows)

    @property
    def need_no_sorting(self) -> bool:
        """Whether they are too short to have much to share, and no answer may be longer than another."""
        are_short = self._prompt_bytes <= _SHORT_PROMPT_BYTES * self._count
        return self._count >= _ROWS_TO_JUDGE_BY and are_short and len(self._limits) == 1


def in_running_order(requests: list[Request]) -> list[Request]:
    """The requests, sorted."""
    ranked = sorted(zip(ranks(requests), requests, strict=True), key=lambda pair: (pair[0], pair[1].key))
    return [request for _, request in ranked]
