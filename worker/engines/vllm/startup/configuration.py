"""vLLM's configuration for one engine: the user's options, and what promptmill adds to them.

vLLM works many values out from others, and its core does so a second time. So a speed-up that changes one of vLLM's
own options goes into the arguments, and the configuration is made anew. Afterwards only classes and memory are set.
"""

import copy
from dataclasses import dataclass, replace
from typing import Any

from vllm.config import CompilationConfig

from ... import EngineSpec
from ...layer_kinds import count_layers
from .. import options, versions
from ..ranks import adapter_matching
from ..requests import media_cache
from ..scheduling import admission
from ..speculation import choice as speculation
from . import attention_choice, cuda_graphs, memory

MATCH_UNIT = 64  # tokens. The kernels of recurrent layers can save a state on the way at multiples of this.


@dataclass
class Setup:
    """A configuration that is ready to start, and what was decided on the way."""

    config: Any
    is_quick_start: bool = False
    shared_attention_reason: str | None = None
    speculation: str | None = None
    speculation_reason: str | None = None
    side_workers: int = 0
    side_cache_bytes: int | None = None


def vllms_own(given: options.Options) -> Any:
    """The configuration that `LLM` would make of these options. If this fails, no other start can succeed."""
    return options.engine_config(copy.deepcopy(given.engine))


def set_up(spec: EngineSpec, given: options.Options, own: Any) -> Setup:
    """Add to vLLM's `own` configuration what this engine needs, and our speed-ups unless `spec` is without them."""
    if spec.has_speedups:
        setup, placement = _with_speedups(spec, given, own), spec.placement
    else:
        reason = "the engine did not start with promptmill's speed-ups"
        setup = Setup(own, shared_attention_reason=reason, speculation_reason=reason)
        placement = replace(spec.placement, max_side_workers=0)
    if own.speculative_config:
        setup.speculation, setup.speculation_reason = speculation.USERS, None
    adapter_matching.add_to_ranks(setup.config)
    media_cache.halve(setup.config)
    setup.side_workers, setup.side_cache_bytes = memory.fit(setup.config, placement)
    return setup


def _with_speedups(spec: EngineSpec, given: options.Options, own: Any) -> Setup:
    is_quick = spec.quick_start and not given.say_how_to_compile()
    changes = _quick_start(own) if is_quick else _graphs_for_full_batches(given.engine, own)
    if _can_replay_states(spec, own):
        changes["use_replayssm"] = True
    changes |= _states_inside_blocks(spec, own)
    source, objection = speculation.choose(spec, own, replays_states=changes.get("use_replayssm", False))
    if source:
        changes |= speculation.options_for(source, given.engine, own)
    config = options.engine_config(replace(copy.deepcopy(given.engine), **changes)) if changes else own
    admission.choose(config)
    if source:
        speculation.give_scheduler(config)
    return Setup(config, is_quick, attention_choice.choose(config, is_wanted=spec.shared_attention), source, objection)


def _can_replay_states(spec: EngineSpec, own: Any) -> bool:
    """Whether a recurrent layer may keep its last few inputs, and so write its large state only every few steps."""
    is_for_us = versions.runs_every_kind_of_model_fast() and own.device_config.device_type == "cuda"
    if not (is_for_us and own.model_config.supports_replayssm) or "use-replayssm" in spec.options.by_name():
        return False
    parallel = own.parallel_config
    is_divided = parallel.pipeline_parallel_size > 1 or parallel.use_ubatching
    return not (
        is_divided or own.kv_transfer_config or own.speculative_config or own.mamba_config.enable_stochastic_rounding
    )


def _states_inside_blocks(spec: EngineSpec, own: Any) -> dict[str, Any]:
    """A hybrid model's block has 500 tokens or more, and by default rows share only whole blocks."""
    model, cache, drafts = own.model_config, own.cache_config, own.speculative_config
    is_for_us = versions.keeps_named_branches(own) and own.device_config.device_type in ("cuda", "cpu")
    if not (is_for_us and model.is_hybrid and cache.enable_prefix_caching):
        return {}
    if not (admission.suits(own) and admission.may_cut_prompts(own)):
        return {}
    # vLLM refuses the option if any layer has a window, as a draft model's may, or if it does not divide the blocks.
    layers = count_layers(lambda name: getattr(model.hf_text_config, name, None), model.get_total_num_hidden_layers())
    may_have_windows = layers.window or (drafts and drafts.method not in ("mtp", "ngram", "suffix"))
    given = spec.options.by_name()
    has_other_blocks = cache.block_size % MATCH_UNIT or "mamba-block-size" in given
    changes: dict[str, Any] = {"enable_mamba_shared_prefix_checkpoint": True}
    if not (may_have_windows or has_other_blocks or own.parallel_config.decode_context_parallel_size > 1):
        changes["prefix_match_unit"] = MATCH_UNIT
    return {name: value for name, value in changes.items() if name.replace("_", "-") not in given}


def _quick_start(own: Any) -> dict[str, Any]:
    values: dict[str, Any] = dict(cuda_graphs.WITHOUT_COMPILING)
    if sizes := own.compilation_config.cudagraph_capture_sizes:  # A CPU has none.
        few = cuda_graphs.for_a_quick_start(sizes)
        values |= versions.graph_options(few, own.scheduler_config.max_num_seqs, few)
    return {"compilation_config": CompilationConfig(**values)}


def _graphs_for_full_batches(arguments: Any, own: Any) -> dict[str, Any]:
    vllms_sizes, sequences = own.compilation_config.cudagraph_capture_sizes, own.scheduler_config.max_num_seqs
    suits_model = not own.speculative_config if versions.runs_every_kind_of_model_fast() else memory.is_plain(own)
    if not (vllms_sizes and suits_model) or cuda_graphs.are_given(arguments):
        return {}
    sizes = cuda_graphs.for_full_batches(vllms_sizes, sequences)
    if sizes == vllms_sizes:
        return {}
    compilation = copy.deepcopy(arguments.compilation_config)
    for name, value in versions.graph_options(sizes, sequences, cuda_graphs.with_prompts(sizes)).items():
        setattr(compilation, name, value)
    return {"compilation_config": compilation}
