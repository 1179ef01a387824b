"""Which rows of a step have cache blocks in common, and how the work on those blocks is divided.

These are functions of tensors on any device. On a GPU they never wait for a value, so the step's kernels
are queued behind them without a gap. Sharing is read off the block table alone. The prefix cache gives two rows the
same block only if they agree on all up to its end: the tokens, the adapter and the salt. So up to there they have the
same keys and values in every layer, even where the cache happens to hold a second copy of them.
"""

from typing import NamedTuple

import torch

LEVELS = 2  # such as a system prompt for all rows, and then a document for some


class Groups(NamedTuple):
    """Each tensor has the shape [LEVELS, rows]. A row's levels follow each other from its first block.

    At one level, a row shares the blocks from `start` up to `stop` with those that have the same `leader`. They all
    stop together, and none starts before the leader. A row that shares nothing at that level has `start == stop`.
    """

    leader: torch.Tensor
    start: torch.Tensor
    stop: torch.Tensor


class Tiles(NamedTuple):
    """The groups cut into tiles, each of as many rows as one matrix product takes.

    The tiles' blocks are laid end to end on a line, which is cut into equal parts for the kernel's programs.
    The first six tensors are indexed by position: each row has one position for each level, and the rows
    of a tile have consecutive positions.
    """

    row: torch.Tensor
    leader: torch.Tensor  # the row whose blocks are read
    start: torch.Tensor  # the first of those blocks' columns in the block table
    length: torch.Tensor  # in blocks; 0 where nothing is shared
    end: torch.Tensor  # where this position's tile ends on the line
    size: torch.Tensor  # at a tile's first position, how many rows it has
    position: torch.Tensor  # by `level * rows + row`
    part_length: torch.Tensor  # in blocks
    first_position: torch.Tensor  # for each part, the position of the tile in which it begins


def find_groups(
    table: torch.Tensor, first: torch.Tensor, shareable: torch.Tensor, cache_blocks: int, fewest_blocks: int
) -> Groups:
    """Group the rows of a block table, of which only each row's columns from `first` up to `shareable` count.

    At each level, a row takes the run of blocks that saves the most reads, if it has `fewest_blocks` or more.
    """
    rows, width = table.shape
    row, column = torch.arange(rows, device=table.device), torch.arange(width, device=table.device)
    counts = (column >= first[:, None]) & (column < shareable[:, None])
    # The other cells hold stale ids. They are spread out, since additions to one address wait for each other.
    blocks = torch.where(counts, table, cache_blocks + column)
    holders = table.new_zeros(cache_blocks + width).index_add_(0, blocks.flatten(), counts.flatten().to(table.dtype))
    other_holders = holders[blocks] - 1

    levels, start = [], first.long()
    for _ in range(LEVELS):
        length = column + 1 - start[:, None]
        reads_saved, last = (other_holders * length * (length >= fewest_blocks)).max(1)
        run = torch.where(reads_saved > 0, blocks[row, last] * width + last, -1 - row)
        is_member = run[:, None] == run
        # A sliding window frees a row's earlier blocks, so only the member that starts first has all that is read.
        leader = torch.where(is_member, start, width).argmin(1)
        stop = torch.where(is_member.sum(1) > 1, last + 1, start)
        levels.append((leader, start, stop))
        start = stop
    return Groups(*map(torch.stack, zip(*levels, strict=True)))


def cut_into_tiles(groups: Groups, tile_rows: int, parts: int, fewest_part_blocks: int) -> Tiles:
    """Divide the groups' work evenly among at most `parts` programs."""
    rows, device = groups.leader.shape[1], groups.leader.device
    index = torch.arange(LEVELS * rows, device=device)
    start = groups.start.gather(1, groups.leader)
    length = ((groups.stop - start) * (groups.stop > groups.start)).flatten()
    group, order = torch.where(length > 0, groups.leader.flatten() * LEVELS + index // rows, -1).sort(stable=True)
    is_first = (index - torch.searchsorted(group, group)) % tile_rows == 0
    length = length[order]
    end = (length * is_first).cumsum(0)
    part_length = ((end[-1] + parts - 1) // parts).clamp(min=fewest_part_blocks)
    return Tiles(
        row=order % rows,
        leader=groups.leader.flatten()[order],
        start=start.flatten()[order],
        length=length,
        end=end,
        size=(torch.searchsorted(group, group, right=True) - index).clamp(max=tile_rows),
        position=torch.empty_like(order).scatter_(0, order, index),
        part_length=part_length,
        first_position=torch.searchsorted(end, torch.arange(parts, device=device) * part_length, right=True),
    )
