"""How much work some requests are, as far as that shows without reading them. The time left follows from it."""

from collections.abc import Sequence
from typing import NamedTuple

from .order import RANKS
from .rows import Count, Request, Row

NO_LIMIT = RANKS  # what a request without `max_tokens` counts for


class Work(NamedTuple):
    rows: Count = 0
    size_bytes: Count = 0
    max_tokens: Count = 0  # the sum of their limits

    def plus(self, other: "Work") -> "Work":
        return Work(self.rows + other.rows, self.size_bytes + other.size_bytes, self.max_tokens + other.max_tokens)

    def minus(self, other: "Work") -> "Work":
        return Work(self.rows - other.rows, self.size_bytes - other.size_bytes, self.max_tokens - other.max_tokens)


def work_of(requests: Sequence[Request | Row]) -> Work:
    size_bytes = sum([len(request.body) for request in requests])
    max_tokens = sum([request.max_tokens or NO_LIMIT for request in requests])
    return Work(len(requests), size_bytes, max_tokens)
