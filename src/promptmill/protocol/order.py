"""The order in which a job's requests start, whether the job is live or stored.

Requests with a long prefix in common are a family, and stay together for the sake of the prefix cache.
The family with the longest answer starts first, so that no long answer is left to run alone at the end.
"""

from collections.abc import Sequence

from .prefix import BLOCK
from .rows import Request, Row

FAMILY_KEY_BYTES = 8 * BLOCK  # about 300 bytes of prompt
RANKS = 2**20  # answers of this many tokens or more are all alike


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


def in_running_order(requests: list[Request]) -> list[Request]:
    """The requests, sorted."""
    ranked = sorted(zip(ranks(requests), requests, strict=True), key=lambda pair: (pair[0], pair[1].key))
    return [request for _, request in ranked]
