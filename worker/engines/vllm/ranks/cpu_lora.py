"""Mends two faults of vLLM's LoRA on a CPU, by which a row meets the adapter of another. It runs in the rank."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from vllm.lora.layers import LogitsProcessorWithLoRA
from vllm.lora.ops.torch_ops import lora_ops
from vllm.lora.punica_wrapper import punica_cpu

from .. import versions


def mask_rows_without_adapter() -> None:
    """Their slot is -1, which picks the adapter in the last slot. Every adapter ends in an expansion."""
    if versions.masks_rows_without_adapter():
        return
    for name in ("bgmv_expand", "bgmv_expand_slice"):
        masked = _masked(getattr(lora_ops, name))
        setattr(lora_ops, name, masked)
        setattr(punica_cpu, name, masked)


def _masked(expand: Any) -> Any:
    def masked(inputs: Any, weights: Any, outputs: Any, slots: Any, *more: Any, **options: Any) -> None:
        expand(inputs.masked_fill(slots[:, None] < 0, 0), weights, outputs, slots, *more, **options)

    return masked


def score_prompts_singly(runner: Any) -> None:
    """Compute each request's `prompt_logprobs` with that request's adapter.

    The adapter of `lm_head` has one slot for each request in the step, and is given a row for each token of one
    prompt. With several requests in the step, that kills the engine. A single slot is applied to all rows.
    """
    heads = [layer for layer in runner.get_model().modules() if isinstance(layer, LogitsProcessorWithLoRA)]
    score = getattr(runner, "_get_prompt_logprobs_dict", None)
    if not (heads and score):  # only the first model runner has this method
        return
    wrapper = heads[0].punica_wrapper

    def score_singly(hidden_states: Any, scheduled_tokens: dict[str, int]) -> dict[str, Any]:
        results: dict[str, Any] = {}
        for request_id in runner.num_prompt_logprobs.keys() & scheduled_tokens.keys():
            first_token = runner.query_start_loc.np[runner.input_batch.req_id_to_index[request_id]]
            with _one_head_slot(wrapper, int(wrapper.token_lora_indices[first_token])):
                results |= score(hidden_states, {request_id: scheduled_tokens[request_id]})
        return results

    runner._get_prompt_logprobs_dict = score_singly  # noqa: SLF001


@contextmanager
def _one_head_slot(wrapper: Any, slot: int) -> Iterator[None]:
    """The step's own slots are put back, since vLLM keeps them for a next step that is alike."""
    before = wrapper.indices_len[1], int(wrapper.sampler_indices[0])
    wrapper.indices_len[1], wrapper.sampler_indices[0] = 1, slot
    yield
    wrapper.indices_len[1], wrapper.sampler_indices[0] = before
