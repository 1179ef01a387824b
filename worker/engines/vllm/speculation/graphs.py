"""Fewer CUDA graphs for the steps that verify drafts. vLLM would capture 94, at up to a tenth of a second each.

Matrix products work on tiles of tokens, so padding such a step to a round number of them costs little.
"""

from collections.abc import Mapping
from typing import Any
from unittest.mock import patch

from vllm.config.compilation import decode_cudagraph_capture_shapes
from vllm.v1.worker.gpu import cudagraph_utils

from .draft_count import MOST_DRAFTS, MOST_ROWS

_STRIDES = ((16, 16), (256, 32), (768, 64))  # up to so many tokens, and the multiples that get a graph
_LAST_STRIDE = 128


def capture_fewer() -> None:
    """Call it before the model runner makes its managers of graphs."""
    cudagraph_utils.decode_cudagraph_capture_shapes = fewer_shapes


def capture_fewer_for(head: Any) -> None:
    """A draft head needs none for steps that are too large to draft. Each would hold logits, at the cache's cost."""
    with_fewer = patch.object(cudagraph_utils, "decode_cudagraph_capture_shapes", shapes_that_draft)
    head.init_cudagraph_manager = with_fewer(head.init_cudagraph_manager)


def shapes_that_draft(sizes: Any, query_lengths: Mapping[int, int], most_tokens: int) -> list[tuple[int, int]]:
    """A head makes its first draft from steps of any length, and its later ones from a single token."""
    most_rows = MOST_ROWS[1 if len(query_lengths) > 1 else MOST_DRAFTS]
    return [(rows, length) for rows, length in fewer_shapes(sizes, query_lengths, most_tokens) if rows <= most_rows]


def fewer_shapes(sizes: Any, query_lengths: Mapping[int, int], most_tokens: int) -> list[tuple[int, int]]:
    """Each graph's rows, and its tokens for each row. The largest of each kind stays."""
    shapes = decode_cudagraph_capture_shapes(sizes, query_lengths, most_tokens)
    most_rows = {length: rows for rows, length in sorted(shapes)}
    return [
        (rows, length)
        for rows, length in shapes
        if length == 1 or rows == most_rows[length] or _is_round(rows * length)
    ]


def _is_round(tokens: int) -> bool:
    return tokens % next((stride for most, stride in _STRIDES if tokens <= most), _LAST_STRIDE) == 0
