"""Prompts rendered as `vllm.LLM` renders them, but tokenized many at a time, which spreads the work over cores."""

import asyncio
from collections.abc import Mapping, Sequence
from typing import Any

from vllm.renderers import ChatParams, merge_kwargs
from vllm.renderers.inputs.preprocess import parse_model_prompt
from vllm.utils.mistral import is_mistral_tokenizer

from promptmill.errors import RequestError
from promptmill.protocol.bodies import Body
from promptmill.protocol.media import media_urls, with_media

from ..options import Options
from ..versions import load_chat_template

_WITHOUT_SPECIAL_TOKENS = {"add_special_tokens": False}


class Prompts:
    def __init__(self, llm: Any, options: Options) -> None:
        self.chat_template = load_chat_template(options.chat_template)
        self._template_kwargs = options.chat_template_kwargs
        self._content_format = options.content_format
        self._renderer, self._model = llm.renderer, llm.model_config
        tokenizer, plain = self._renderer.tokenizer, self._renderer.default_cmpl_tok_params
        can_batch = (
            getattr(tokenizer, "is_fast", False)
            and not (plain.do_lower_case or self._model.is_multimodal_model or self._model.is_encoder_decoder)
            and not is_mistral_tokenizer(tokenizer)
        )
        # A longer text cannot fit. It is left to vLLM, which refuses it without tokenizing it.
        self._most_chars = self.most_chars() if can_batch else 0
        self._added_bos = _added_bos(tokenizer)

    def has_chat_template(self) -> bool:
        tokenizer = self._renderer.tokenizer
        return bool(self.chat_template or getattr(tokenizer, "chat_template", None)) or is_mistral_tokenizer(tokenizer)

    def gets_second_bos(self, prompt: Any, options: Mapping[str, Any] | None) -> bool:
        """Whether a raw text, or one in a list, starts with the token that these options put before it."""
        if not self._added_bos:
            return False
        texts = prompt if isinstance(prompt, list) else [prompt]
        adds = (options or {}).get("add_special_tokens", self._renderer.default_cmpl_tok_params.add_special_tokens)
        return bool(adds) and any(isinstance(text, str) and text.startswith(self._added_bos) for text in texts)

    def tokenize(self, bodies: Sequence[Body]) -> dict[int, dict[str, Any]]:
        """The text and tokens of those that are only text, by position. `render` does the others singly."""
        plain = {
            position: body
            for position, body in enumerate(bodies)
            if self._most_chars
            and body.task == "generate"
            and body.tokenization in (None, _WITHOUT_SPECIAL_TOKENS)
            and not (body.prompt_token_ids or has_media(body))
        }
        texts = {
            position: self.chat_as_text(body) if body.messages else body.prompt for position, body in plain.items()
        }
        # A template has already written the first token, for a tokenizer that would add one.
        bare = {position: texts.pop(position) for position, body in plain.items() if body.messages or body.tokenization}
        special = self._renderer.default_cmpl_tok_params.add_special_tokens
        return self._together(texts, special=special) | self._together(bare, special=False)

    def render(self, body: Body, tokenized: dict[str, Any]) -> Any:
        """The engine's input for a request that has no media. It blocks."""
        if body.messages and not tokenized:
            return self._render_chat(body)
        return self._renderer.render_cmpl(**self._text_arguments(body, tokenized))[0]

    async def render_with_media(self, body: Body) -> Any:
        """The same for one that has. Its URLs are fetched on this loop, and all else is done on threads."""
        if body.messages:
            arguments = await asyncio.to_thread(self._chat_arguments, body)
            _, [prompt] = await self._renderer.render_chat_async(**arguments)
        else:
            arguments = await asyncio.to_thread(self._text_arguments, body, {})
            [prompt] = await self._renderer.render_cmpl_async(**arguments)
        return prompt

    def chat_as_text(self, body: Body) -> str | None:
        """None if the template gives tokens, or if it fails. `render` then meets the fault again."""
        try:
            _, prompt = self._renderer.render_messages(with_media(body.messages), self._chat_params(body))
        except Exception:
            return None
        return str(prompt["prompt"]) if prompt.keys() == {"prompt"} else None

    def encode(self, texts: list[str], *, special: bool | None) -> list[list[int]]:
        """Each text's tokens. With None for `special`, they get the special tokens that a raw prompt gets."""
        tokenizer = self._tokenizer()
        adds = self._renderer.default_cmpl_tok_params.add_special_tokens if special is None else special
        if getattr(tokenizer, "is_fast", False):
            return list(
                tokenizer(texts, add_special_tokens=adds, return_attention_mask=False, verbose=False)["input_ids"]
            )
        return [tokenizer.encode(text, add_special_tokens=adds) for text in texts]

    def most_chars(self) -> int:
        """A longer text cannot fit the context."""
        return int(self._model.max_model_len * self._tokenizer().max_chars_per_token)

    def _tokenizer(self) -> Any:
        if self._renderer.tokenizer is None:
            raise RequestError("this engine has no tokenizer, so give token ids", "unsupported")
        return self._renderer.tokenizer

    def for_pooling(self, body: Body) -> dict[str, Any]:
        if not body.messages:
            return _prompt_of(body)
        # A URL is refused unfetched, since fetching it here would hold up the other requests.
        rendered = None if any(media_urls({"messages": body.messages})) else self._render_chat(body)
        if rendered is None or rendered["type"] != "token":
            raise RequestError("for a pooling task, give images in multi_modal_data and not in messages", "unsupported")
        return {"prompt_token_ids": rendered["prompt_token_ids"]}

    def template_kwargs(self, body: Body) -> dict[str, Any]:
        """The arguments for a chat's template. The chat's own win over the pool's."""
        chat = body.chat or {}
        named = {
            "add_generation_prompt": chat.get("add_generation_prompt", True),
            "continue_final_message": chat.get("continue_final_message", False),
            "tools": chat.get("tools"),
        }
        return dict(merge_kwargs(self._template_kwargs | (chat.get("chat_template_kwargs") or {}), named))

    def _together(self, texts: dict[int, str | None], *, special: bool) -> dict[int, dict[str, Any]]:
        fitting = {position: text for position, text in texts.items() if text and len(text) <= self._most_chars}
        if not fitting:
            return {}
        try:
            encoded = self.encode(list(fitting.values()), special=special)
        except Exception:  # `render` meets it again, and fails only the row that it comes from
            return {}
        return {
            position: {"prompt": text, "prompt_token_ids": token_ids}
            for (position, text), token_ids in zip(fitting.items(), encoded, strict=True)
        }

    def _render_chat(self, body: Body) -> Any:
        _, [prompt] = self._renderer.render_chat(**self._chat_arguments(body))
        return prompt

    def _text_arguments(self, body: Body, tokenized: dict[str, Any]) -> dict[str, Any]:
        tokenize = self._renderer.default_cmpl_tok_params
        if body.tokenization:
            tokenize = tokenize.with_kwargs(**body.tokenization)
        return {"prompts": [parse_model_prompt(self._model, _prompt_of(body) | tokenized)], "tok_params": tokenize}

    def _chat_arguments(self, body: Body) -> dict[str, Any]:
        options = _WITHOUT_SPECIAL_TOKENS | (body.tokenization or {})
        return {
            "conversations": [with_media(body.messages)],
            "chat_params": self._chat_params(body),
            "tok_params": self._renderer.default_chat_tok_params.with_kwargs(**options),
            "prompt_extras": _extras_of(body) or None,
        }

    def _chat_params(self, body: Body) -> Any:
        chat = body.chat or {}
        return ChatParams(
            chat_template=chat.get("chat_template", self.chat_template),
            chat_template_content_format=chat.get("chat_template_content_format", self._content_format),
            chat_template_kwargs=self.template_kwargs(body)
            | {"tokenize": is_mistral_tokenizer(self._renderer.tokenizer)},
            mm_processor_kwargs=chat.get("mm_processor_kwargs"),
        )


def has_media(body: Body) -> bool:
    """Whether the request has anything but text, which may take long to fetch or to process."""
    contents = (message.get("content") for message in body.messages or ())
    parts = (part for content in contents if isinstance(content, list) for part in content)
    return bool(body.multi_modal_data) or any(isinstance(part, dict) and part.get("type") != "text" for part in parts)


def _added_bos(tokenizer: Any) -> str:
    """The text of the token that the tokenizer puts before a prompt. It is empty if there is none."""
    if tokenizer is None:
        return ""
    first, plain_first = (tokenizer.encode("a", add_special_tokens=adds)[:1] for adds in (True, False))
    return "" if first == plain_first else str(tokenizer.decode(first, skip_special_tokens=False))


def _prompt_of(body: Body) -> dict[str, Any]:
    media = with_media(body.multi_modal_data)
    return _given(prompt=body.prompt, prompt_token_ids=body.prompt_token_ids, multi_modal_data=media) | _extras_of(body)


def _extras_of(body: Body) -> dict[str, Any]:
    return _given(cache_salt=body.cache_salt, mm_processor_kwargs=(body.chat or {}).get("mm_processor_kwargs"))


def _given(**values: Any) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}
