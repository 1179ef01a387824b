"""From requests to what vLLM takes: checked parameters, and prompts rendered as `vllm.LLM` renders them."""

import copy
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import msgspec
from vllm import sampling_params as sampling
from vllm.renderers import ChatParams, merge_kwargs
from vllm.renderers.inputs.preprocess import parse_model_prompt
from vllm.utils.mistral import is_mistral_tokenizer

from promptmill.errors import RequestError
from promptmill.protocol.bodies import Body
from promptmill.protocol.media import with_media

from .. import checks
from .causes import in_brief
from .options import Options
from .parsers import Parse, Parsers
from .pooling import Pooled, Pooling
from .versions import load_chat_template

_VLLM_FIELDS = {name for name in sampling.SamplingParams.__struct_fields__ if not name.startswith("_")}


class Prepared(NamedTuple):
    prompt: Any
    params: Any
    parse: Parse | None = None


class Intake:
    def __init__(self, llm: Any, options: Options) -> None:
        self._options = options
        self._chat_template = load_chat_template(options.chat_template)
        self._parsers = Parsers(llm, options)
        self._pooling = Pooling(llm, self._chat_template)
        self._renderer, self._model = llm.renderer, llm.model_config
        self._vocab_size = self._model.get_vocab_size()
        self.default_params: dict[str, Any] = self._model.get_diff_sampling_param()
        self._shared_params = lru_cache(maxsize=1024)(self._build_params)
        tokenizer, plain = self._renderer.tokenizer, self._renderer.default_cmpl_tok_params
        self._can_batch = (
            getattr(tokenizer, "is_fast", False)
            and not (plain.do_lower_case or self._model.is_multimodal_model or self._model.is_encoder_decoder)
            and not is_mistral_tokenizer(tokenizer)
        )
        # A longer text cannot fit. It is left to vLLM, which refuses it without tokenizing it.
        self._most_chars = self._model.max_model_len * tokenizer.max_chars_per_token if self._can_batch else 0

    def know_tasks(self, supported_tasks: tuple[str, ...]) -> None:
        self._pooling.supported_tasks = supported_tasks

    def has_chat_template(self) -> bool:
        tokenizer = self._renderer.tokenizer
        return bool(self._chat_template or getattr(tokenizer, "chat_template", None)) or is_mistral_tokenizer(tokenizer)

    def prepare(self, bodies: Sequence[Body]) -> list[Prepared | Pooled | RequestError | None]:
        """Runs off the worker's loop. An OpenAI body needs nothing here."""
        token_ids = self._tokenize(bodies)
        prepared: list[Prepared | Pooled | RequestError | None] = []
        for position, body in enumerate(bodies):
            try:
                prepared.append(None if body.task == "http" else self._prepare(body, token_ids.get(position)))
            except Exception as error:  # a chat template or a tokenizer may raise anything
                prepared.append(as_request_error(error))
        return prepared

    def _tokenize(self, bodies: Sequence[Body]) -> dict[int, list[int]]:
        """Plain texts go to the tokenizer together, which spreads them over cores."""
        texts = {
            position: body.prompt
            for position, body in enumerate(bodies)
            if body.task == "generate"
            and body.prompt
            and len(body.prompt) <= self._most_chars
            and not (body.prompt_token_ids or body.tokenization)
        }
        if not texts:
            return {}
        special = self._renderer.default_cmpl_tok_params.add_special_tokens
        encoded = self._renderer.tokenizer(
            list(texts.values()), add_special_tokens=special, return_attention_mask=False, verbose=False
        )
        return dict(zip(texts, encoded["input_ids"], strict=True))

    def _prepare(self, body: Body, token_ids: list[int] | None) -> Prepared | Pooled:
        if body.prompt_token_ids is not None:
            checks.check_token_ids("prompt_token_ids", body.prompt_token_ids, self._vocab_size)
            token_ids = body.prompt_token_ids
        if body.task != "generate":
            return self._pooling.prepare(
                body, self._chat_as_tokens(body) if body.messages else _prompt_of(body, token_ids)
            )
        params = self._shared_params(body.params, body.model_defaults)
        # vLLM rewrites a structured request's constraint as it checks it.
        params = copy.deepcopy(params) if params.structured_outputs else copy.copy(params)
        if token_ids is not None and not body.tokenization:
            checks.room_after(len(token_ids), self._model.max_model_len)
        prompt = self._render_chat(body) if body.messages else self._render_text(body, token_ids)
        prompt_tokens = len(prompt.get("decoder_prompt", prompt)["prompt_token_ids"])
        room = checks.room_after(prompt_tokens, self._model.max_model_len)
        params.max_tokens = min(params.max_tokens or room, room)
        params.min_tokens = min(params.min_tokens, params.max_tokens)
        if params.seed is None and body.seed is not None and params.temperature > 0:
            params.seed = body.seed
        if body.stream:
            params.output_kind = sampling.RequestOutputKind.DELTA
        return Prepared(prompt, params, self._parsers.for_chat(body, params) if body.messages else None)

    def _render_text(self, body: Body, token_ids: list[int] | None) -> Any:
        prompt = parse_model_prompt(self._model, _prompt_of(body, token_ids))
        tokenize = self._renderer.default_cmpl_tok_params
        if body.tokenization:
            tokenize = tokenize.with_kwargs(**body.tokenization)
        return self._renderer.render_cmpl([prompt], tokenize)[0]

    def _render_chat(self, body: Body) -> Any:
        chat = body.chat or {}
        template_options = {
            "add_generation_prompt": chat.get("add_generation_prompt", True),
            "continue_final_message": chat.get("continue_final_message", False),
            "tools": chat.get("tools"),
            "tokenize": is_mistral_tokenizer(self._renderer.tokenizer),
        }
        params = ChatParams(
            chat_template=chat.get("chat_template", self._chat_template),
            chat_template_content_format=chat.get("chat_template_content_format", "auto"),
            chat_template_kwargs=merge_kwargs(
                self._options.chat_template_kwargs | (chat.get("chat_template_kwargs") or {}), template_options
            ),
            mm_processor_kwargs=chat.get("mm_processor_kwargs"),
        )
        # The template has already written the first token, for a tokenizer that would add one.
        options = {"add_special_tokens": False, **(body.tokenization or {})}
        tokenize = self._renderer.default_chat_tok_params.with_kwargs(**options)
        extras = {"cache_salt": body.cache_salt, "mm_processor_kwargs": chat.get("mm_processor_kwargs")}
        extras = {name: value for name, value in extras.items() if value is not None}
        return self._renderer.render_chat([with_media(body.messages)], params, tokenize, prompt_extras=extras or None)[
            1
        ][0]

    def _chat_as_tokens(self, body: Body) -> dict[str, Any]:
        rendered = self._render_chat(body)
        if rendered["type"] != "token":
            raise RequestError("for a pooling task, give images in multi_modal_data and not in messages", "unsupported")
        return {"prompt_token_ids": rendered["prompt_token_ids"]}

    def _build_params(self, packed: bytes, model_defaults: bool) -> Any:
        values = checks.read_params(packed, self._vocab_size, _VLLM_FIELDS)
        if unknown := values.keys() - _VLLM_FIELDS:
            raise RequestError(f"{min(unknown)}: this version of vLLM has no such parameter")
        values = {"max_tokens": None, **(self.default_params if model_defaults else {}), **values}
        if values.get("structured_outputs") is not None:
            values["structured_outputs"] = sampling.StructuredOutputsParams(**values["structured_outputs"])
        if values.get("repetition_detection") is not None:
            values["repetition_detection"] = sampling.RepetitionDetectionParams(**values["repetition_detection"])
        values |= {"output_kind": sampling.RequestOutputKind.FINAL_ONLY, "flat_logprobs": False, "skip_clone": True}
        params = sampling.SamplingParams(**values)
        # A value that the core cannot decode would kill its input thread, and hang the engine.
        msgspec.msgpack.decode(msgspec.msgpack.encode(params), type=sampling.SamplingParams)
        return params


def _prompt_of(body: Body, token_ids: list[int] | None) -> dict[str, Any]:
    given = {
        "prompt": body.prompt,
        "prompt_token_ids": token_ids,
        "cache_salt": body.cache_salt,
        "multi_modal_data": with_media(body.multi_modal_data),
        "mm_processor_kwargs": (body.chat or {}).get("mm_processor_kwargs"),
    }
    return {name: value for name, value in given.items() if value is not None}


def as_request_error(error: BaseException) -> RequestError:
    if isinstance(error, RequestError):
        return error
    message = in_brief(error)
    too_long = "maximum context length" in message or "maximum model length" in message
    return RequestError(message, "context_length_exceeded" if too_long else None)
