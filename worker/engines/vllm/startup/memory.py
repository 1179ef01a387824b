"""How much memory an engine takes: on a CPU, on a shared GPU, and beside side workers."""

import math
import os
from typing import Any, NamedTuple

from promptmill.errors import PoolError

from .... import machine
from ... import Placement
from .. import versions
from .cache_size import context_bytes

GIB = 2**30

CPU_CACHE_BYTES = 2 * GIB
CUDA_CONTEXT_BYTES = GIB // 2  # which vLLM leaves out of its budget
SMALL_GPU_BYTES = 10 * GIB  # taken for a GPU of unknown size, so that a context's share is not too small
AMPLE_BYTES = 1024 * GIB  # a size for a cache that its number of blocks limits

CACHE_KEPT_AFTER_A_SHORTAGE = 0.9

FEWEST_SEQUENCES = 256  # for each of the engines that share a GPU evenly

SIDE_SEQUENCES = 384
SIDE_CACHE_BYTES = 6 * GIB
SIDE_OVERHEAD_BYTES = 2 * GIB  # its context, activations and CUDA graphs
SIDE_MARGIN_BYTES = 3 * GIB  # of the GPU, for the main worker's context and the errors of these estimates
WEIGHTS_SHARE = 0.08  # of the GPU, all copies together: a larger model fills the GPU by itself
SIDE_WORKERS_SHARE = 0.3  # of the budget, so that the main worker keeps most of the cache


class GpuShare(NamedTuple):
    """What an engine may take of its GPU, and what it leaves for side workers."""

    utilization: float
    cache_bytes: int | None = None  # None leaves it to the user's option, or else to vLLM's measuring
    side_workers: int = 0
    side_cache_bytes: int | None = None  # for each of them


def fit(config: Any, placement: Placement) -> tuple[int, int | None]:
    """Set the cache's size. Returns how many side workers it left room for, and each one's cache in bytes."""
    from vllm.platforms import current_platform  # Imported here, so that the sizing needs no vLLM.

    cache = config.cache_config
    cache.num_gpu_blocks_override = placement.cache_blocks or cache.num_gpu_blocks_override
    if current_platform.is_cpu():
        _fit_cpu(config, placement.sharers)
        return 0, None
    if placement == Placement():
        return 0, None
    share = gpu_share(_gpu_bytes(current_platform), config, placement)
    if placement.sharers == 1 and not (share.side_workers or share.cache_bytes):
        return 0, None  # It has the GPU to itself, so vLLM's own sizing stands.
    versions.fix_the_cache(cache)
    cache.gpu_memory_utilization = share.utilization
    if share.cache_bytes:
        cache.kv_cache_memory_bytes = share.cache_bytes
    return share.side_workers, share.side_cache_bytes


def has_side_workers(config: Any, placement: Placement) -> bool:
    """Whether an engine on a GPU is a side worker, or would leave room for some."""
    from vllm.platforms import current_platform

    return bool(placement.side_cache_bytes or gpu_share(_gpu_bytes(current_platform), config, placement).side_workers)


