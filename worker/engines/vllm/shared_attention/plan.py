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
    """The sizes of one kind of layer's attention, on one rank."""

    heads: int
    kv_heads: int
    head_size: int
    block_tokens: int
    cache_blocks: int
    most_rows: int
    most_row_blocks: int
    window: int | None = None


class Tuning(NamedTuple):
    """How the kernel for the shared blocks is laid over a GPU."""

    tile_queries: int = 64
    step_tokens: int = 64
    warps: int = 4
    stages: int = 5
    programs_per_sm: int = 2


def tuning_for(head_size: int) -> Tuning:
    """Large heads would overflow an SM's shared memory and registers with the usual steps."""
    if head_size > 256:
        return Tuning(tile_queries=32, step_tokens=32, warps=8, stages=2, programs_per_sm=1)
    return Tuning(step_tokens=32, stages=3) if head_size > 128 else Tuning()


class Plan:
    """Splits each row's context into shared blocks, which it attends to itself, and the row's own blocks.

    A model's layers of one kind may have several block tables. They all hold the same rows' contexts, so the plan
    that is made of one serves the others too.
    """

    def __init__(self, shape: Shape, tuning: Tuning, sms: int, dtype: torch.dtype, device: torch.device) -> None:
        def integers(*size: int) -> torch.Tensor:
            return torch.zeros(size, dtype=torch.int32, device=device)

        self.shape, self._tuning, self._sms = shape, tuning, sms
        self._tile_rows = tuning.tile_queries // (shape.heads // shape.kv_heads)
        self._parts = max(1, sms * tuning.programs_per_sm // shape.kv_heads)
        self.own_lengths = integers(shape.most_rows)
        self._own_columns = torch.empty(0)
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
        is_decoding = query_starts.diff() == 1
        # The block with the newest token always stays the row's own, so its own attention is never empty.
        shareable = (lengths - 1) // block_tokens * is_decoding
        window = self.shape.window
        window_start = (lengths - window).clamp_(min=0) * is_decoding if window else torch.zeros_like(lengths)
        fewest_blocks = triton.cdiv(FEWEST_SHARED_TOKENS, block_tokens)
        groups = find_groups(table, window_start // block_tokens, shareable, self.shape.cache_blocks, fewest_blocks)
        tiles = cut_into_tiles(groups, self._tile_rows, self._parts, triton.cdiv(FEWEST_PART_TOKENS, block_tokens))
        first_key = torch.maximum(groups.start * block_tokens, window_start).flatten()
        first_key = torch.empty_like(first_key).scatter_(0, tiles.position, first_key)
        columns = tiles.leader, query_starts[tiles.row], first_key, tiles.start, tiles.length, tiles.end, tiles.size
        self._tiles[: LEVELS * rows] = torch.stack(columns, 1)
        self._positions[: LEVELS * rows] = tiles.position
        self._line[:] = torch.cat([tiles.end[-1:], tiles.part_length[None], tiles.first_position])

        own_start = groups.stop[-1]
        self._own_columns = (torch.arange(width, device=table.device) + own_start[:, None]).clamp_(max=width - 1)
        self.own_lengths[:rows] = lengths - own_start * block_tokens
        self.is_sharing = True
        return ((groups.stop - groups.start).sum() - tiles.end[-1]) * block_tokens

    def share_nothing(self, lengths: torch.Tensor) -> None:
        """Leave every block to its row."""
        self.own_lengths[: len(lengths)] = lengths
        if self.is_sharing:
            self._line.zero_()
            self.is_sharing = False

    def own_blocks(self, table: torch.Tensor) -> torch.Tensor:
        """A block table in which each row begins with the first block that is left to it."""
        return table.gather(1, self._own_columns) if self.is_sharing else table

    def attend(
        self,
        table: torch.Tensor,
        query: torch.Tensor,
        keys: torch.Tensor,
        values: torch.Tensor,
        softmax_scale: float,
        soft_cap: float = 0.0,
        fp8_scales: Sequence[torch.Tensor | None] = (None, None, None),
    ) -> None:
        """Attend to the shared blocks. The caches have the shape [blocks, tokens, KV heads, head size]."""
        shape, tuning = self.shape, self._tuning
        kernels.attend_to_shared_blocks[shape.kv_heads, self._parts](
            *(self._line, self._tiles, table, query, keys, values, self._partial_output, self._partial_lse),
            *fp8_scales,
            softmax_scale,
            table.stride(0),
            query.stride(0),
            CACHE_STRIDES=keys.stride(),
            SCALE_STRIDES=tuple(0 if scale is None else scale.stride(-1) for scale in fp8_scales),
            HEADS=shape.heads,
            HEADS_PER_KV=shape.heads // shape.kv_heads,
            HEAD_SIZE=shape.head_size,
            BLOCK_TOKENS=shape.block_tokens,
            TILE_ROWS=self._tile_rows,
            TILE_QUERIES=tuning.tile_queries,
            STEP_TOKENS=tuning.step_tokens,
            SOFT_CAP=float(soft_cap),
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
