"""OpenAI's API: the routes that a request's body may be for, and a batch's output lines."""

import json
from typing import Any

import pydantic_core

from .bodies import Answer

ROUTES = ("/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/embeddings", "/v1/score", "/v1/rerank")
TOKENIZE = "/tokenize"  # a worker answers it too, but it is no endpoint for a batch
# vLLM also serves two of them without the version.
ALIASES = {"/score": "/v1/score", "/rerank": "/v1/rerank", "/v2/rerank": "/v1/rerank"}


def read_response(text: str) -> Any:
    """As `json.loads`, but several times as fast for an embedding's numbers."""
    try:
        return pydantic_core.from_json(text)
    except (ValueError, TypeError):  # It refuses lone surrogates and deep nesting, which Python's reader takes.
        return json.loads(text)


def output_line(key: object, custom_id: str | None, where: str, answer: Answer) -> dict[str, Any]:
    """A request that the server refused has a response. Any other failure has an error."""
    line: dict[str, Any] = {"id": f"batch_req_{key}", "custom_id": custom_id, "response": None, "error": None}
    if "error" in answer:
        code, message = answer["error"]
        return line | {"error": {"code": code, "message": f"{where}: {message}"}}
    status, text = answer["response"]
    try:
        body = read_response(text)
    except ValueError:
        body = {"error": {"message": text}}
    return line | {"response": {"status_code": status, "request_id": f"req_{key}", "body": body}}
