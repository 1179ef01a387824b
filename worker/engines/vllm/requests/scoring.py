"""The probability of given tokens, with a request to vLLM for each continuation.

The requests are queued together, so the first computes the context and the others find it in the prefix cache. Each
is forced to generate its continuation's last token, and gives the earlier ones as `prompt_logprobs`. Where vLLM can,
continuations of one token have one request together, which names them in `logprob_token_ids`.
"""

import asyncio
from dataclasses import dataclass
from functools import partial
from typing import Any

from vllm.sampling_params import MAX_LOGPROB_TOKEN_IDS, RequestOutputKind, SamplingParams

from promptmill.errors import RequestError
from promptmill.protocol.bodies import Answer, Body, aborted_answer

from ... import request_checks
from ...scoring import Pair, Score, answer_of, check_pairs
from .. import versions
from ..scheduling import admission, scored_prefixes
from . import continuations
from .prompts import Prompts

# The options of `tokenization_kwargs` that are applied here. With any other, vLLM tokenizes the context by itself.
_OWN_OPTIONS = frozenset({"add_special_tokens", "truncate_prompt_tokens"})
_SHORT_CONTEXT = 128  # tokens


@dataclass
class Scored:
    """A request whose tokens are known."""

    body: Body
    prompt: Any  # the engine's input for the context, with any media and its cache salt
    pairs: list[Pair]
    checked: list[Pair | RequestError]
    can_read_cache: bool

    async def run(self, llm: Any, name: str, lora: Any) -> Answer:
        """Score every continuation that has passed its checks."""

        async def generate(part: str, token_ids: list[int], params: Any) -> Any:
            outputs = llm.generate(
                self.prompt | {"prompt_token_ids": token_ids}, params, f"{name}-{part}", lora_request=lora
            )
            return [output async for output in outputs][-1]

        good = {number: pair for number, pair in enumerate(self.checked) if isinstance(pair, Pair)}
        groups = _group_by_request(good)
        requests = []
        # `prompt_logprobs` makes the logits of every token that is computed, which for a long context takes gigabytes.
        # So a request without them computes the context.
        long = [pair for pair in good.values() if len(pair.tokens) > 1 and len(pair.context) > _SHORT_CONTEXT]
        if long and self.can_read_cache:
            requests.append(
                generate("context", long[0].context, self._params([Pair(long[0].context, long[0].tokens[:1])]))
            )
        for numbers in groups:
            pairs = [good[number] for number in numbers]
            requests.append(generate(str(numbers[0]), pairs[0].context + pairs[0].tokens[:-1], self._params(pairs)))
        outputs = await asyncio.gather(*requests)
        if any(output.outputs[0].finish_reason == "abort" for output in outputs):
            return aborted_answer()
        scores = list[Any](self.checked)
        for numbers, output in zip(groups, outputs[len(outputs) - len(groups) :], strict=True):
            for number in numbers:
                scores[number] = _score_of(good[number], output)
        answer = answer_of(self.body, self.pairs, scores)
        answer["cached_tokens"] = min((output.num_cached_tokens or 0 for output in outputs), default=0)
        return answer

    def _params(self, pairs: list[Pair]) -> Any:
        """For the one request of these pairs. Its logprobs include the likeliest token's, which decides `is_greedy`."""
        pair = pairs[0]
        values: dict[str, Any] = {"allowed_token_ids": pair.tokens[-1:], "logprobs": 1}
        if len(pairs) > 1:
            values = {"logprob_token_ids": sorted({each.tokens[0] for each in pairs})}
        if len(pair.tokens) > 1:
            values |= {"prompt_logprobs": 1, "skip_reading_prefix_cache": not self.can_read_cache}
            if versions.scores_cached_prompts():
                values["prompt_logprob_start"] = len(pair.context) - 1
            else:
                values["extra_args"] = {scored_prefixes.CONTEXT_TOKENS: len(pair.context)}
        return SamplingParams(
            temperature=0, max_tokens=1, detokenize=False, output_kind=RequestOutputKind.FINAL_ONLY, **values
        )


