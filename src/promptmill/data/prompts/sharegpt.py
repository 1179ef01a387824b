"""ShareGPT's conversations, whose turns have `from` and `value` in place of `role` and `content`."""

import json
from typing import Any

from promptmill.data.cells import RowError, parsed
from promptmill.data.columns import listed

COLUMNS = ("conversations", "conversation")
_CALL = "function_call"
_ROLES = {
    **dict.fromkeys(("human", "user"), "user"),
    **dict.fromkeys(("gpt", "assistant", "chatgpt", "bing", "bard", "model"), "assistant"),
    "system": "system",
    **dict.fromkeys(("tool", "observation", "function_response"), "tool"),
}


def as_messages(turns: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """The turns as OpenAI's messages. One that has a `role` is such a message already."""
    messages: list[dict[str, Any]] = []
    unanswered: list[str] = []
    for number, turn in enumerate(turns, 1):
        message = _message(turn, number) if turn.get("role") is None and "from" in turn else turn
        if message is not turn:
            # ShareGPT pairs a call with its result by their order, and chat templates by an id.
            unanswered += [call["id"] for call in message.get("tool_calls", ())]
            if message["role"] == "tool" and unanswered:
                message["tool_call_id"] = unanswered.pop(0)
        messages.append(message)
    return messages


def as_tools(tools: list[Any]) -> list[Any]:
    """ShareGPT lists bare functions, and chat templates expect each inside one of OpenAI's tools."""
    return [
        {"type": "function", "function": tool}
        if isinstance(tool, dict) and "name" in tool and "type" not in tool
        else tool
        for tool in tools
    ]


def _message(turn: dict[str, Any], number: int) -> dict[str, Any]:
    speaker, value = str(turn["from"]).strip().lower(), turn.get("value")
    if speaker == _CALL:
        return {"role": "assistant", "content": "", "tool_calls": _calls(parsed(value), number)}
    if speaker not in _ROLES:
        raise RowError(f"turn {number} is from {speaker[:60]!r}, which is none of {listed([*_ROLES, _CALL])}")
    if not isinstance(value, str):
        raise RowError(f"turn {number} needs a value that is text")
    return {"role": _ROLES[speaker], "content": value}


def _calls(value: Any, number: int) -> list[dict[str, Any]]:
    calls = []
    for at, call in enumerate(value if isinstance(value, list) else [value]):
        if not isinstance(call, dict) or not isinstance(call.get("name"), str):
            raise RowError(f"turn {number} is a {_CALL}, so its value must be JSON with a name and arguments")
        arguments = json.dumps(parsed(call.get("arguments") or {}), ensure_ascii=False, default=str)
        function = {"name": call["name"], "arguments": arguments}
        # Mistral's templates take only ids of nine letters or digits.
        calls.append({"id": f"c{number:05}{at:03}", "type": "function", "function": function})
    return calls
