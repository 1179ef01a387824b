"""The order in which a run's requests leave the disk."""

import random

from promptmill.protocol.order import FAMILY_KEY_BYTES
from promptmill.protocol.rows import Row
from promptmill.run.waiting_rows import WaitingRows


def add(waiting, *requests):
    """Each is a letter for its family, and its `max_tokens`."""
    rows = [Row(name.encode() * FAMILY_KEY_BYTES, most, f"{name}{most}".encode()) for name, most in requests]
    waiting.add(rows, [row.body for row in rows])


def take(waiting, rows=99, size_bytes=999):
    return [row.body.decode() for _, row in waiting.take(rows, size_bytes)]


def test_a_late_row_joins_its_family_if_that_still_waits_and_otherwise_runs_in_the_next_pass():
    add(waiting := WaitingRows(None), ("c", 5), ("b", 5), ("d", 5))
    assert take(waiting, 1) == ["b5"]
    add(waiting, ("a", 5), ("c", 5))
    assert take(waiting) == ["c5", "c5", "d5", "a5"]


def test_the_family_with_the_longest_answer_goes_first_also_if_that_arrives_later():
    add(waiting := WaitingRows(None), ("a", 5), ("b", 7), ("c", 5))
    add(waiting, ("c", 9), ("b", 1))
    assert take(waiting) == ["c5", "c9", "b7", "b1", "a5"]


def test_bytes_bound_what_is_taken():
    add(waiting := WaitingRows(None), ("a", 5), ("b", 5), ("c", 5))
    assert [take(waiting, size_bytes=most) for most in (0, 3, 1)] == [[], ["a5", "b5"], ["c5"]]


def test_every_row_leaves_once_with_its_own_luggage():
    rng, waiting, added, taken = random.Random(0), WaitingRows(None), 0, []
    for _ in range(300):
        count = rng.randrange(9)
        add(waiting, *((rng.choice("abcdefg"), rng.randrange(4)) for _ in range(count)))
        added += count
        taken += waiting.take(rng.randrange(8), 999)
    taken += waiting.take(added, 2**20)
    assert (sorted(number for number, _ in taken), waiting.count) == (list(range(1, added + 1)), 0)
    assert list(waiting.luggage_of([number for number, _ in taken])) == [(number, row.body) for number, row in taken]
