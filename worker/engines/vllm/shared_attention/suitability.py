"""What rules shared attention out. Each reason completes the sentence "It uses vLLM's attention, because"."""

from typing import Any

import vllm
from vllm import envs
from vllm.platforms import current_platform

from .. import speculation, versions
from ..versions import NEWEST, OLDEST

VLLMS_RANK = "vllm.v1.worker.gpu_worker.Worker"
_OUR_BACKENDS = ("FLASH_ATTN", "TRITON_FLASH_ATTN")
HEAD_SIZES = (64, 128, 256, 512)
MOST_HEADS_PER_KV = 32
SHORTEST_WINDOW = 256  # Rows have too little of a shorter one in common.
_NEEDS_NEWER = "shared attention needs vLLM 0.36 for this model"


def objection_to_config(config: Any) -> str | None:
    """What can be told before the model is loaded."""
    model, parallel, chosen = config.model_config, config.parallel_config, config.attention_config.backend
    if not (current_platform.is_cuda() and current_platform.is_device_capability_family(90)):
        return "shared attention needs a Hopper GPU, such as an H100 or an H200"
    is_plain = not (model.is_hybrid or model.is_mm_prefix_lm)
    objections = {
        f"shared attention does not know vLLM {vllm.__version__}": not OLDEST <= vllm.__version_tuple__[:2] <= NEWEST,
        _NEEDS_NEWER: not (is_plain or versions.runs_every_kind_of_model_fast()),
        "another attention backend was chosen": chosen is not None and chosen.name not in _OUR_BACKENDS,
        "another worker class was chosen": parallel.worker_cls != VLLMS_RANK,
        "the model does not generate": model.runner_type != "generate",
        "the model has latent attention (MLA)": model.use_mla,
        "the model has no attention": model.is_attention_free,
        "the model's attention is not causal": model.is_encoder_decoder or getattr(model, "is_diffusion", False),
        "the model's window always holds the prompt": getattr(model, "rswa_window", None),
        "prefix caching is off": not config.cache_config.enable_prefix_caching,
        "some layers skip the prompt": config.cache_config.kv_sharing_fast_prefill,
        "--speculative-config was given": config.speculative_config and not speculation.is_ours(config),
        "the context is divided among GPUs": parallel.decode_context_parallel_size > 1
        or parallel.prefill_context_parallel_size > 1,
        "steps are divided into micro-batches": parallel.use_ubatching,
        "VLLM_BATCH_INVARIANT is set": envs.VLLM_BATCH_INVARIANT,
    }
    return next((reason for reason, holds in objections.items() if holds), None)


def window_of(attention: Any) -> int | None:
    """How many tokens a layer's FlashAttention implementation attends to, if not to all."""
    before, _ = attention.sliding_window
    return None if before < 0 else int(before) + 1


def objection_to_layer(attention: Any) -> str | None:
    """What rules out one layer's FlashAttention implementation."""
    window = window_of(attention)
    is_special = (
        window or attention.sinks is not None or attention.logits_soft_cap or attention.kv_sharing_target_layer_name
    )
    is_plain = attention.vllm_flash_attn_version == 3 and not is_special
    objections = {
        "FlashAttention 2 is in use": attention.vllm_flash_attn_version == 2,
        _NEEDS_NEWER: not (is_plain or versions.runs_every_kind_of_model_fast()),
        f"the model's window has only {window} tokens": window and window < SHORTEST_WINDOW,
        "the model has ALiBi": attention.alibi_slopes is not None,
        "the model's attention is not causal": attention.attn_type != "decoder",
        f"the model's heads have size {attention.head_size}": attention.head_size not in HEAD_SIZES,
        "the model has too many heads for each KV head": attention.num_queries_per_kv > MOST_HEADS_PER_KV,
    }
    return next((reason for reason, holds in objections.items() if holds), None)
