"""Adds to the samples that a client has kept: new ones, and the rest of those that `max_tokens` had cut off.

The core gets a cut sample's tokens as the end of its prompt. vLLM's detokenizer gets them as the start of its answer,
so a character or a stop string that spans the cut comes out as it would have without one.
"""

import asyncio
import copy
import random
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from typing import Any

import msgspec

from promptmill.protocol.bodies import Answer, Completion
from promptmill.protocol.kept_samples import KeptSamples

from ...top_ups import TopUp
from .request_preparer import Prepared

# With any of these, the core treats the tokens of an answer in another way than those of a prompt.
_KNOW_THE_ANSWER = (
    *("structured_outputs", "presence_penalty", "frequency_penalty", "bad_words", "repetition_detection"),
    *("extra_args", "trace_decode_token_ids", "watermarking"),
)
# Set by the task that continues a sample: its tokens so far, and the request's own `min_tokens`.
_continuing: ContextVar[tuple[list[int], int] | None] = ContextVar("continuing", default=None)

Generate = Callable[[Prepared], Awaitable[Answer]]


class TopUps:
    """Make it last, since it has to stand in front of anything else that watches a sample's detokenizer."""

    def __init__(self, llm: Any) -> None:
        self._has_own_processors = bool(llm.model_config.logits_processors)
        self._max_model_len = llm.model_config.max_model_len
        self._output_processor, self._add_request = llm.output_processor, llm.output_processor.add_request
        llm.output_processor.add_request = self._add_sample

    async def run(self, kept: KeptSamples, prepared: Prepared, generate: Generate) -> Answer:
        """The whole answer to a request that has kept samples."""
        params = prepared.params
        top_up = TopUp(kept, params.n, can_continue=self._can_continue(kept, prepared))
        work: list[Awaitable[Answer]] = [
            _continued(sample, number, prepared, generate) for number, sample in top_up.cut.items()
        ]
        if top_up.new:
            # vLLM draws sample `i` with `seed + i`, so these are the ones that the whole request would have had.
            seed = None if params.seed is None else params.seed + top_up.new.start
            work.append(generate(prepared._replace(params=_changed(params, n=len(top_up.new), seed=seed))))
        tasks = [asyncio.ensure_future(each) for each in work]
        try:
            return top_up.answer(await asyncio.gather(*tasks))
        finally:
            for task in tasks:
                task.cancel()

    def _can_continue(self, kept: KeptSamples, prepared: Prepared) -> bool:
        params = prepared.params
        if self._has_own_processors or "decoder_prompt" in prepared.prompt:
            return False
        prompt_tokens = len(prepared.prompt["prompt_token_ids"])
        if prompt_tokens != kept.prompt_tokens:  # It is truncated to the room that the answer leaves.
            return False
        has_budget = getattr(params, "thinking_token_budget", None) is not None
        # Without a limit of its own, a request may have a lower one from the model's generation config.
        fills_the_context = prompt_tokens + params.max_tokens >= self._max_model_len
        is_raised = fills_the_context or params.max_tokens >= (kept.cut_at or 0)
        return is_raised and not (has_budget or any(getattr(params, name, None) for name in _KNOW_THE_ANSWER))

    def _add_sample(self, request: Any, *args: Any, **options: Any) -> None:
        if (continuing := _continuing.get()) is None:
            self._add_request(request, *args, **options)
            return
        tokens, min_tokens = continuing
        prompt = request.prompt_token_ids[: -len(tokens)]
        params = _changed(request.sampling_params, min_tokens=min_tokens)
        self._add_request(
            msgspec.structs.replace(request, prompt_token_ids=prompt, sampling_params=params), *args, **options
        )
        detokenizer = self._output_processor.request_states[request.request_id].detokenizer
        for token in tokens:
            detokenizer.update([token], False)


async def _continued(sample: Completion, number: int, prepared: Prepared, generate: Generate) -> Answer:
    tokens, params = sample["token_ids"], prepared.params
    if len(tokens) >= params.max_tokens:  # The context has no more room.
        return Answer(outputs=[sample])
    # The sample's own seed would repeat the draws that chose its first tokens.
    seed = None if params.seed is None else random.Random(f"{params.seed + number} {len(tokens)}").getrandbits(62)
    rest = _changed(params, n=1, seed=seed, max_tokens=params.max_tokens - len(tokens), min_tokens=0)
    prompt = prepared.prompt | {"prompt_token_ids": [*prepared.prompt["prompt_token_ids"], *tokens]}
    _continuing.set((tokens, params.min_tokens))
    answer = await generate(prepared._replace(prompt=prompt, params=rest))
    for whole in answer.get("outputs", ()):
        if "logprobs" in whole:
            whole["logprobs"] = sample.get("logprobs", []) + whole["logprobs"]
            whole["cumulative_logprob"] = (sample.get("cumulative_logprob") or 0) + (whole["cumulative_logprob"] or 0)
    return answer


def _changed(params: Any, **values: Any) -> Any:
    changed = copy.copy(params)
    for name, value in values.items():
        setattr(changed, name, value)
    return changed
