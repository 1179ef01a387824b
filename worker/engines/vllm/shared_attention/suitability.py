"""What rules shared attention out. Each reason completes the sentence "It uses vLLM's attention, because"."""

from typing import Any

import vllm
from vllm import envs
from vllm.platforms import current_platform

from ..versions import NEWEST, OLDEST

HEAD_SIZES = (64, 128, 256)
MOST_HEADS_PER_KV = 32


def objection_to_config(config: Any) -> str | None:
    """What can be told before the model is loaded."""
    model, parallel, chosen = config.model_config, config.parallel_config, config.attention_config.backend
    if not (current_platform.is_cuda() and current_platform.is_device_capability_family(90)):
        return "shared attention needs a Hopper GPU, such as an H100 or an H200"
    objections = {
        f"shared attention does not know vLLM {vllm.__version__}": not OLDEST <= vllm.__version_tuple__[:2] <= NEWEST,
        "another attention backend was chosen": chosen is not None and chosen.name != "FLASH_ATTN",
        "another worker class was chosen": parallel.worker_cls != "vllm.v1.worker.gpu_worker.Worker",
        "the model does not generate": model.runner_type != "generate",
        "the model has latent attention (MLA)": model.use_mla,
        "the model has layers that are not attention": model.is_hybrid or model.is_attention_free,
        "the model's attention is not causal": model.is_encoder_decoder or model.is_mm_prefix_lm,
        "prefix caching is off": not config.cache_config.enable_prefix_caching,
        "speculative decoding is on": config.speculative_config is not None,
        "the context is divided among GPUs": parallel.decode_context_parallel_size > 1
        or parallel.prefill_context_parallel_size > 1,
        "steps are divided into micro-batches": parallel.use_ubatching,
        "VLLM_BATCH_INVARIANT is set": envs.VLLM_BATCH_INVARIANT,
    }
    return next((reason for reason, holds in objections.items() if holds), None)


def objection_to_layer(attention: Any) -> str | None:
    """What rules out one layer's FlashAttention implementation."""
    objections = {
        "the model has a sliding window": tuple(attention.sliding_window) != (-1, -1),
        "the model has attention sinks": attention.sinks is not None,
        "the model has ALiBi": attention.alibi_slopes is not None,
        "the model caps its attention scores": attention.logits_soft_cap,
        "the model's attention is not causal": attention.attn_type != "decoder",
        "the model's layers share a cache": attention.kv_sharing_target_layer_name is not None,
        f"the model's heads have size {attention.head_size}": attention.head_size not in HEAD_SIZES,
        "the model has too many heads for each KV head": attention.num_queries_per_kv > MOST_HEADS_PER_KV,
        "FlashAttention 3 is not in use": attention.vllm_flash_attn_version != 3,
    }
    return next((reason for reason, holds in objections.items() if holds), None)
