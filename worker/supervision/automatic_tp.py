"""Chooses `--tp` for a model that one GPU cannot hold, or says before it is loaded that it fits nowhere."""

import logging
from dataclasses import replace

from promptmill.errors import PoolError

from . import gpus
from .checkpoint import read_checkpoint
from .config_file import options_in_file
from .model_needs import ModelNeeds
from .settings import Settings

log = logging.getLogger("promptmill")

GIB = 2**30
UTILIZATION = 0.92  # vLLM's default
OVERHEAD_SHARE = 0.03  # of a GPU, for activations and CUDA graphs
USEFUL_CACHE_SHARE = 0.15  # of a GPU, so that a batch of many rows can run
# With an option that starts like one of these, the user has said how the model is to fit, or has changed its size.
_USERS_OWN_WAY = (
    *("quantization", "kv-cache-", "gpu-memory-utilization", "num-gpu-blocks-override", "cpu-offload-", "offload-"),
    *("enable-expert-parallel", "decode-context-parallel", "prefill-context-parallel", "data-parallel-", "nnodes"),
    *("distributed-executor-backend", "hf-overrides", "hf-config-path", "model-weights"),
)


def fit_to_gpus(settings: Settings) -> Settings:
    """`settings` with the tensor parallel size that the model needs. Raises a PoolError if no size holds it."""
    options = options_in_file(settings.engine_options) | settings.engine_options.by_name()
    is_users = any(value and name.startswith(_USERS_OWN_WAY) for name, value in options.items())
    if settings.engine != "vllm" or settings.says_how_to_place or is_users:
        return settings
    names = [name for group in settings.gpu_groups() for name in group]
    total_bytes = gpus.smallest_memory(names) if names else None
    if total_bytes is None or (checkpoint := read_checkpoint(settings.model, options)) is None:
        return settings
    size = _choose(settings.model, ModelNeeds(checkpoint, options), len(names), total_bytes)
    return settings if size == 1 else replace(settings, tensor_parallel_size=size)


def _choose(model: str, needs: ModelNeeds, count: int, total_bytes: int) -> int:
    usable = total_bytes * (UTILIZATION - OVERHEAD_SHARE)

    def cache_bytes(size: int) -> float:
        return usable - needs.weights_bytes / size

    def holds_a_context(size: int) -> bool:
        return cache_bytes(size) >= needs.context_bytes(size)

    if holds_a_context(1):
        return 1
    # Other sizes often divide the heads, but seldom the vocabulary and the quantized blocks as well.
    sizes = [size for size in (1 << power for power in range(count.bit_length())) if needs.divides_into(size)]
    useful = (each for each in sizes if holds_a_context(each) and cache_bytes(each) >= USEFUL_CACHE_SHARE * total_bytes)
    size = next(useful, sizes[-1])
    weights, each = f"{needs.weights_bytes / GIB:.1f} GiB", f"{total_bytes / GIB:.1f} GiB"
    if needs.weights_bytes / size > total_bytes * UTILIZATION:
        remedy = _what_would_help(needs.weights_bytes, usable, count, size)
        raise PoolError(
            f"{model} does not fit: its weights take {weights}, and {size} x {each} of GPU memory holds about "
            f"{size * usable / GIB:.1f} GiB of weights and cache. {remedy} To try it as it is, give --tp {size}."
        )
    if size > 1:
        log.warning(
            "Using --tp %d, since one GPU of %s cannot hold the weights of %s (%s) and a context.%s",
            *(size, each, model, weights),
            f" That leaves {count % size} of the {count} GPUs idle." if count % size else "",
        )
    if not holds_a_context(size):
        log.warning(
            "A context of %s tokens needs about %.1f GiB of cache on each GPU, and the weights leave about %.1f GiB. "
            "If the model does not load, give a lower --max-model-len, --max-model-len auto, or --kv-cache-dtype fp8.",
            *(f"{needs.context_tokens:,}", needs.context_bytes(size) / GIB, max(0, cache_bytes(size)) / GIB),
        )
    return size


def _what_would_help(weights_bytes: float, usable_bytes: float, count: int, size: int) -> str:
    needed = int(weights_bytes // usable_bytes) + 1
    if needed <= count:
        return (
            f"Its heads cannot be divided among more GPUs, but its layers can: give --pipeline-parallel-size {count}."
        )
    excess_gib = int((weights_bytes / size - usable_bytes * (1 - USEFUL_CACHE_SHARE)) // GIB) + 1
    return (
        f"It needs at least {needed} such GPUs, a checkpoint that is quantized to fewer bits, "
        f"or --tp {size} --cpu-offload-gb {excess_gib}, which is slow."
    )