class Scoring:
    """Prepares the requests of `loglikelihood` and `choose`. The methods block."""

    def __init__(self, llm: Any, prompts: Prompts) -> None:
        self._prompts, self._model = prompts, llm.model_config
        self._can_read_cache = versions.scores_cached_prompts() or admission.is_chosen(llm.vllm_config)

    def check_model(self, task: str) -> None:
        """Refuse the task on an engine that would give other numbers than probabilities."""
        model = self._model
        if model.runner_type != "generate" or model.is_encoder_decoder:
            raise RequestError(f"{task} needs a decoder-only model that generates", "unsupported")
        if model.logprobs_mode != "raw_logprobs":
            raise RequestError(f"{task} needs vLLM's default --logprobs-mode, raw_logprobs", "unsupported")

    def prepare(self, body: Body) -> Scored:
        """For a request that has no media."""
        options = body.tokenization or {}
        text = self._prompts.chat_as_text(body) if body.messages else body.prompt
        if body.prompt_token_ids is not None or text is None or options.keys() - _OWN_OPTIONS:
            return self.after(body, self._prompts.render(body, {}))
        special = options.get("add_special_tokens", False if body.messages else None)
        most_chars, asked = self._prompts.most_chars(), options.get("truncate_prompt_tokens")
        if not asked and len(text) > most_chars:
            raise RequestError(f"the context has {len(text):,} characters, and cannot fit", "context_length_exceeded")
        split = continuations.split_choices if body.task == "choose" else continuations.split_continuations
        pairs = split(partial(self._prompts.encode, special=special), text[-most_chars:], self._given(body))
        pairs = self._truncated(pairs, asked) if asked else pairs
        request_checks.room_after(len(pairs[0].context), self._model.max_model_len)
        context = Body(prompt_token_ids=pairs[0].context, cache_salt=body.cache_salt, params=b"")
        return self._scored(body, self._prompts.render(context, {}), pairs)

    def after(self, body: Body, prompt: Any) -> Scored:
        """For a context that vLLM has rendered. Each continuation is then tokenized by itself."""
        context, encode = prompt["prompt_token_ids"], partial(self._prompts.encode, special=False)
        request_checks.room_after(len(context), self._model.max_model_len)
        pairs = [Pair(context, encode([each])[0] if isinstance(each, str) else each) for each in self._given(body)]
        asked = (body.tokenization or {}).get("truncate_prompt_tokens")
        return self._scored(
            body, prompt, self._truncated(pairs, asked) if asked and prompt["type"] == "token" else pairs
        )

    def _given(self, body: Body) -> list[str | list[int]]:
        """A text that cannot fit is cut before it is tokenized, to a length that still cannot."""
        given = body.continuations or ()
        return [each[: self._prompts.most_chars() + 1] if isinstance(each, str) else each for each in given]

    def _truncated(self, pairs: list[Pair], asked: Any) -> list[Pair]:
        longest = max(len(pair.tokens) for pair in pairs)
        length = request_checks.truncation_length(asked, longest, self._model.max_model_len)
        if not (isinstance(length, int) and length > 0):
            raise RequestError("truncate_prompt_tokens: give a number of tokens, or -1 for as many as fit")
        return [pair._replace(context=pair.context[-length:]) for pair in pairs]

    def _scored(self, body: Body, prompt: Any, pairs: list[Pair]) -> Scored:
        checked = check_pairs(body, pairs, self._model.get_vocab_size(), self._model.max_model_len)
        return Scored(body, prompt, pairs, checked, self._can_read_cache)


def _group_by_request(pairs: dict[int, Pair]) -> list[list[int]]:
    """The numbers of the pairs that each request scores."""
    single = [number for number, pair in pairs.items() if len(pair.tokens) == 1]
    # A continuation that changes the context's last token has a context of its own.
    together = [number for number in single if pairs[number].context == pairs[single[0]].context]
    if not versions.scores_many_tokens_at_once():
        together = []
    most = MAX_LOGPROB_TOKEN_IDS
    groups = [together[start : start + most] for start in range(0, len(together), most)]
    return groups + [[number] for number in sorted(pairs.keys() - together)]


def _score_of(pair: Pair, output: Any) -> Score:
    """vLLM has no numbers, or arbitrary ones, for the tokens that it found in the cache. Only the last are read."""
    earlier = len(pair.tokens) - 1
    positions = [*(output.prompt_logprobs[-earlier:] if earlier else ()), *(output.outputs[0].logprobs or ())]
    is_whole = len(positions) == len(pair.tokens) and (output.num_cached_tokens or 0) < len(pair.context)
    if not (is_whole and all(token in (top or ()) for token, top in zip(pair.tokens, positions, strict=True))):
        raise RequestError("the engine gave no logprob for some of the tokens", "engine_error")
    logprobs = [top[token].logprob for token, top in zip(pair.tokens, positions, strict=True)]
    highest = [max(each.logprob for each in top.values()) for top in positions]
    return Score(sum(logprobs), logprobs == highest)
