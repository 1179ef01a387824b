"""Which CUDA graphs an engine captures: more than vLLM's for a long job, and fewer for a quick start.

vLLM runs up to 1,024 sequences in a step, but captures graphs only up to 512. A larger step launches each
kernel from Python, while the GPU waits. Batch jobs spend most of their time in such steps.
"""

from typing import Any

LARGEST = 1024
STRIDE = 64  # a batch is padded to the next size, and each size adds to the start
# Without compiling there are no piecewise graphs, but a step that only decodes can still be one graph.
WITHOUT_COMPILING = {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"}
FEW_SIZES = (4, 16, 32, 64, 128, 192, 256, 384, 512)
_OPTIONS = ("cudagraph_capture_sizes", "max_cudagraph_capture_size")


def are_given(arguments: Any) -> bool:
    """Ask before the configuration is made, which fills the sizes in."""
    places = (arguments, arguments.compilation_config)
    return any(getattr(place, name, None) for place in places for name in _OPTIONS)


def cover_full_batches(compilation: Any, sequences: int) -> None:
    if sizes := compilation.cudagraph_capture_sizes:  # there are none on a CPU, or with `enforce_eager`
        sizes.extend(range(sizes[-1] + STRIDE, min(sequences, LARGEST) + 1, STRIDE))
        compilation.max_cudagraph_capture_size = sizes[-1]


def keep_few(compilation: Any) -> None:
    """Capture only some of the sizes. A small job loses less by padding its steps than by waiting for them all."""
    if sizes := compilation.cudagraph_capture_sizes:
        sizes[:-1] = [size for size in sizes[:-1] if size in FEW_SIZES]
