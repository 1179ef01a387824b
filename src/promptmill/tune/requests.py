"""Small changes to the sample's requests, for warming an engine up and for comparing answers."""

import json
from typing import Any

from promptmill.client.jobs.encoding import encode_row
from promptmill.protocol.bodies import pack, unpack
from promptmill.protocol.rows import Row

_OF_THE_PROMPT = ("prompt", "prompt_token_ids", "messages", "chat", "tokenization", "lora", "model_defaults")


def with_params(request: Row, **params: Any) -> Row:
    """A request that generates, with these parameters in place of its own. Any other stays as it is."""
    body = unpack(request.body)
    if "task" in body:
        return request
    return request._replace(body=pack(body | {"params": pack(unpack(body["params"]) | params)}))


def as_generation(request: Row, most_tokens: int) -> Row | None:
    """A request for one answer to the same prompt, which also gives the prompt's tokens. None unless it is all text."""
    body = unpack(request.body)
    params = {} if "task" in body else unpack(body["params"])
    if "http_body" in body:
        given = json.loads(body["http_body"])
        body = {name: given[name] for name in ("messages", "prompt") if given.get(name)} | {"model_defaults": True}
    if body.get("task") not in (None, "choose", "loglikelihood") or not _is_text(body):
        return None
    limit = min(request.max_tokens or most_tokens, most_tokens)
    params |= {"n": 1, "max_tokens": limit, "min_tokens": min(params.get("min_tokens", 0), limit)}
    fields = {name: body[name] for name in _OF_THE_PROMPT if name in body}
    return Row(request.key, limit, pack(fields | {"params": pack(params), "seed": 0}))


def as_greedy(request: Row, most_tokens: int) -> Row:
    """A request for the likeliest tokens after the same prompt, whatever its own parameters would make of them."""
    limit = min(request.max_tokens, most_tokens)
    params = {"max_tokens": limit, "temperature": 0, "repetition_penalty": 1.0}
    return Row(request.key, limit, pack(unpack(request.body) | {"params": pack(params)}))


def for_logprobs(tokens: list[int], like: Row) -> Row:
    """A request for the logprob of each of these tokens, and for the likeliest token in its place."""
    lora = {name: value for name, value in unpack(like.body).items() if name == "lora"}
    params = {"max_tokens": 1, "temperature": 0, "prompt_logprobs": 1}
    return encode_row(tokens, params, {"echo": False, **lora})


def has_a_result(request: Row) -> bool:
    """Whether its answer is a choice or follows a schema, so that two answers are either the same or not."""
    body = unpack(request.body)
    return bool(body.get("task") == "choose" or unpack(body["params"]).get("structured_outputs"))


def _is_text(body: dict[str, Any]) -> bool:
    contents = [turn.get("content") for turn in body.get("messages") or ()]
    has_media = any(part.get("type") != "text" for each in contents if isinstance(each, list) for part in each)
    has_prompt = bool(contents or body.get("prompt_token_ids")) or isinstance(body.get("prompt"), str)
    return has_prompt and not (has_media or body.get("multi_modal_data"))
