"""One step's shared work, in buffers whose addresses never change, as CUDA graphs require."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton

from . import kernels
from .grouping import LEVELS, cut_into_tiles, find_groups

FEWEST_SHARED_TOKENS = 128  # a shorter run costs more to merge than it saves
FEWEST_PART_TOKENS = 256


class Shape(NamedTuple):
    """The sizes of one rank's attention."""

    heads: int
    kv_heads: int
    head_size: int
    block_tokens: int
    cache_blocks: int
    most_rows: int
    most_row_blocks: int


class Tuning(NamedTuple):
    """How the kernel for the shared blocks is laid over a GPU."""

    tile_queries: int = 64
    step_tokens: int = 64
    warps: int = 4
    stages: int = 5
    programs_per_sm: int = 2


class Plan:
    """Splits each row's context into shared blocks, which it attends to itself, and the row's own blocks."""

    def __init__(self, shape: Shape, tuning: Tuning, sms: int, dtype: torch.dtype, device: torch.device) -> None:
        def integers(*size: int) -> torch.Tensor:
            return torch.zeros(size, dtype=torch.int32, device=device)

        self.shape, self._tuning, self._sms = shape, tuning, sms
        self._tile_rows = tuning.tile_queries // (shape.heads // shape.kv_heads)
        self._parts = max(1, sms * tuning.programs_per_sm // shape.kv_heads)
        self.own_lengths = integers(shape.most_rows)
        self.own_table = integers(shape.most_rows, shape.most_row_blocks)
        self._line = integers(2 + self._parts)
        self._tiles = integers(LEVELS * shape.most_rows, kernels.COLUMNS.value)
        self._positions = integers(LEVELS * shape.most_rows)
        slots = LEVELS * shape.most_rows + self._parts * self._tile_rows
        self._partial_output = torch.empty(slots, shape.heads, shape.head_size, dtype=dtype, device=device)
        self._partial_lse = torch.empty(slots, shape.heads, dtype=torch.float32, device=device)
        self.is_sharing = False
        self.goes_into_graphs = True  # whether a CUDA graph that is captured now must be able to share

    def share(self, table: torch.Tensor, lengths: torch.Tensor, query_starts: torch.Tensor) -> torch.Tensor:
        """Group the step's decoding rows. Returns how many tokens' reads that saves, as a tensor on the device."""
        (rows, width), block_tokens = table.shape, self.shape.block_tokens
        # The block with the newest token always stays the row's own, so its own attention is never empty.
        shareable = (lengths - 1) // block_tokens * (query_starts.diff() == 1)
        groups = find_groups(table, shareable, self.shape.cache_blocks, triton.cdiv(FEWEST_SHARED_TOKENS, block_tokens))
        tiles = cut_into_tiles(groups, self._tile_rows, self._parts, triton.cdiv(FEWEST_PART_TOKENS, block_tokens))
        columns = tiles.row, query_starts[tiles.row], tiles.start, tiles.length, tiles.end, tiles.size
        self._tiles[: LEVELS * rows] = torch.stack(columns, 1)
        self._positions[: LEVELS * rows] = tiles.position
        self._line[:] = torch.cat([tiles.end[-1:], tiles.part_length[None], tiles.first_position])

        shared = groups.stop[-1]
        own_columns = (torch.arange(width, device=table.device) + shared[:, None]).clamp_(max=width - 1)
        self.own_table[:rows, :width] = table.gather(1, own_columns)
        self.own_lengths[:rows] = lengths - shared * block_tokens
        self.is_sharing = True
        return (shared.sum() - tiles.end[-1]) * block_tokens

    def share_nothing(self, table: torch.Tensor, lengths: torch.Tensor) -> None:
        """Leave every block to its row."""
        rows, width = table.shape
        self.own_table[:rows, :width] = table
        self.own_lengths[:rows] = lengths
        if self.is_sharing:
            self._line.zero_()
            self.is_sharing = False

    def attend(
        self,
        table: torch.Tensor,
        query: torch.Tensor,
        keys: torch.Tensor,
        values: torch.Tensor,
        softmax_scale: float,
        fp8_scales: Sequence[torch.Tensor] | None,
    ) -> None:
        """Attend to the shared blocks. The caches have the shape [blocks, tokens, KV heads, head size]."""
        shape, tuning = self.shape, self._tuning
        kernels.attend_to_shared_blocks[shape.kv_heads, self._parts](
            *(self._line, self._tiles, table, query, keys, values, self._partial_output, self._partial_lse),
            *(fp8_scales or [None] * 3),
            softmax_scale,
            table.stride(0),
            query.stride(0),
            CACHE_STRIDES=keys.stride(),
            SCALE_STRIDES=tuple(scale.stride(-1) for scale in fp8_scales or ()),
            HEADS=shape.heads,
            HEADS_PER_KV=shape.heads // shape.kv_heads,
            HEAD_SIZE=shape.head_size,
            BLOCK_TOKENS=shape.block_tokens,
            TILE_ROWS=self._tile_rows,
            TILE_QUERIES=tuning.tile_queries,
            STEP_TOKENS=tuning.step_tokens,
            IS_FP8=fp8_scales is not None,
            num_warps=tuning.warps,
            num_stages=tuning.stages,
        )

    def merge(self, rows: int, output: torch.Tensor, lse: torch.Tensor) -> None:
        """Add what `attend` found to the rows' own attention, whose log-sum-exp has the shape [heads, tokens]."""
        shape = self.shape
        kernels.merge_into_output[(min(rows, 4 * self._sms),)](
            *(self._line, self._tiles, self._positions, self._partial_output, self._partial_lse, output, lse),
            rows,
            lse.stride(0),
            output.stride(0),
            LEVELS=LEVELS,
            HEADS=shape.heads,
            PADDED_HEADS=triton.next_power_of_2(shape.heads),
            HEAD_SIZE=shape.head_size,
            TILE_ROWS=self._tile_rows,
        )
