import random
from itertools import groupby

from hypothesis import given
from hypothesis import strategies as st

from promptmill.protocol import limits
from promptmill.protocol.prefix import BLOCK, ancestors, prefix_key, shared_blocks
from tests.protocol.strategies import seeded

texts = st.builds(lambda seed, size: random.Random(seed).randbytes(size), st.integers(), st.integers(0, 5000))
keys = st.lists(st.sampled_from([b"\0\0", b"\0\1", b"\1\0", b"\x80\0"]), max_size=6)


@seeded(100)
@given(texts, texts)
def test_a_longer_prompt_extends_the_key_of_its_prefix(prefix, rest):
    assert prefix_key(prefix + rest).startswith(prefix_key(prefix))


@seeded(300)
@given(keys, keys)
def test_shared_blocks_counts_the_leading_blocks_that_are_equal(a, b):
    expected = max(n for n in range(min(len(a), len(b)) + 1) if a[:n] == b[:n])
    assert shared_blocks(b"".join(a), b"".join(b)) == expected


@seeded(100)
@given(keys, st.integers(0, 8))
def test_ancestors_are_a_keys_prefixes_from_the_longest(blocks, most):
    assert ancestors(b"".join(blocks), most) == [b"".join(blocks[:n]) for n in range(len(blocks), 0, -1)][:most]


def test_sorting_by_key_groups_documents_that_stand_behind_a_long_system_prompt():
    draw = random.Random(0).randbytes
    system, documents = draw(8200), [draw(3000) for _ in range(20)]
    keyed = sorted((prefix_key(system + document + draw(200)), document) for document in documents * 5)
    assert len(list(groupby(document for _, document in keyed))) == 20


def test_prompts_under_different_salts_share_nothing():
    assert shared_blocks(prefix_key(b"x" * 1000, b"one"), prefix_key(b"x" * 1000, b"two")) == 0


def test_the_largest_request_has_a_short_key():
    assert len(prefix_key(bytes(limits.REQUEST_BYTES))) <= 64 * BLOCK
