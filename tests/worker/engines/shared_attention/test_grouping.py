"""The grouping of rows by their blocks, beside a plain implementation."""

from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.worker.engines.shared_attention.tables import CACHE_BLOCKS, block_tables, padded

torch = pytest.importorskip("torch")

from promptmill.worker.engines.vllm.shared_attention.grouping import LEVELS, cut_into_tiles, find_groups  # noqa: E402

seeded = settings(derandomize=True, deadline=None, max_examples=150, database=None)


def firsts(rows, window):
    return [max(0, len(row) - window) for row in rows]


def groups_of(rows, fewest_blocks, window=999):
    first, shareable = torch.tensor(firsts(rows, window)), torch.tensor([len(row) for row in rows])
    return find_groups(padded(rows), first, shareable, CACHE_BLOCKS, fewest_blocks)


def as_sets(groups):
    """For each level, the set of (the leader's start, stop, rows)."""
    levels = []
    for leaders, starts, stops in zip(*(part.tolist() for part in groups), strict=True):
        members = {}
        for row, (leader, start, stop) in enumerate(zip(leaders, starts, stops, strict=True)):
            if stop > start:
                members.setdefault((leader, stop), []).append(row)
        levels.append({(starts[leader], stop, tuple(rows)) for (leader, stop), rows in members.items()})
    return levels


def plain_groups(rows, fewest_blocks, window):
    starts, levels = firsts(rows, window), []
    holders = Counter(block for row, first in zip(rows, starts, strict=True) for block in row[first:])
    for _ in range(LEVELS):
        wanting = {}
        for number, (row, start) in enumerate(zip(rows, starts, strict=True)):
            stops = range(start + fewest_blocks, len(row) + 1)
            saved = {stop: (holders[row[stop - 1]] - 1) * (stop - start) for stop in stops}
            if any(saved.values()):
                stop = max(saved, key=saved.get)
                wanting.setdefault((stop, row[stop - 1]), []).append(number)
        levels.append(set())
        for (stop, _), numbers in wanting.items():
            if len(numbers) > 1:
                levels[-1].add((min(starts[number] for number in numbers), stop, tuple(numbers)))
                for number in numbers:
                    starts[number] = stop
    return levels


windows = st.sampled_from([999, 3, 6, 10])


@seeded
@given(block_tables(), st.integers(1, 4), windows)
def test_the_groups_are_those_of_a_plain_implementation(rows, fewest_blocks, window):
    assert as_sets(groups_of(rows, fewest_blocks, window)) == plain_groups(rows, fewest_blocks, window)


@seeded
@given(block_tables(), st.integers(1, 5), st.integers(1, 7), st.integers(1, 4), windows)
def test_the_tiles_and_a_rows_own_blocks_cover_its_window_once(rows, tile_rows, parts, fewest_part_blocks, window):
    groups, first = groups_of(rows, 2, window), firsts(rows, window)
    tiles = cut_into_tiles(groups, tile_rows, parts, fewest_part_blocks)
    row, leader, start, length, end, size, positions, part_length, first_position = (part.tolist() for part in tiles)
    own_start = dict(zip(positions, groups.start.flatten().tolist(), strict=True))
    read, slots = [[] for _ in rows], []
    for part, position in enumerate(first_position):
        at, until = part * part_length, min((part + 1) * part_length, end[-1])
        while at < until:
            assert 0 < size[position] <= tile_rows
            offset = start[position] - end[position] + length[position]
            assert at + offset >= first[leader[position]]
            for member in range(position, position + size[position]):
                columns = slice(max(at + offset, own_start[member]), min(end[position], until) + offset)
                read[row[member]] += rows[leader[position]][columns]
                slots.append(member + part * tile_rows)
            at, position = end[position], position + size[position]
    assert len(set(slots)) == len(slots)
    for blocks, shared, its_first, stop in zip(rows, read, first, groups.stop[-1].tolist(), strict=True):
        assert sorted(shared + blocks[stop:]) == sorted(blocks[its_first:])


def test_a_system_prompt_and_documents_are_two_levels():
    system, first, second = [1, 2, 3, 4], [5, 6], [7, 8, 9]
    rows = [[*system, *document, 20 + number] for number, document in enumerate([first, second, first, second, []])]
    assert as_sets(groups_of([*rows, [30, 31]], 2)) == [{(0, 4, (0, 1, 2, 3, 4))}, {(4, 6, (0, 2)), (4, 7, (1, 3))}]


def test_rows_whose_windows_begin_apart_share_from_the_earliest():
    groups = groups_of([[1, 2, 3, 4, 5, 10, 11], [1, 2, 3, 4, 5, 12]], 2, window=5)
    assert (as_sets(groups)[0], groups.leader[0].tolist()) == ({(1, 5, (0, 1))}, [1, 1])
