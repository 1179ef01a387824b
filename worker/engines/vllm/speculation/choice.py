"""Whether an engine drafts, with what, and the options of vLLM that this takes."""

from typing import Any

from vllm import envs
from vllm.config import CacheConfig, SpeculativeConfig

from ... import EngineSpec
from .. import versions, weight_files
from ..failure_causes import in_brief
from ..scheduling import admission
from ..shared_attention.suitability import VLLMS_RANK
from ..startup import memory
from .draft_count import MOST_DRAFTS, MOST_ROWS

HEAD, NGRAMS, USERS = "draft_head", "ngrams", "speculative_config"  # as `model_info` names them


def choose(spec: EngineSpec, own: Any, *, replays_states: bool) -> tuple[str | None, str | None]:
    """What drafts for an engine with vLLM's `own` configuration, or else why nothing of ours does."""
    if objection := _objection(spec, own, replays_states=replays_states):
        return None, objection
    if _can_run_head(own):  # It guesses better than any text.
        return HEAD, None
    if own.model_config.is_hybrid or own.model_config.is_attention_free:
        # Its steps read little, so there is little to gain, and room for drafts takes a tenth of its cache.
        return None, "the model has recurrent layers and no draft head"
    return NGRAMS, None


def _objection(spec: EngineSpec, own: Any, *, replays_states: bool) -> str | None:
    if own.speculative_config:
        return "--speculative-config was given"
    if not spec.speculates:
        return "speculation is off"
    if own.device_config.device_type != "cuda" or not versions.runs_every_kind_of_model_fast():
        return "speculation needs a GPU and vLLM 0.36"
    from .ngram_table import LARGEST_VOCABULARY  # Triton's kernels need the newer version too.

    model, parallel = own.model_config, own.parallel_config
    is_divided_otherwise = parallel.world_size_across_dp > parallel.tensor_parallel_size
    objections = {
        "the model does not generate": model.runner_type != "generate",
        "the model does not generate token by token": model.is_encoder_decoder or model.is_diffusion,
        "the model's vocabulary is too large": model.get_vocab_size() > LARGEST_VOCABULARY,
        "each draft would need a recurrent state of its own": (model.is_hybrid or model.is_attention_free)
        and not replays_states,
        "a step has fewer than three rows": own.scheduler_config.max_num_seqs < 3,
        "a step has too few tokens for every row's drafts": own.lora_config
        and own.scheduler_config.max_num_batched_tokens < (1 + MOST_DRAFTS) * own.scheduler_config.max_num_seqs,
        "some layers skip the prompt": own.cache_config.kv_sharing_fast_prefill,
        "the model is so small that side workers gain more": memory.has_side_workers(own, spec.placement),
        "the options say how rows are scheduled": not (admission.suits(own) and own.scheduler_config.async_scheduling),
        "another worker class was chosen": parallel.worker_cls != VLLMS_RANK,
        "the engine is divided in other ways than by tensors": is_divided_otherwise
        or parallel.decode_context_parallel_size > 1
        or parallel.use_ubatching
        or parallel.enable_batch_sharded_sampling,
        "tokens are sampled in a way of the user's": model.logits_processors or own.watermark_config,
        "VLLM_BATCH_INVARIANT is set": envs.VLLM_BATCH_INVARIANT,
    }
    return next((reason for reason, holds in objections.items() if holds), None)


def _can_run_head(own: Any) -> bool:
    if not weight_files.has_draft_head(own):
        return False
    target = {"target_model_config": own.model_config, "target_parallel_config": own.parallel_config}
    try:
        SpeculativeConfig(**_head_options(own), num_speculative_tokens=MOST_DRAFTS, **target)
    except (ValueError, NotImplementedError) as error:
        print(f"The model's draft head is not used: {in_brief(error)}")
        return False
    return True


def _head_options(own: Any) -> dict[str, Any]:
    """vLLM would take the head from the main branch, whichever revision the model has."""
    model = own.model_config
    return {"method": "mtp", "revision": versions.commit_of(model.revision), "code_revision": model.code_revision}


def options_for(source: str, arguments: Any, own: Any) -> dict[str, Any]:
    """What to change in the engine's `arguments`."""
    from .scheduler import METHOD

    drafting = {
        **(_head_options(own) if source == HEAD else {"method": METHOD}),
        "num_speculative_tokens": MOST_DRAFTS,
        "num_speculative_tokens_per_batch_size": _counts_with_graphs(own.scheduler_config.max_num_seqs),
    }
    changes: dict[str, Any] = {"speculative_config": drafting}
    if arguments.per_request_spec_decode_metrics == "none":
        changes["per_request_spec_decode_metrics"] = "summary"
    if own.model_config.is_hybrid and arguments.replayssm_buffer_len == CacheConfig.replayssm_buffer_len:
        # vLLM would lengthen each state's ring by a step's tokens, and the larger blocks would hold a tenth fewer rows.
        changes["replayssm_buffer_len"] = arguments.replayssm_buffer_len - (1 + MOST_DRAFTS)
    return changes


def _counts_with_graphs(sequences: int) -> list[tuple[int, int, int]]:
    """vLLM's table of the first rows, the last rows and their count of drafts.

    Our scheduler chooses the counts instead. But vLLM captures graphs only for those in the table, each up to its last
    rows, so every count has to be in it.
    """
    last_with_one = min(MOST_ROWS[1], sequences - 1)
    last_with_most = min(MOST_ROWS[MOST_DRAFTS], last_with_one - 1)
    return [(1, last_with_most, MOST_DRAFTS), (last_with_most + 1, last_with_one, 1), (last_with_one + 1, sequences, 0)]


def give_scheduler(config: Any) -> None:
    """Call it with the configuration that was made of `options_for`."""
    from .scheduler import DraftingScheduler

    config.scheduler_config.scheduler_cls = DraftingScheduler
