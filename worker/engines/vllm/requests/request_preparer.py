"""From requests to what vLLM takes: checked parameters, and a prompt that fits the context."""

import copy
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

import msgspec
from vllm import sampling_params as sampling

from promptmill.errors import RequestError
from promptmill.protocol.bodies import SCORING_TASKS, Body

from ... import request_checks
from .. import versions
from ..failure_causes import in_brief
from ..options import Options
from .parsers import ChatParser, Parsers, RawParser
from .pooling import Pooled, Pooling
from .prompts import Prompts, has_media
from .scoring import Scored, Scoring

_VLLM_FIELDS = {name for name in sampling.SamplingParams.__struct_fields__ if not name.startswith("_")}


class Prepared(NamedTuple):
    """A request to generate, as `AsyncLLM.generate` takes it."""

    prompt: Any
    params: Any
    parser: ChatParser | RawParser | None
    parser_arguments: dict[str, Any]  # for the core's own reasoning parser


class Unrendered(NamedTuple):
    """A request that has media. A task of its own renders its prompt later, and gives that to `finish`."""

    finish: Callable[[Any], Prepared | Scored]


Ready = Prepared | Unrendered | Pooled | Scored


class RequestPreparer:
    def __init__(self, llm: Any, options: Options) -> None:
        self.prompts = Prompts(llm, options)
        self._parsers = Parsers(llm, options)
        if self._parsers.thinking:
            self._parsers.thinking.install()
        self._pooling = Pooling(llm, self.prompts.chat_template)
        self._scoring = Scoring(llm, self.prompts)
        self._model = llm.model_config
        self._caches_prefixes = llm.vllm_config.cache_config.enable_prefix_caching
        self._vocab_size = self._model.get_vocab_size()
        self.default_params: dict[str, Any] = self._model.get_diff_sampling_param()
        self._shared_params = lru_cache(maxsize=1024)(self._build_params)

    def know_tasks(self, supported_tasks: tuple[str, ...]) -> None:
        self._pooling.supported_tasks = supported_tasks

    def prepare(self, bodies: Sequence[Body]) -> list[Ready | RequestError | None]:
        """Runs off the worker's loop. An OpenAI body needs nothing here."""
        tokenized = self.prompts.tokenize(bodies)
        prepared: list[Ready | RequestError | None] = []
        for position, body in enumerate(bodies):
            try:
                prepared.append(None if body.task == "http" else self._prepare(body, tokenized.get(position, {})))
            except Exception as error:  # a chat template or a tokenizer may raise anything
                prepared.append(as_request_error(error))
        return prepared

    async def render(self, body: Body, unrendered: Unrendered) -> Prepared | Scored:
        """Fetch and process a request's media. Meanwhile the other requests go on."""
        try:
            return unrendered.finish(await self.prompts.render_with_media(body))
        except Exception as error:  # as may a download or a decoder
            raise as_request_error(error) from None

    def _prepare(self, body: Body, tokenized: dict[str, Any]) -> Ready:
        if body.prompt_token_ids is not None:
            request_checks.check_token_ids("prompt_token_ids", body.prompt_token_ids, self._vocab_size)
        for sample in body.kept.samples if body.kept else ():
            request_checks.check_token_ids("kept samples", sample.token_ids, self._vocab_size)
        if body.task in SCORING_TASKS:
            self._scoring.check_model(body.task)
            return Unrendered(partial(self._scoring.after, body)) if has_media(body) else self._scoring.prepare(body)
        if body.task != "generate":
            return self._pooling.prepare(body, self.prompts.for_pooling(body))
        params = self._shared_params(body.params, body.model_defaults)
        # vLLM rewrites a structured request's constraint as it checks it.
        params = copy.deepcopy(params) if params.structured_outputs else copy.copy(params)
        if body.tokenization and (asked := body.tokenization.get("truncate_prompt_tokens")):
            length = request_checks.truncation_length(asked, params.max_tokens, self._model.max_model_len)
            body.tokenization["truncate_prompt_tokens"] = length
        token_ids = tokenized.get("prompt_token_ids", body.prompt_token_ids)
        if token_ids is not None and not body.tokenization:
            request_checks.room_after(len(token_ids), self._model.max_model_len)
        if params.seed is None and body.seed is not None and params.temperature > 0:
            params.seed = body.seed
        if body.stream:
            params.output_kind = sampling.RequestOutputKind.DELTA
        parser = self._parsers.for_chat(self.prompts.template_kwargs(body), params) if body.messages else None
        if parser:
            parser.adjust(params)
        finish = partial(self._with_prompt, params, parser)
        return Unrendered(finish) if has_media(body) else finish(self.prompts.render(body, tokenized))

    def _with_prompt(self, params: Any, parser: ChatParser | None, prompt: Any) -> Prepared:
        token_ids = prompt.get("decoder_prompt", prompt)["prompt_token_ids"]
        room = request_checks.room_after(len(token_ids), self._model.max_model_len)
        params.max_tokens = min(params.max_tokens or room, room)
        params.min_tokens = min(params.min_tokens, params.max_tokens)
        if parser:
            return Prepared(prompt, params, parser, parser.read_prompt(token_ids))
        return Prepared(prompt, params, self._parsers.for_raw_prompt(token_ids, params), {})

    def _build_params(self, packed: bytes, model_defaults: bool) -> Any:
        values = request_checks.read_params(packed, self._vocab_size, _VLLM_FIELDS)
        if unknown := values.keys() - _VLLM_FIELDS:
            raise RequestError(f"{min(unknown)}: this version of vLLM has no such parameter")
        values = {"max_tokens": None, **(self.default_params if model_defaults else {}), **values}
        if values.get("structured_outputs") is not None:
            values["structured_outputs"] = sampling.StructuredOutputsParams(**values["structured_outputs"])
        if values.get("repetition_detection") is not None:
            values["repetition_detection"] = sampling.RepetitionDetectionParams(**values["repetition_detection"])
        values |= {"output_kind": sampling.RequestOutputKind.FINAL_ONLY, "flat_logprobs": False, "skip_clone": True}
        params = sampling.SamplingParams(**values)
        reads_cache = self._caches_prefixes and not params.skip_reading_prefix_cache
        scored = [name for name in ("prompt_logprobs", "prompt_logprob_token_ids") if values.get(name) is not None]
        if scored and reads_cache and not versions.scores_cached_prompts():
            raise RequestError(
                f"{scored[0]}: leave skip_reading_prefix_cache unset, since this version of vLLM "
                "may return arbitrary numbers for the tokens that it finds in the cache"
            )
        # A value that the core cannot decode would kill its input thread, and hang the engine.
        # One field becomes an array, which only vLLM's own decoder knows, when vLLM checks it.
        plain = {name: value for name, value in values.items() if name != "prompt_logprob_token_ids"}
        msgspec.msgpack.decode(msgspec.msgpack.encode(sampling.SamplingParams(**plain)), type=sampling.SamplingParams)
        return params


def as_request_error(error: BaseException) -> RequestError:
    if isinstance(error, RequestError):
        return error
    message = in_brief(error)
    too_long = "maximum context length" in message or "maximum model length" in message
    return RequestError(message, "context_length_exceeded" if too_long else None)