def gpu_share(total_bytes: int | None, config: Any, placement: Placement) -> GpuShare:
    """An engine's share of a GPU with `total_bytes`, by the model and the options in `config`, which it only reads."""
    cache = config.cache_config
    utilization = versions.utilization_of_a_fixed_cache(cache)
    budget = total_bytes * utilization if total_bytes else AMPLE_BYTES
    if placement.side_cache_bytes or placement.cache_blocks:
        # A size in bytes keeps vLLM from measuring. The utilization is then only checked against free memory.
        return GpuShare(0.01, cache.kv_cache_memory_bytes or placement.side_cache_bytes or int(budget))
    if placement.sharers > 1:
        return GpuShare(utilization / placement.sharers - CUDA_CONTEXT_BYTES / (total_bytes or SMALL_GPU_BYTES))
    if total_bytes and placement.max_side_workers and _may_have_side_workers(config):
        weights, side_cache = _weights_bytes(config), max(SIDE_CACHE_BYTES, context_bytes(config))
        logits = 6 * 4 * SIDE_SEQUENCES * config.model_config.get_vocab_size()
        side = weights + side_cache + SIDE_OVERHEAD_BYTES + logits
        if not cache.gpu_memory_utilization:
            # From vLLM 0.34, `LLM` takes the whole GPU unless the user has given a share.
            budget = max(budget, total_bytes - SIDE_MARGIN_BYTES)
        room = min(total_bytes * WEIGHTS_SHARE // weights - 1, budget * SIDE_WORKERS_SHARE // side)
        if (side_workers := min(placement.max_side_workers, int(room))) > 0:
            return GpuShare((budget - side_workers * side) / total_bytes, None, side_workers, side_cache)
    return GpuShare(utilization)


def full_batch(config: Any) -> int:
    """How many requests vLLM itself would run at once. Each data-parallel rank has a batch of its own."""
    return int(config.scheduler_config.max_num_seqs * config.parallel_config.data_parallel_size)


def cache_blocks(config: Any) -> int | None:
    """The blocks of one rank's cache, once the engine has started. vLLM gives the sum over the data-parallel ranks."""
    blocks = config.cache_config.num_gpu_blocks
    return int(blocks // config.parallel_config.data_parallel_size) if blocks else None


def fewer_cache_blocks(config: Any) -> int | None:
    """The blocks to start with again, should this engine run out of memory. They still hold one whole context."""
    blocks, contexts = cache_blocks(config), config.cache_config.kv_cache_max_concurrency
    if not (blocks and contexts):
        return None
    fewest = math.ceil(blocks / contexts) + 1  # vLLM keeps one block back.
    sequences = config.scheduler_config.max_num_seqs
    if config.model_config.is_hybrid and blocks >= sequences:
        fewest = max(fewest, sequences)  # vLLM's own rank refuses a hybrid model with fewer.
    return int(min(blocks, max(blocks * CACHE_KEPT_AFTER_A_SHORTAGE, fewest)))


def slots(config: Any, placement: Placement, *, given: bool) -> int:
    """How many requests run at once. Engines on one GPU divide the default: three full batches leave it idler."""
    most = full_batch(config)
    if placement.side_cache_bytes:
        return min(most, SIDE_SEQUENCES)
    if given or config.device_config.device_type == "cpu":
        return most
    return min(most, max(FEWEST_SEQUENCES, most // placement.sharers))


def is_plain(config: Any) -> bool:
    """Whether it is a dense transformer for text, the one kind whose needs we have measured."""
    model = config.model_config
    is_special = model.is_multimodal_model or model.is_moe or model.is_hybrid or model.is_attention_free
    return not (is_special or config.speculative_config)


def _gpu_bytes(platform: Any) -> int | None:
    """The GPU's own memory. For a MIG instance NVML gives the whole card's, and for unified memory none or the RAM."""
    if os.environ.get("CUDA_VISIBLE_DEVICES", "").startswith("MIG-"):
        return None
    try:
        total: int = platform.get_device_total_memory()
    except Exception:  # NVML's errors have no base but this one, and each vendor's library has its own.
        return None
    return None if machine.is_all_the_ram(total) else total


def _fit_cpu(config: Any, engines: int) -> None:
    """Left alone, vLLM would take nine tenths of the machine's memory."""
    cache = config.cache_config
    cache.gpu_memory_utilization = 0.01
    if cache.kv_cache_memory_bytes or "VLLM_CPU_KVCACHE_SPACE" in os.environ:
        return
    parallel = config.parallel_config
    each = machine.available_ram() // (engines * parallel.world_size * parallel.data_parallel_size)
    context = context_bytes(config)
    if context > each // 2:
        raise PoolError(
            f"a context of {config.model_config.max_model_len:,} tokens needs {context / GIB:.1f} GiB of cache, "
            f"and each engine has {each / GIB:.1f} GiB of memory in all: lower --max-model-len"
        )
    cache.kv_cache_memory_bytes = max(context, min(CPU_CACHE_BYTES, each // 8))


def _may_have_side_workers(config: Any) -> bool:
    cache = config.cache_config
    is_sized = cache.kv_cache_memory_bytes or cache.num_gpu_blocks_override
    return is_plain(config) and not (is_sized or config.model_config.enable_sleep_mode)


def _weights_bytes(config: Any) -> int:
    """From the shapes, since the files may not be downloaded yet. It errs on the high side."""
    model, parallel = config.model_config, config.parallel_config
    width = model.get_hidden_size()
    heads = model.get_num_attention_heads(parallel) + model.get_num_kv_heads(parallel)
    inner = getattr(model.hf_text_config, "intermediate_size", None)
    layer = width * (2 * heads * model.get_head_size() + 3 * (inner if isinstance(inner, int) else 4 * width))
    return int((model.get_num_layers(parallel) * layer + 2 * width * model.get_vocab_size()) * model.dtype.itemsize)
