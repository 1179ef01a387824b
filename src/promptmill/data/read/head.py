"""The first few items of a stream, for a look before it is read. Their number and their size are both bounded."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice
from typing import TypeVar

HEAD_CHARS = 16 * 2**20

T = TypeVar("T")


def take_head(items: Iterator[T], count: int, size_chars: Callable[[T], int] | None) -> list[T]:
    """The first `count` items, or fewer once they have HEAD_CHARS. With no `size_chars`, only the count applies."""
    head, total = [], 0
    for item in islice(items, count):
        head.append(item)
        total += size_chars(item) if size_chars else 0
        if total >= HEAD_CHARS:
            break
    return head


def put_back(head: Iterable[T], rest: Iterator[T]) -> Iterator[T]:
    """The whole stream again. Unlike a plain `chain`, it lets go of each item that it has given."""
    held = deque(head)
    return chain((held.popleft() for _ in range(len(held))), rest)
