"""From the server's replies to our answers."""

import struct
from typing import Any

from promptmill.errors import RequestError
from promptmill.protocol.bodies import Answer, Body, Completion

from .. import openai_shapes
from .caller import Call
from .discovery import COMPLETIONS, EMBEDDINGS
from .replies import Reply


def to_answer(body: Body, call: Call, reply: Reply) -> Answer:
    """Raises a RequestError if the server has rejected the request."""
    if body.task == "http":
        return openai_shapes.to_answer(reply.status, reply.text)
    if reply.verdict != "answered":
        error = reply.as_request_error()
        if call.route == COMPLETIONS and error.code == "unsupported":
            raise RequestError(f"{error.message} If the model only chats, use --chat or `chat`.", error.code)
        raise error
    if "content_filter" in reply.finish_reasons:
        raise RequestError("the server's content filter has withheld some or all of the answer", "forbidden")
    try:
        prompt_tokens, cached_tokens, output_tokens = openai_shapes.token_counts(reply.body.get("usage") or {})
        answer = Answer(prompt_tokens=prompt_tokens, cached_tokens=cached_tokens)
        if call.route == EMBEDDINGS:
            vector = reply.body["data"][0]["embedding"]
            answer["task"], answer["data"] = "embed", ([len(vector)], struct.pack(f"<{len(vector)}f", *vector))
        else:
            _add_samples(answer, reply.body, call, output_tokens)
    except (LookupError, TypeError, ValueError, AttributeError, struct.error):
        raise RequestError(f"the server's reply is not in OpenAI's form: {reply.text[:200]}", "engine_error") from None
    return answer | prompt_of(body) if body.echo else answer


def prompt_of(body: Body) -> Answer:
    """Only as the request has it, since a kept answer must get the same without a call to the server."""
    answer = Answer(prompt=body.prompt)
    if body.prompt_token_ids:
        answer["prompt_token_ids"] = body.prompt_token_ids
    return answer


def _add_samples(answer: Answer, response: dict[str, Any], call: Call, tokens: int) -> None:
    request = call.body or {}
    choices = sorted(response["choices"], key=lambda choice: choice.get("index", 0))
    if len(choices) != request.get("n", 1):
        raise RequestError(f"n: the server gave {len(choices)} of {request.get('n', 1)} samples", "unsupported")
    answer["outputs"] = samples = [_sample(choice, has_tools="tools" in request) for choice in choices]
    if not any(sample["token_ids"] for sample in samples):
        # Most servers give no token ids, and only one count for all samples.
        answer["output_tokens"] = tokens
        for number, sample in enumerate(samples):
            sample["length"] = (tokens + number) // len(samples)


def _sample(choice: dict[str, Any], *, has_tools: bool) -> Completion:
    message = choice.get("message") or {}
    text = (message.get("content") or message.get("refusal") or "") if message else choice["text"]
    if not isinstance(text, str):
        raise TypeError
    reason = choice.get("finish_reason")
    sample = Completion(
        text=text,
        token_ids=choice.get("token_ids") or [],
        finish_reason="stop" if reason in (None, "tool_calls") else reason,  # as from an engine of our own
    )
    if choice.get("stop_reason") is not None:
        sample["stop_reason"] = choice["stop_reason"]
    if reasoning := message.get("reasoning") or message.get("reasoning_content"):
        sample["reasoning"], sample["content"] = reasoning, message.get("content")
    if has_tools:
        sample["tool_calls"], sample["content"] = message.get("tool_calls") or [], message.get("content")
    return sample
