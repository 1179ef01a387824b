import random
from collections import Counter

from promptmill.repeats import Occurrences


def test_counts_equal_a_counters_also_for_digests_that_are_on_the_disk_or_share_a_bit():
    rng = random.Random(0)
    starts = [rng.randbytes(4) for _ in range(2000)]
    digests = [rng.choice(starts) + rng.randbytes(12) for _ in range(5000)]
    occurrences, expected = Occurrences(), Counter()
    for digest in rng.choices(digests, k=20_000):
        assert occurrences.count(digest) == expected[digest]
        expected[digest] += 1
