"""Conversations: reading one from a cell, and what becomes of an answer at its end."""

import re
from typing import Any

from promptmill.data.cells import RowError, is_unset, parsed, parsed_with_items
from promptmill.data.prompts import sharegpt

Messages = list[dict[str, Any]]

# vLLM refuses to continue a turn unless it is also told not to open a new one.
CONTINUE = {"continue_final_message": True, "add_generation_prompt": False}

_STARTS_A_CHAT = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from|value)["']\s*:""")


def looks_like_chat(text: str) -> bool:
    """Whether this text spells a list of messages, in JSON or in Python."""
    return _STARTS_A_CHAT.match(text) is not None


def is_chat(cell: Any) -> bool:
    """Whether a cell holds or spells a list of objects."""
    value = parsed_with_items(cell)
    return isinstance(value, list) and bool(value) and all(isinstance(item, dict) for item in value)


def user_turns(cell: Any, column: str) -> list[str]:
    """The texts in a list of a user's turns, each of which is text or a message."""
    turns = parsed(cell)
    if is_unset(turns):
        raise RowError(f"the row has no turns in column {column!r}")
    if not isinstance(turns, list):
        raise RowError(f'column {column!r} must be a list of a user\'s turns, such as ["Hello", "Go on"]')
    texts = []
    for number, turn in enumerate(turns, 1):
        [message] = sharegpt.as_messages([turn]) if isinstance(turn, dict) else [{"content": turn}]
        if message.get("role") not in (None, "user"):
            raise RowError(f"turn {number} is not the user's; to send a whole chat, give --messages-column")
        text = message.get("content")
        if not isinstance(text, str) or is_unset(text):
            raise RowError(f"turn {number} is {'empty' if is_unset(text) else 'not text'}")
        texts.append(text)
    return texts


def ends_in_answer(messages: Messages) -> bool:
    """Whether the assistant has the last turn."""
    return bool(messages) and messages[-1].get("role") == "assistant"


def without_last_answer(messages: Messages) -> Messages:
    """The chat up to the assistant's last answer, which may take several turns."""
    kept = list(messages)
    while ends_in_answer(kept):
        kept.pop()
    if not kept:
        raise RowError("nothing is left of the chat without its last answer")
    return kept


def continuing(messages: Messages) -> dict[str, Any]:
    """The prompt with which the model goes on with the last answer. An empty one has nothing to go on with."""
    if not ends_in_answer(messages):
        return {"messages": messages}
    if messages[-1].get("tool_calls"):
        raise RowError("the last answer calls a tool, so it cannot be continued; --drop-last-answer leaves it out")
    if not messages[-1].get("content"):
        return {"messages": without_last_answer(messages)}
    return {"messages": messages, **CONTINUE}
