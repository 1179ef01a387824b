"""The lines of an OpenAI batch file, whether it is read from disk or was uploaded to the gateway.

Azure's differ only in their `url`. Mistral's have none, and a few names of their own in the body.
"""

from typing import Any

from promptmill.data.cells import RowError, is_unset, parsed
from promptmill.data.prompts.chats import CONTINUE
from promptmill.repeats import Repeats

_MOST_NOTES = 10

_AZURE_URLS = ("/chat/completions", "/completions", "/embeddings", "/responses")
# The first of these that a body has tells its route.
_URL_OF_KEY = {
    "messages": "/v1/chat/completions",
    "prompt": "/v1/completions",
    "query": "/v1/rerank",
    "queries": "/v1/score",
    "text_1": "/v1/score",
    "input": "/v1/embeddings",
}
# Embeddings and responses both have an `input`, but only a response can have these.
_OF_A_RESPONSE = ("instructions", "max_output_tokens", "temperature", "top_p", "tools", "text", "reasoning")
_MISTRAL_NAMES = {"random_seed": "seed", "output_dimension": "dimensions"}


def is_batch_line(cells: dict[str, Any]) -> bool:
    """Whether it was meant as one, even if something is wrong with it."""
    return "body" in cells and ("custom_id" in cells or ("method" in cells and "url" in cells))


def batch_request(cells: dict[str, Any], endpoint: str | None = None) -> dict[str, Any]:
    """The line's `url` and `body`. Without a `url`, it goes to the batch's `endpoint`, or where its body belongs."""
    if not isinstance(cells.get("custom_id"), str):
        raise RowError("a batch line needs a custom_id that is a string")
    if not is_unset(method := cells.get("method")) and str(method).upper() != "POST":
        raise RowError("a batch line's method must be POST")
    if not isinstance(body := parsed(cells.get("body")), dict):
        raise RowError("a batch line needs a body that is a JSON object")
    if is_unset(url := cells.get("url")):
        url, body = endpoint or _url_of(body), _from_mistral(body)
    if not isinstance(url, str):
        raise RowError("a batch line needs a url, such as /v1/chat/completions, or a body with messages")
    return {"url": with_version(url), "body": body}


def with_version(url: str) -> str:
    """OpenAI's name for a route that Azure writes without `/v1`."""
    return f"/v1{url}" if url in _AZURE_URLS else url


def _url_of(body: dict[str, Any]) -> str | None:
    key = next((key for key in _URL_OF_KEY if body.get(key) is not None), None)
    if key == "input":
        has_turns = isinstance(body[key], list) and any(isinstance(item, dict) for item in body[key])
        if has_turns or any(body.get(name) is not None for name in _OF_A_RESPONSE):
            return "/v1/responses"
    return key and _URL_OF_KEY[key]


def _from_mistral(body: dict[str, Any]) -> dict[str, Any]:
    """vLLM ignores the names that it does not know, so a seed would be lost without a word."""
    body = {_MISTRAL_NAMES.get(name, name): value for name, value in body.items()}
    if body.get("tool_choice") == "any":
        body["tool_choice"] = "required"
    match body.get("messages"):
        case [*_, {"role": "assistant", "prefix": True}]:
            body |= CONTINUE
    return body


class DuplicateIds:
    """Adds a note to `notes` for a `custom_id` that a batch file uses twice."""

    def __init__(self, notes: list[str]) -> None:
        self._notes, self._repeats, self._count = notes, Repeats(), 0

    def see(self, custom_id: Any, where: str) -> None:
        if not (isinstance(custom_id, str) and (first := self._repeats.earlier_place(custom_id, where))):
            return
        self._count += 1
        if self._count <= _MOST_NOTES:
            self._notes.append(f"custom_id {custom_id[:80]!r} is on {first} and again on {where}; both run")
        elif self._count == _MOST_NOTES + 1:
            self._notes.append("more custom_ids repeat, and are not listed")
