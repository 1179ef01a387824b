"""Reasoning and tool calls in a chat's answer, found by vLLM's parsers where the pool was given any."""

from collections.abc import Callable
from typing import Any

from promptmill.protocol.bodies import Body, Completion

from .options import Options

Parse = Callable[[Completion], None]


class Parsers:
    def __init__(self, llm: Any, options: Options) -> None:
        self._llm, self._options = llm, options
        self._kind: Any = None
        reasoning = llm.vllm_config.structured_outputs_config.reasoning_parser
        if reasoning or options.tool_call_parser:
            from vllm.parser import ParserManager

            self._kind = ParserManager.get_parser(
                tool_parser_name=options.tool_call_parser,
                reasoning_parser_name=reasoning,
                enable_auto_tools=bool(options.tool_call_parser),
                model_name=llm.model_config.model,
                is_harmony=llm.model_config.hf_config.model_type == "gpt_oss",
            )
        self._reasons = bool(reasoning)

    def for_chat(self, body: Body, params: Any) -> Parse | None:
        """It may change `params`, to keep the special tokens that a parser looks for."""
        chat = body.chat or {}
        tools = chat.get("tools") if self._options.tool_call_parser else None
        if not (tools or self._reasons):
            return None
        from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest

        request = ChatCompletionRequest(messages=[], **({"tools": tools} if tools else {}))
        template_options = self._options.chat_template_kwargs | (chat.get("chat_template_kwargs") or {})
        parser = self._kind(
            self._llm.get_tokenizer(),
            request.tools,
            chat_template_kwargs=template_options,
            model_config=self._llm.model_config,
        )
        params.skip_special_tokens &= parser.adjust_request(request).skip_special_tokens

        def parse(completion: Completion) -> None:
            reasoning, completion["content"], calls = parser.parse(
                completion["text"],
                request,
                enable_auto_tools=bool(tools),
                model_output_token_ids=completion["token_ids"],
            )
            if self._reasons:
                completion["reasoning"] = reasoning
            if tools:
                functions = [{"name": _whole(call.name), "arguments": _whole(call.arguments)} for call in calls or ()]
                completion["tool_calls"] = [{"type": "function", "function": function} for function in functions]

        return parse


def _whole(text: str) -> str:
    """A parser turns the escape for half a character into that half, which no message can carry."""
    return text.encode(errors="backslashreplace").decode()
