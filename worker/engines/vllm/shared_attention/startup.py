"""Puts shared attention into one rank of an engine, for each kind of layer that suits it and passes its check."""

import traceback
from dataclasses import dataclass, field
from typing import Any

import torch

from .. import versions
from ..failure_causes import in_brief
from . import self_check
from .backend import FEWEST_ROWS, SharedAttentionBuilder, SharedAttentionImpl
from .line import Shape, Tuning
from .plan import OWN_TUNINGS, Plan, tuning_for
from .suitability import objection_to_layer, window_of

# Rounding alone gives about a fifth of these. FlashAttention rounds its weights to FP8 too, where we do not.
TOLERANCE, FP8_TOLERANCE = 0.02, 0.12


@dataclass
class Kind:
    """The layers that have the same sizes, the same window and the same sort of cache."""

    builders: list[Any] = field(default_factory=list)  # one for each block table, in the order in which they build
    layers: list[Any] = field(default_factory=list)


def turn_on(runner: Any) -> tuple[list[SharedAttentionBuilder], str | None]:
    """Call it before CUDA graphs are captured. Returns each sharing kind's planner, and the reason if there is none."""
    if runner.vllm_config.scheduler_config.max_num_seqs < FEWEST_ROWS:
        return [], f"a step has fewer than {FEWEST_ROWS} rows"
    planners, objections = [], []
    for kind in _kinds(runner):
        try:
            objection = _objection_to(kind) or _check_and_share(kind)
        except Exception as error:  # another version of vLLM, torch or Triton may differ in any way
            traceback.print_exc()
            objection = f"the check of shared attention failed: {in_brief(error)}"
        if objection:
            print(f"{len(kind.layers)} layers use vLLM's attention, because {objection}.")
            objections.append(objection)
        else:
            planners.append(kind.builders[0])
    return planners, None if planners else ", and ".join(dict.fromkeys(objections)) or "the model has no attention"


def _kinds(runner: Any) -> list[Kind]:
    context = runner.vllm_config.compilation_config.static_forward_context
    kinds: dict[object, Kind] = {}
    for group in (group for of_one_cache in runner.attn_groups for group in of_one_cache):
        layers = [context[name] for name in group.layer_names]
        if group.metadata_builders and hasattr(layers[0], "impl"):  # A recurrent layer has none.
            builder = group.get_metadata_builder()
            builder, attention = getattr(builder, "causal_builder", builder), self_check.attention_of(layers[0])
            traits = (getattr(attention, name, None) for name in ("num_heads", "sliding_window"))
            kind = kinds.setdefault((type(builder), group.kv_cache_spec, *traits), Kind())
            kind.builders.append(builder)
            kind.layers += layers
    return list(kinds.values())


def _objection_to(kind: Kind) -> str | None:
    attentions = [self_check.attention_of(layer) for layer in kind.layers]
    for attention in attentions:
        if type(attention) is not SharedAttentionImpl:
            return f"vLLM chose {type(attention).__name__} for this model"
    if any(type(builder) is not SharedAttentionBuilder for builder in kind.builders):
        return "the model attends within chunks, or in another way of its own"
    if len({window_of(attention) for attention in attentions}) > 1:
        return "layers with different windows have one block table"
    return next(filter(None, map(objection_to_layer, attentions)), None)


def _check_and_share(kind: Kind) -> str | None:
    planner, layer = kind.builders[0], kind.layers[0]
    steps = self_check.steps_for(planner, layer)
    plan = _plan_for(planner, layer, steps[-1])
    error = self_check.largest_error(planner, plan, layer, steps)
    print(f"Shared attention in {len(kind.layers)} layers differs from vLLM's by at most {error:.2g} on random data.")
    if not error <= (FP8_TOLERANCE if layer.kv_cache.element_size() == 1 else TOLERANCE):
        return f"shared attention differed from it by {error:.2g} on random data"
    for builder in kind.builders:
        builder.use_plan(plan, len(kind.layers) if builder is planner else 0)
    return None


def _plan_for(builder: SharedAttentionBuilder, layer: Any, checked: self_check.Step) -> Plan:
    """Buffers for the largest step that this engine can take, and for the largest of the check."""
    config, attention = builder.vllm_config, self_check.attention_of(layer)
    shape = Shape(
        heads=attention.num_heads,
        kv_heads=attention.num_kv_heads,
        head_size=attention.head_size,
        block_tokens=builder.block_size,
        cache_blocks=max(layer.kv_cache.shape[0], checked.blocks),
        # A step may be padded to the size of a CUDA graph.
        most_rows=max(config.scheduler_config.max_num_seqs, builder.max_cudagraph_size or 0),
        most_row_blocks=-(-max(config.model_config.max_model_len, checked.metadata.max_seq_len) // builder.block_size),
        window=window_of(attention),
    )
    sms = torch.cuda.get_device_properties(builder.device).multi_processor_count
    like = torch.empty(0, dtype=config.model_config.dtype, device=builder.device)
    return Plan(shape, tuning_for(shape.head_size), _own_tuning(layer), sms, like)


def _own_tuning(layer: Any) -> Tuning | None:
    """The rows' own blocks stay with FlashAttention wherever our kernel has not been timed beside it."""
    attention = self_check.attention_of(layer)
    is_timed = attention.vllm_flash_attn_version == 3 and layer.kv_cache.element_size() == 2
    tuning = OWN_TUNINGS.get(attention.head_size) if is_timed and versions.runs_every_kind_of_model_fast() else None
    return tuning if tuning and attention.num_queries_per_kv <= tuning.tile_queries else None
