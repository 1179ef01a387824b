"""A line of attention work that is cut into equal parts, with the buffers for the parts' results."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from . import kernels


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
    """How the kernel that attends along a line is laid over a GPU."""

    tile_queries: int = 64
    step_tokens: int = 64
    warps: int = 4
    stages: int = 5
    programs_per_sm: int = 2


class Layer(NamedTuple):
    """What one layer attends with in one step. The caches have the shape [blocks, tokens, KV heads, head size]."""

    table: torch.Tensor
    query: torch.Tensor
    keys: torch.Tensor
    values: torch.Tensor
    softmax_scale: float
    soft_cap: float = 0.0
    fp8_scales: Sequence[torch.Tensor | None] = (None, None, None)


class Line:
    """It has room for so many `positions`, in tiles of `tile_rows`. Its lengths are in units of `unit_tokens`."""

    def __init__(
        self,
        shape: Shape,
        tuning: Tuning,
        sms: int,
        like: torch.Tensor,
        positions: int,
        tile_rows: int,
        unit_tokens: int,
    ) -> None:
        self._shape, self._tuning, self.tile_rows, self.unit_tokens = shape, tuning, tile_rows, unit_tokens
        self.parts = max(1, sms * tuning.programs_per_sm // shape.kv_heads)
        self.cuts = like.new_zeros(2 + self.parts, dtype=torch.int32)
        self.tiles = like.new_zeros(positions, kernels.COLUMNS.value, dtype=torch.int32)
        slots = positions + self.parts * tile_rows
        partial_output = like.new_empty(slots, shape.heads, shape.head_size)
        partial_lse = like.new_empty(slots, shape.heads, dtype=torch.float32)
        self.buffers = self.cuts, self.tiles, partial_output, partial_lse

    def attend(self, layer: Layer) -> None:
        """Fill in the parts' results."""
        shape, tuning = self._shape, self._tuning
        kernels.attend_along_line[shape.kv_heads, self.parts](
            *self.buffers,
            *(layer.table, layer.query, layer.keys, layer.values),
            *layer.fp8_scales,
            layer.softmax_scale,
            layer.table.stride(0),
            layer.query.stride(0),
            CACHE_STRIDES=layer.keys.stride(),
            SCALE_STRIDES=tuple(0 if scale is None else scale.stride(-1) for scale in layer.fp8_scales),
            HEADS=shape.heads,
            HEADS_PER_KV=shape.heads // shape.kv_heads,
            HEAD_SIZE=shape.head_size,
            BLOCK_TOKENS=shape.block_tokens,
            UNIT_TOKENS=self.unit_tokens,
            TILE_ROWS=self.tile_rows,
            TILE_QUERIES=tuning.tile_queries,
            STEP_TOKENS=tuning.step_tokens,
            SOFT_CAP=float(layer.soft_cap),
            num_warps=tuning.warps,
            num_stages=tuning.stages,
        )
