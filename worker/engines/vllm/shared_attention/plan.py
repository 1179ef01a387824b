"""One step's shared work, in buffers whose addresses never change, as CUDA graphs require."""

import torch
import triton

from . import kernels
from .grouping import LEVELS, cut_into_tiles, find_groups
from .line import Layer, Line, Shape, Tuning

FEWEST_SHARED_TOKENS = 128  # a shorter run costs more to merge than it saves
FEWEST_PART_TOKENS, FEWEST_OWN_PART_TOKENS = 256, 128
# For the rows' own tokens, by the size of a head. Many small programs hide each other's waits at a row's start.
OWN_TUNINGS = {64: Tuning(16, 32, 1, 5, 10), 128: Tuning(16, 32, 4, 5, 4), 256: Tuning(16, 16, 2, 3, 6)}


def tuning_for(head_size: int) -> Tuning:
    """Large heads would overflow an SM's shared memory and registers with the usual steps."""
    if head_size > 256:
        return Tuning(tile_queries=32, step_tokens=32, warps=8, stages=2, programs_per_sm=1)
    return Tuning(step_tokens=32, stages=3) if head_size > 128 else Tuning()


class Plan:
    """Splits each row's context into shared blocks, which it attends to itself, and the row's own blocks.

    FlashAttention reads short contexts at half of the card's bandwidth. So with an `own_tuning`, the plan takes the
    rows' own blocks too, in a step that only decodes.

    A model's layers of one kind may have several block tables. They all hold the same rows' contexts, so the plan
    that is made of one serves the others too.
    """

    def __init__(self, shape: Shape, tuning: Tuning, own_tuning: Tuning | None, sms: int, like: torch.Tensor) -> None:
        """The results get the type and the device of `like`."""
        rows, tile_rows = shape.most_rows, tuning.tile_queries // (shape.heads // shape.kv_heads)
        self.shape = shape
        self._shared = Line(shape, tuning, sms, like, LEVELS * rows, tile_rows, shape.block_tokens)
        self._own = own_tuning and Line(shape, own_tuning, sms, like, rows, 1, own_tuning.step_tokens)
        self.own_lengths = like.new_zeros(rows, dtype=torch.int32)
        self._own_columns = torch.empty(0)
        self._positions = like.new_zeros(LEVELS * rows, dtype=torch.int32)
        self.has_own_blocks = False  # whether it attends to them in this step
        self.is_sharing = False
        self.goes_into_graphs = True  # whether a CUDA graph that is captured now must be able to share

    @property
    def can_take_own_blocks(self) -> bool:
        """Whether it does so in the steps that only decode."""
        return self._own is not None

    def share(self, table: torch.Tensor, lengths: torch.Tensor, query_starts: torch.Tensor) -> torch.Tensor:
        """Group the step's decoding rows. Returns how many tokens' reads that saves, as a tensor on the device."""
        (rows, width), block_tokens = table.shape, self.shape.block_tokens
        is_decoding = query_starts.diff() == 1
        # The block with the newest token always stays the row's own, so its own attention is never empty.
        shareable = (lengths - 1) // block_tokens * is_decoding
        window = self.shape.window
        window_start = (lengths - window).clamp_(min=0) * is_decoding if window else torch.zeros_like(lengths)
        fewest_blocks = triton.cdiv(FEWEST_SHARED_TOKENS, block_tokens)
        groups = find_groups(table, window_start // block_tokens, shareable, self.shape.cache_blocks, fewest_blocks)
        line = self._shared
        tiles = cut_into_tiles(groups, line.tile_rows, line.parts, triton.cdiv(FEWEST_PART_TOKENS, block_tokens))
        first_key = torch.maximum(groups.start * block_tokens, window_start).flatten()
        first_key = torch.empty_like(first_key).scatter_(0, tiles.position, first_key)
        start = tiles.start * block_tokens
        stop = start.add(tiles.length, alpha=block_tokens)
        columns = tiles.leader, query_starts[tiles.row], first_key, start, stop, tiles.length, tiles.end, tiles.size
        line.tiles[: LEVELS * rows] = torch.stack(columns, 1)
        self._positions[: LEVELS * rows] = tiles.position
        line.cuts[:] = torch.cat([tiles.end[-1:], tiles.part_length[None], tiles.first_position])

        own_start = groups.stop[-1]
        self._own_columns = (torch.arange(width, device=table.device) + own_start[:, None]).clamp_(max=width - 1)
        self.own_lengths[:rows] = lengths - own_start * block_tokens
        self.is_sharing = True
        return ((groups.stop - groups.start).sum() - tiles.end[-1]) * block_tokens

    def share_nothing(self, lengths: torch.Tensor) -> None:
        """Leave every block to its row."""
        self.own_lengths[: len(lengths)] = lengths
        if self.is_sharing:
            self._shared.cuts.zero_()
            self.is_sharing = False

    def plan_own_blocks(self, lengths: torch.Tensor, query_starts: torch.Tensor, *, only_decodes: bool) -> None:
        """Call it after `share` or `share_nothing`."""
        own = self._own
        self.has_own_blocks = own is not None and only_decodes
        if own and only_decodes:
            kernels.lay_out_own_tokens[(own.parts,)](
                *(own.cuts, own.tiles, lengths, self.own_lengths, query_starts, len(lengths)),
                PADDED_ROWS=triton.next_power_of_2(self.shape.most_rows),
                WINDOW=self.shape.window,
                UNIT_TOKENS=own.unit_tokens,
                FEWEST_PART_UNITS=FEWEST_OWN_PART_TOKENS // own.unit_tokens,
            )

    def own_blocks(self, table: torch.Tensor) -> torch.Tensor:
        """A block table in which each row begins with the first block that is left to it."""
        return table.gather(1, self._own_columns) if self.is_sharing else table

    def attend_to_all(self, layer: Layer, rows: int, output: torch.Tensor, sinks: torch.Tensor | None) -> None:
        """The whole attention of a step for which the plan `has_own_blocks`."""
        assert self._own
        self._shared.attend(layer)
        self._own.attend(layer)
        self._merge(self._own.buffers, rows, output, None, sinks)

    def add_shared(self, layer: Layer, rows: int, output: torch.Tensor, lse: torch.Tensor) -> None:
        """Add the shared blocks to the rows' own attention, whose log-sum-exp has the shape [heads, tokens]."""
        self._shared.attend(layer)
        self._merge((None,) * 4, rows, output, lse, None)

    def _merge(
        self,
        own_buffers: tuple[torch.Tensor | None, ...],
        rows: int,
        output: torch.Tensor,
        lse: torch.Tensor | None,
        sinks: torch.Tensor | None,
    ) -> None:
        shape = self.shape
        kernels.merge_into_output[(rows,)](
            *self._shared.buffers,
            *own_buffers,
            *(self._positions, output, lse, sinks, rows),
            0 if lse is None else lse.stride(0),
            output.stride(0),
            LEVELS=LEVELS,
            HEADS=shape.heads,
            PADDED_HEADS=triton.next_power_of_2(shape.heads),
            HEAD_SIZE=shape.head_size,
            TILE_ROWS=self._shared.tile_rows,
        )
