"""The client that `llm.openai()` returns. Its transport is a function, so it opens no socket and needs no server."""

import json
from collections.abc import Awaitable, Callable
from functools import partial

import httpx2
import openai

from promptmill.errors import PromptmillError, UsageError

from .openai_bodies import CHAT, COMPLETIONS, EMBEDDINGS, Json, as_events

# It takes a route and a body, and gives the status and the text of a response that is not streamed.
Post = Callable[[str, Json], Awaitable[tuple[int, str]]]

_JSON, _EVENTS = {"content-type": "application/json"}, {"content-type": "text/event-stream"}


def client_for(post: Post) -> openai.AsyncOpenAI:
    """It never tries again by itself, since the pool does that wherever it can help."""
    http_client = httpx2.AsyncClient(transport=httpx2.MockTransport(partial(_respond, post)))
    return openai.AsyncOpenAI(
        api_key="unused", base_url="http://promptmill.invalid/v1", http_client=http_client, max_retries=0
    )


async def _respond(post: Post, request: httpx2.Request) -> httpx2.Response:
    try:
        body = _body_of(request)
        status, text = await post(request.url.path, body)
    except PromptmillError as error:
        # If this were raised, the client would only say "Connection error".
        described = {"message": error.message, "type": "invalid_request_error", "code": error.code}
        status, text = 400, json.dumps({"error": described})
    if status == 200 and body.get("stream"):
        with_usage = bool((body.get("stream_options") or {}).get("include_usage"))
        return httpx2.Response(status, headers=_EVENTS, text=as_events(json.loads(text), with_usage=with_usage))
    return httpx2.Response(status, headers=_JSON, text=text)


def _body_of(request: httpx2.Request) -> Json:
    if request.method != "POST" or request.url.path not in (CHAT, COMPLETIONS, EMBEDDINGS):
        raise UsageError(
            f"llm.openai() has chat completions, completions and embeddings, and no {request.url.path}. In an agent "
            "library, choose the model class for chat completions"
        )
    body: Json = json.loads(request.content)
    return body
