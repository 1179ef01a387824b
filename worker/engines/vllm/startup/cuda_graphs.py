"""Which CUDA graphs an engine captures: more than vLLM's for a long job, and fewer for a quick start.

vLLM runs up to 1,024 sequences in a step, but captures graphs only up to 512. A larger step launches each
kernel from Python, while the GPU waits. Batch jobs spend most of their time in such steps.
"""

from collections.abc import Sequence
from typing import Any

LARGEST = 1024
STRIDE = 64  # a batch is padded to the next size, and each size adds to the start
_SMALL_STEP, _SMALL_STRIDE = 256, 32
# Without compiling there are no piecewise graphs, but a step that only decodes can still be one graph.
WITHOUT_COMPILING = {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"}
FEW_SIZES = (4, 16, 32, 64, 128, 192, 256, 384, 512)
_OPTIONS = (
    *("cudagraph_capture_sizes", "max_cudagraph_capture_size"),
    *("prefill_cudagraph_capture_token_sizes", "max_prefill_cudagraph_capture_tokens"),
    *("decode_cudagraph_capture_request_sizes", "max_decode_cudagraph_capture_requests"),
    "max_decode_cudagraph_capture_tokens",
)


def are_given(arguments: Any) -> bool:
    """Whether the user has chosen the sizes. Ask before a configuration is made of them, which fills the sizes in."""
    places = (arguments, arguments.compilation_config)
    return any(getattr(place, name, None) is not None for place in places for name in _OPTIONS)


def for_full_batches(vllms_sizes: Sequence[int], sequences: int) -> list[int]:
    """vLLM's sizes, and larger ones up to a batch of so many sequences."""
    return [*vllms_sizes, *range(vllms_sizes[-1] + STRIDE, min(sequences, LARGEST) + 1, STRIDE)]


def with_prompts(sizes: Sequence[int]) -> list[int]:
    """Those for the steps that read a prompt. A small one is bound by reading the weights, so padding it is free."""
    return [size for size in sizes if size > _SMALL_STEP or size % _SMALL_STRIDE == 0]


def for_a_quick_start(vllms_sizes: Sequence[int]) -> list[int]:
    """Some of vLLM's sizes. A small job loses less by padding its steps than by waiting for them all."""
    return [*(size for size in vllms_sizes[:-1] if size in FEW_SIZES), vllms_sizes[-1]]
