"""Puts shared attention into one rank of an engine, if it suits the model and passes its check."""

import traceback
from typing import Any

import torch
from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

from ..failure_causes import in_brief
from ..versions import is_full_attention
from . import self_check
from .backend import FEWEST_ROWS, SharedAttentionBackend, SharedAttentionBuilder, SharedAttentionImpl
from .plan import Plan, Shape, Tuning
from .suitability import objection_to_layer

# Rounding alone gives about a fifth of these. FlashAttention rounds its weights to FP8 too, where we do not.
TOLERANCE, FP8_TOLERANCE = 0.02, 0.12


def register() -> None:
    """Call it before the model is loaded. A plug-in that has taken FlashAttention's place keeps it."""
    if not AttentionBackendEnum.FLASH_ATTN.is_overridden():
        register_backend(AttentionBackendEnum.FLASH_ATTN)(SharedAttentionBackend)


def turn_on(runner: Any) -> SharedAttentionBuilder | str:
    """Call it before CUDA graphs are captured. Returns the builder that now shares, or else why none does."""
    try:
        return _turn_on(runner)
    except Exception as error:  # another version of vLLM, torch or Triton may differ in any way
        traceback.print_exc()
        return f"the check of shared attention failed: {in_brief(error)}"


def _turn_on(runner: Any) -> SharedAttentionBuilder | str:
    groups = [group for of_one_cache in runner.attn_groups for group in of_one_cache]
    context = runner.vllm_config.compilation_config.static_forward_context
    layers = [context[name] for group in groups for name in group.layer_names]
    for layer in layers:
        if type(layer.impl) is not SharedAttentionImpl:
            return f"vLLM chose {type(layer.impl).__name__} for this model"
        if objection := objection_to_layer(layer.impl):
            return objection
    builder = groups[0].get_metadata_builder()
    if len(groups) > 1 or type(builder) is not SharedAttentionBuilder or not is_full_attention(builder.kv_cache_spec):
        return "the model's layers do not all attend to the whole context"
    if runner.vllm_config.scheduler_config.max_num_seqs < FEWEST_ROWS:
        return f"a step has fewer than {FEWEST_ROWS} rows"

    plan = plan_for(builder, layers[0])
    error = self_check.largest_error(builder, plan, layers[0])
    print(f"Shared attention differs from vLLM's by at most {error:.2g} on random data.")
    if not error <= (FP8_TOLERANCE if layers[0].kv_cache.element_size() == 1 else TOLERANCE):
        return f"shared attention differed from it by {error:.2g} on random data"
    builder.use_plan(plan)
    return builder


def plan_for(builder: SharedAttentionBuilder, layer: Any) -> Plan:
    """Buffers for the largest step that this engine can take."""
    config, attention = builder.vllm_config, layer.impl
    shape = Shape(
        heads=attention.num_heads,
        kv_heads=attention.num_kv_heads,
        head_size=attention.head_size,
        block_tokens=builder.block_size,
        cache_blocks=max(layer.kv_cache.shape[0], self_check.MOST_BLOCKS),
        # A step may be padded to the size of a CUDA graph.
        most_rows=max(config.scheduler_config.max_num_seqs, builder.max_cudagraph_size or 0),
        most_row_blocks=-(-max(config.model_config.max_model_len, self_check.LONGEST_TOKENS) // builder.block_size),
    )
    sms = torch.cuda.get_device_properties(builder.device).multi_processor_count
    # The largest heads would overflow an SM's shared memory and registers with the usual steps.
    tuning = Tuning(step_tokens=32, stages=3) if shape.head_size > 128 else Tuning()
    return Plan(shape, tuning, sms, config.model_config.dtype, builder.device)
