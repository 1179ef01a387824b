"""What has moved between the versions of vLLM that we support. Importing this does not import vLLM."""

import inspect
import re
from argparse import Namespace
from typing import Any

OLDEST, NEWEST = (0, 26), (0, 36)


def warning_about(build: str) -> str | None:
    """What to tell someone who has this build, such as "vllm 0.37.0", if we do not know its version."""
    found = re.search(r" (\d+)\.(\d+)", build)
    if found is None or OLDEST <= (int(found[1]), int(found[2])) <= NEWEST:
        return None
    return (
        f"{build} is installed, and this promptmill knows vLLM {OLDEST[0]}.{OLDEST[1]} to {NEWEST[0]}.{NEWEST[1]}. "
        "It goes on; if the engine fails, install one of those, or upgrade promptmill."
    )


def stop_token_statistics(llm: Any) -> None:
    """The core goes on reporting each step. This only stops the bookkeeping for each token."""
    switch = "collect_stats" if hasattr(llm, "collect_stats") else "log_stats"  # The first is its name from 0.35.
    setattr(llm, switch, False)
    setattr(llm.output_processor, switch, False)


def late_chunking_params(values: Any) -> Any:
    """vLLM's object for this dict. It is new in 0.33."""
    from vllm.pooling_params import LateChunkingParams

    return LateChunkingParams(**values)


def leaves_no_memory_spare() -> bool:
    """Whether the cache takes all of a GPU but what a step needed while warming up, as it does from 0.34."""
    return _is_at_least(0, 34)


def load_chat_template(template: str | None) -> str | None:
    if template is None:
        return None
    try:
        from vllm.renderers.chat_utils import load_chat_template as load
    except ImportError:  # 0.26
        from vllm.entrypoints.chat_utils import load_chat_template as load
    loaded: str | None = load(template)
    return loaded


def server_builders() -> tuple[Any, Any]:
    """`build_app` and `init_app_state`."""
    try:
        from vllm.entrypoints.launchers.api_server.app_state import init_app_state
        from vllm.entrypoints.launchers.app import build_app
    except ImportError:  # 0.26
        from vllm.entrypoints.openai.api_server import build_app, init_app_state
    return build_app, init_app_state


def tool_parser_options(server: Namespace) -> dict[str, Any]:
    """The server's options that `ParserManager.get_parser` takes. 0.26 has none."""
    return {"tool_strict_level": server.tool_strict_level} if hasattr(server, "tool_strict_level") else {}


def grammar_covers_reasoning(request: Any) -> bool:
    """Whether a parser gave this chat request a grammar that holds from the first token, as Mistral's does."""
    # The second is its name in 0.26.
    return any(getattr(request, name, False) for name in ("_grammar_from_parser", "_grammar_from_tool_parser"))


def scores_cached_prompts() -> bool:
    """Whether `prompt_logprobs` can be trusted for a request that reads the prefix cache, as it can from 0.35."""
    return _is_at_least(0, 35)


def _is_at_least(*release: int) -> bool:
    """For a change that shows in no name."""
    from vllm.version import __version_tuple__

    return bool(__version_tuple__[:2] >= release)


def runs_every_kind_of_model_fast() -> bool:
    """Whether our speed-ups for windowed, hybrid and mixture-of-experts models apply. They were built on 0.36."""
    return _is_at_least(0, 36)


def scores_many_tokens_at_once() -> bool:
    """Whether `logprob_token_ids` is safe. It spoils other rows' logprobs on the first model runner, gone in 0.34."""
    return _is_at_least(0, 34)


def graph_options(sizes: list[int], sequences: int, prefill_sizes: list[int]) -> dict[str, list[int]]:
    """The options that ask for CUDA graphs of these sizes. From 0.34, steps that only decode have their own."""
    from vllm.config import CompilationConfig

    if not hasattr(CompilationConfig, "decode_cudagraph_capture_request_sizes"):
        return {"cudagraph_capture_sizes": sizes}
    decode_sizes = sorted({min(size, sequences) for size in sizes})
    return {
        "prefill_cudagraph_capture_token_sizes": prefill_sizes,
        "decode_cudagraph_capture_request_sizes": decode_sizes,
    }


def commit_of(revision: str | None) -> str | None:
    """Newer versions keep the commit that a branch stood at, in a string that still reads as the branch's name."""
    return getattr(revision, "resolved", revision)


