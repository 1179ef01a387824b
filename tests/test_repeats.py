import random
from collections import Counter

from promptmill.repeats import Repeats


def test_counts_equal_a_counters_also_for_digests_that_are_on_the_disk_or_share_a_bit():
    rng = random.Random(0)
    starts = [rng.randbytes(4) for _ in range(2000)]
    digests = [rng.choice(starts) + rng.randbytes(12) for _ in range(5000)]
    repeats, expected = Repeats(), Counter()
    for digest in rng.choices(digests, k=20_000):
        assert repeats.count(digest) == expected[digest]
        expected[digest] += 1


def test_a_name_that_repeats_is_given_its_first_place_however_long_ago_that_was():
    repeats = Repeats()
    assert {repeats.earlier_place(f"id {number}", f"line {number}") for number in range(3000)} == {None}
    assert [repeats.earlier_place("id 7", place) for place in ("here", "there")] == ["line 7"] * 2
