"""Reasoning and tool calls in an answer, found by vLLM's parsers where the pool was given any."""

import importlib
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from vllm.utils.import_utils import import_from_path

from promptmill.errors import UsageError
from promptmill.protocol.bodies import Completion

from .. import versions
from ..failure_causes import in_brief
from ..options import Options
from .thinking import Thinking


def import_plugins(options: Options) -> None:
    """Register the user's own parsers. vLLM looks one up as it makes the engine's configuration."""
    engine = options.engine
    if plugin := engine.reasoning_parser_plugin or engine.structured_outputs_config.reasoning_parser_plugin:
        engine.reasoning_parser_plugin = _import_plugin("--reasoning-parser-plugin", plugin)
    if options.tool_parser_plugin:
        _import_plugin("--tool-parser-plugin", options.tool_parser_plugin)


def _import_plugin(flag: str, plugin: str) -> str:
    """Import a file or a module, and return a name by which the core can too. vLLM's own import hides a failure."""
    try:
        if not plugin.endswith(".py"):
            importlib.import_module(plugin)
            return plugin
        import_from_path(Path(plugin).stem, plugin)
        return str(Path(plugin).absolute())
    except Exception as error:  # it is the user's code
        raise UsageError(f"{flag}: cannot import {plugin}: {in_brief(error)}") from None


class ChatParser:
    """vLLM's parser for one chat. It is used in the same steps as in vLLM's server, so that both answer alike."""

    def __init__(self, make_parser: Callable[[], Any], request: Any) -> None:
        self._make_parser, self._parser, self._request = make_parser, make_parser(), request
        self._prompt_token_ids: list[int] = []
        self._has_parsed = self._has_stops = False

    def adjust(self, params: Any) -> None:
        """Change `params` as the parser asks: it keeps special tokens, and fits a constraint to the model's format."""
        self._request = request = self._parser.adjust_request(self._request)
        params.skip_special_tokens &= request.skip_special_tokens is not False  # from 0.33, unset is None
        params.spaces_between_special_tokens &= request.spaces_between_special_tokens
        params.structured_outputs = request.structured_outputs
        self._has_stops = bool(params.stop)

    def read_prompt(self, prompt_token_ids: list[int]) -> dict[str, Any]:
        """Returns the arguments of `generate` that tell where a constraint and the stop strings hold."""
        self._prompt_token_ids = prompt_token_ids
        if self._request.structured_outputs is None and not self._has_stops:
            return {}
        if versions.grammar_covers_reasoning(self._request):
            return {"reasoning_ended": True}
        if self._parser.reasoning_parser is None:
            return {}
        return {
            "reasoning_ended": self._parser.is_reasoning_end(prompt_token_ids),
            "reasoning_parser_kwargs": {"chat_template_kwargs": self._request.chat_template_kwargs},
        }

    def parse(self, completion: Completion) -> None:
        """Add `content` to a finished sample, with `reasoning` and `tool_calls` where they apply."""
        has_tools = bool(self._request.tools)
        if self._has_parsed:  # A parser has a state, so each sample gets its own.
            self._parser = self._make_parser()
        self._has_parsed = True
        versions.give_prompt_to(self._parser, self._prompt_token_ids)
        reasoning, completion["content"], calls = self._parser.parse(
            completion["text"],
            self._request,
            enable_auto_tools=has_tools,
            model_output_token_ids=completion["token_ids"],
        )
        if self._parser.reasoning_parser is not None:
            completion["reasoning"] = reasoning
        if has_tools:
            functions = [{"name": _whole(call.name), "arguments": _whole(call.arguments)} for call in calls or ()]
            completion["tool_calls"] = [{"type": "function", "function": function} for function in functions]
        _mark_if_only_thinking(completion)


class RawParser:
    """For a raw prompt that leaves the thinking open. Its constraint holds only for what follows the thinking."""

    def __init__(self, thinking: Thinking) -> None:
        self._thinking = thinking

    def parse(self, completion: Completion) -> None:
        """Add `reasoning` and `content` to a finished sample."""
        self._thinking.split(completion)
        _mark_if_only_thinking(completion)


class Parsers:
    """The reasoning parser and the tool parser of one engine."""

    def __init__(self, llm: Any, options: Options) -> None:
        self._llm = llm
        self._parser_class: Any = None
        reasoning = llm.vllm_config.structured_outputs_config.reasoning_parser
        self._parses_reasoning, self._parses_tools = bool(reasoning), bool(options.tool_call_parser)
        self.thinking = Thinking(llm) if reasoning else None
        if self._parses_reasoning or self._parses_tools:
            from vllm.parser import ParserManager

            self._parser_class = ParserManager.get_parser(
                tool_parser_name=options.tool_call_parser,
                reasoning_parser_name=reasoning,
                enable_auto_tools=self._parses_tools,
                model_name=llm.model_config.model,
                is_harmony=llm.model_config.hf_config.model_type == "gpt_oss",
                **(versions.tool_parser_options(options.server) if self._parses_tools else {}),
            )

    def for_chat(self, template_kwargs: Mapping[str, Any], params: Any) -> ChatParser | None:
        """The parser for a chat whose template gets these arguments, or None if there is nothing to parse."""
        tools = template_kwargs.get("tools") if self._parses_tools else None
        if not (tools or self._parses_reasoning):
            return None
        from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest

        request = ChatCompletionRequest(messages=[], **({"tools": tools} if tools else {}))
        request.structured_outputs = params.structured_outputs
        request.chat_template_kwargs = {name: value for name, value in template_kwargs.items() if name != "tools"}
        make_parser = partial(
            self._parser_class,
            self._llm.get_tokenizer(),
            request.tools,
            chat_template_kwargs=request.chat_template_kwargs,
            model_config=self._llm.model_config,
        )
        return ChatParser(make_parser, request)

    def for_raw_prompt(self, token_ids: list[int], params: Any) -> RawParser | None:
        """None unless a constraint follows the thinking. Any other raw prompt's answer stays in one piece."""
        if not (self.thinking and params.structured_outputs and self.thinking.delays_constraint(token_ids)):
            return None
        params.skip_special_tokens = False  # The marker that ends the thinking may be one.
        return RawParser(self.thinking)


def _mark_if_only_thinking(completion: Completion) -> None:
    """A sample that ends before its answer begins is cut off, even where the model itself ended it."""
    has_answer = (completion["content"] or "").strip() or completion.get("tool_calls")
    if completion.get("reasoning") and not has_answer and completion.get("finish_reason") == "stop":
        completion["finish_reason"] = "length"


def _whole(text: str) -> str:
    """A parser turns the escape for half a character into that half, which no message can carry."""
    return text.encode(errors="backslashreplace").decode()
