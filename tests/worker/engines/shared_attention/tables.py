"""Block tables as a prefix cache makes them."""

from itertools import count, islice

from hypothesis import strategies as st

CACHE_BLOCKS = 400


@st.composite
def block_tables(draw):
    """Each row continues a part of an earlier one."""
    rows, ids = [], count(1)
    for _ in range(draw(st.integers(1, 24))):
        earlier = draw(st.sampled_from([[], *rows]))
        row = earlier[: len(earlier) - draw(st.integers(0, len(earlier)))]
        rows.append([*row, *islice(ids, draw(st.integers(0, 8)))])
    return rows


def padded(rows):
    """Past a row's end, vLLM leaves the ids of whichever request had that place before."""
    import torch

    longest = max(rows, key=len)
    return torch.tensor([[*row, *longest[len(row) :], 0] for row in rows], dtype=torch.int32)
