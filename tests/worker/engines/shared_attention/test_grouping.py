"""The grouping of rows by their blocks, beside a plain implementation."""

from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.worker.engines.shared_attention.tables import CACHE_BLOCKS, block_tables, padded

torch = pytest.importorskip("torch")

from promptmill.worker.engines.vllm.shared_attention.grouping import LEVELS, cut_into_tiles, find_groups  # noqa: E402

seeded = settings(derandomize=True, deadline=None, max_examples=150, database=None)


def groups_of(rows, fewest_blocks):
    return find_groups(padded(rows), torch.tensor([len(row) for row in rows]), CACHE_BLOCKS, fewest_blocks)


def as_sets(groups):
    """For each level, the set of (start, stop, rows)."""
    levels = []
    for level in zip(*(part.tolist() for part in groups), strict=True):
        members = {}
        for row, (leader, start, stop) in enumerate(zip(*level, strict=True)):
            if stop > start:
                members.setdefault((leader, start, stop), []).append(row)
        levels.append({(start, stop, tuple(rows)) for (_, start, stop), rows in members.items()})
    return levels


def plain_groups(rows, fewest_blocks):
    holders = Counter(block for row in rows for block in row)
    starts, levels = [0] * len(rows), []
    for _ in range(LEVELS):
        wanting = {}
        for number, (row, start) in enumerate(zip(rows, starts, strict=True)):
            stops = range(start + fewest_blocks, len(row) + 1)
            saved = {stop: (holders[row[stop - 1]] - 1) * (stop - start) for stop in stops}
            if any(saved.values()):
                stop = max(saved, key=saved.get)
                wanting.setdefault((start, stop, row[stop - 1]), []).append(number)
        levels.append(set())
        for (start, stop, _), numbers in wanting.items():
            agreeing = [each for each in numbers if rows[each][start:stop] == rows[numbers[0]][start:stop]]
            if len(agreeing) > 1:
                levels[-1].add((start, stop, tuple(agreeing)))
                for number in agreeing:
                    starts[number] = stop
    return levels


@seeded
@given(block_tables(), st.integers(1, 4))
def test_the_groups_are_those_of_a_plain_implementation(rows, fewest_blocks):
    assert as_sets(groups_of(rows, fewest_blocks)) == plain_groups(rows, fewest_blocks)


@seeded
@given(block_tables(), st.integers(1, 5), st.integers(1, 7), st.integers(1, 4))
def test_the_tiles_and_a_rows_own_blocks_cover_its_context_once(rows, tile_rows, parts, fewest_part_blocks):
    groups = groups_of(rows, 2)
    tiles = cut_into_tiles(groups, tile_rows, parts, fewest_part_blocks)
    row, start, length, end, size, _, part_length, first_position = (part.tolist() for part in tiles)
    read, slots = [[] for _ in rows], []
    for part, position in enumerate(first_position):
        at, until = part * part_length, min((part + 1) * part_length, end[-1])
        while at < until:
            assert 0 < size[position] <= tile_rows
            offset = start[position] - end[position] + length[position]
            for lane in range(size[position]):
                read[row[position + lane]] += rows[row[position]][at + offset : min(end[position], until) + offset]
                slots.append(position + lane + part * tile_rows)
            at, position = end[position], position + size[position]
    assert len(set(slots)) == len(slots)
    for blocks, shared, stop in zip(rows, read, groups.stop[-1].tolist(), strict=True):
        assert sorted(shared + blocks[stop:]) == sorted(blocks)


def test_a_system_prompt_and_documents_are_two_levels():
    system, first, second = [1, 2, 3, 4], [5, 6], [7, 8, 9]
    rows = [[*system, *document, 20 + number] for number, document in enumerate([first, second, first, second, []])]
    assert as_sets(groups_of([*rows, [30, 31]], 2)) == [{(0, 4, (0, 1, 2, 3, 4))}, {(4, 6, (0, 2)), (4, 7, (1, 3))}]


def test_a_row_that_holds_another_copy_of_one_block_stays_out():
    assert as_sets(groups_of([[1, 2, 3], [1, 9, 3], [1, 2, 3]], 3))[0] == {(0, 3, (0, 2))}
