"""The sizes and times that every party agrees on. docs/guarantees.md lists them for users."""

from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

MIB = 2**20

REQUEST_BYTES = 64 * MIB
OUTPUT_BYTES = 128 * MIB
MESSAGE_BYTES = 256 * MIB
NESTING = 100
SAMPLES = 4096
CONTINUATIONS = 1000  # of one context; also the choices of one prompt
DOCUMENTS = 10_000  # for one query
NAME_CHARS = 256
JOB_ROWS = 2**32 - 1
CALLS = 65_536  # in flight from one client

# A batch closes once it reaches either of these, so it is at most one item larger.
BATCH_BYTES = 4 * MIB
BATCH_ROWS = 4096

# The requests that a broker holds for one live job, and that one engine holds.
WINDOW_BYTES = 256 * MIB
WINDOW_ROWS = 2**20
LEAST_WINDOW_ROWS = 4096  # a live job's window is this, and twice the workers' credit

HEARTBEAT_S = 0.5
SILENCE_S = 10.0

T = TypeVar("T")


def batches(items: Iterable[T], size_bytes: Callable[[T], int]) -> Iterator[list[T]]:
    """Split `items` into lists that each fit one message."""
    batch: list[T] = []
    total = 0
    for item in items:
        batch.append(item)
        total += size_bytes(item)
        if total >= BATCH_BYTES or len(batch) >= BATCH_ROWS:
            yield batch
            batch, total = [], 0
    if batch:
        yield batch