def give_prompt_to(parser: Any, token_ids: list[int]) -> None:
    """From 0.33, a parser learns from the prompt whether the answer begins inside the reasoning."""
    if hasattr(parser, "set_prompt_token_ids"):
        parser.set_prompt_token_ids(token_ids)


def masks_rows_without_adapter() -> bool:
    """Whether LoRA on a CPU leaves alone the rows that have no adapter, as it does from 0.33."""
    return _is_at_least(0, 33)


def embeddings_without_lora(manager: Any) -> set[str]:
    """The layers whose adapters a rank ignores for want of `--enable-lora-embedding-modules`, which 0.35 added."""
    return set(getattr(manager, "disabled_embedding_modules", ()))


def whole_layers(adapter: Any) -> int:
    """How many layers an adapter replaces, such as a classifier's head. In 0.26 it cannot."""
    return len(getattr(adapter, "modules_to_save", None) or ())


def switch_for_statistics(manager: type) -> str:
    """The argument of `CoreEngineProcManager` that has a core report its steps. 0.35 has renamed it."""
    return "collect_stats" if "collect_stats" in inspect.signature(manager).parameters else "log_stats"


def utilization_of_a_fixed_cache(cache: Any) -> float:
    """The share of a GPU that the user allows. From 0.34 it is None unless given, and depends on the kind of cache."""
    return float(cache.gpu_memory_utilization or cache.DEFAULT_GPU_MEMORY_UTILIZATION)


def fix_the_cache(cache: Any) -> None:
    """Turn off the extensible cache, which from 0.34 is the default, and takes what it finds free on the GPU."""
    if hasattr(cache, "enable_extensible_kv_cache"):
        cache.enable_extensible_kv_cache = False


def keeps_named_branches(config: Any) -> bool:
    """Whether we may tell the cache which windows and states to keep. That was built on 0.36, and on a CPU's 0.32."""
    is_cpu_build = config.device_config.device_type == "cpu" and _is_at_least(0, 32) and not _is_at_least(0, 33)
    return is_cpu_build or _is_at_least(0, 36)


def save_states_only_at_chunk_ends() -> None:
    """Before 0.35, Mamba 2 promises states from inside a chunk, which its kernel for a CPU cannot give."""
    from vllm.model_executor.layers.mamba.abstract import MambaBase
    from vllm.model_executor.layers.mamba.mamba_mixer2 import MambaMixer2

    if not _is_at_least(0, 35):
        MambaMixer2.get_kv_cache_spec = MambaBase.get_kv_cache_spec


def shares_its_window(manager: Any) -> bool:
    """Whether other rows may read this manager's windows at once. In 0.36, a few models' managers forbid it."""
    if not hasattr(manager, "same_step_hits"):
        return bool(manager.kv_cache_spec.prefix_cacheable)
    is_plain = type(manager).__name__ == "SlidingWindowManager"
    return bool(is_plain and manager.same_step_hits and manager.prefix_cacheable(manager.manager_config))


def is_written_in_this_step(cache_manager: Any, blocks: Any, tokens: int) -> bool:
    """Whether a cache hit cannot be used before the next step. 0.32 does not say, and just ends its admissions."""
    ask = getattr(cache_manager.coordinator, "has_unmaterialized_hit", None)
    return bool(ask and ask(blocks.blocks, tokens))


def hold_one_state_a_row(manager: Any) -> None:
    """In 0.36, a row also holds on to the state at its answer's last full block. We leave that one in the cache."""
    if hasattr(manager, "keep_decode_resume_state"):
        manager.keep_decode_resume_state = False


def stop_inside_blocks(scheduler: Any) -> bool:
    """Whether states are kept at branches inside a block. 0.32 heeds that option only with drafts, so we set it."""
    is_asked_for = scheduler.cache_config.enable_mamba_shared_prefix_checkpoint and scheduler.mamba_partial_cache_hit
    if is_asked_for and not (_is_at_least(0, 36) or scheduler.vllm_config.speculative_config):
        scheduler.mamba_shared_prefix_checkpoint = True
        for manager in scheduler.kv_cache_manager.coordinator.single_type_managers:
            manager.shared_prefix_checkpoint = True
    return bool(scheduler.mamba_shared_prefix_checkpoint)
