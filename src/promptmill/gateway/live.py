"""The live routes. A body goes to a worker as it came, and the worker's reply comes back as it is written."""

import asyncio
import json
import re
from contextlib import suppress

from fastapi import APIRouter, Request, Response
from starlette.types import Receive, Scope, Send

from promptmill.client.jobs.encoding import openai_row
from promptmill.client.jobs.live import LiveCall
from promptmill.errors import PromptmillError
from promptmill.protocol.bodies import Answer
from promptmill.protocol.deltas import Reading
from promptmill.protocol.openai import ALIASES, ROUTES
from promptmill.protocol.rows import Row

from .backend import Backend, TheBackend
from .errors import ApiError, as_json, as_response
from .json_checks import Json, check_body, read_object

router = APIRouter()

PRIORITY = -1  # ahead of jobs, which have 0 unless they say otherwise
_USAGE_EVENT = re.compile(r'^data: .*"choices": ?\[\],.*"usage".*\n\n', re.MULTILINE)
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


class LiveSlots:
    """The live requests that this gateway holds."""

    def __init__(self, most: int) -> None:
        self._most = most
        self.taken = 0

    def take(self) -> None:
        if self.taken >= self._most:
            raise ApiError(
                f"the gateway is full, with {self.taken:,} live requests; try again, or use a batch", "overloaded"
            )
        self.taken += 1

    def free(self) -> None:
        self.taken -= 1


class Relay(Response):
    """Sends nothing before the worker's first word, which decides the status."""

    def __init__(self, call: LiveCall, slots: LiveSlots, row: Row, *, stream: bool, hide_usage: bool) -> None:
        super().__init__()
        self._call, self._slots, self._row = call, slots, row
        self._stream, self._hide_usage = stream, hide_usage
        self._has_begun = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._slots.take()
        relaying = asyncio.create_task(self._relay(scope, receive, send))
        leaving = asyncio.ensure_future(receive())  # the body has been read, so this can only be the disconnect
        leaving.add_done_callback(lambda _: relaying.cancel())
        try:
            with suppress(asyncio.CancelledError):
                await relaying
        finally:
            leaving.cancel()
            self._call.close()
            self._slots.free()

    async def _relay(self, scope: Scope, receive: Receive, send: Send) -> None:
        reading = Reading()
        try:
            async for answer, is_whole in self._call.parts(self._row):
                status, text = _response_of(reading.news(answer))
                if self._stream and status == 200:
                    text = _USAGE_EVENT.sub("", text) if self._hide_usage else text
                    await self._send_part(send, text, last=is_whole)
                elif self._has_begun:
                    raise ApiError("the engine failed after the stream had begun", "worker_lost")
                else:
                    await Response(text, status, media_type="application/json")(scope, receive, send)
        except PromptmillError as error:
            if self._has_begun:
                await self._send_part(send, f"data: {json.dumps(as_json(error))}\n\n", last=True)
            else:
                await as_response(error)(scope, receive, send)

    async def _send_part(self, send: Send, text: str, *, last: bool) -> None:
        if not self._has_begun:
            self._has_begun = True
            await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        await send({"type": "http.response.body", "body": text.encode(), "more_body": not last})


def _response_of(answer: Answer) -> tuple[int, str]:
    if "error" in answer:
        raise ApiError(answer["error"][1], answer["error"][0])
    if "response" not in answer:
        raise ApiError("the request was aborted, since the pool was paused or put to sleep", "aborted")
    return answer["response"]


async def answer(backend: TheBackend, request: Request) -> Response:
    # Not `request.body()`, which would keep a second copy for as long as the request runs.
    return relay(backend, request, read_object(b"".join([part async for part in request.stream()]), "body"))


def relay(backend: Backend, request: Request, body: Json) -> Response:
    """The reply of a worker to this body, at the request's path."""
    check_body(body, allow_media_urls=backend.settings.allow_media_urls)
    priority, stream = body.pop("priority", None) or 0, body.get("stream") or False
    if not isinstance(priority, int) or abs(priority) >= 2**62:
        raise ApiError("priority: give a whole number; lower goes first", param="priority")
    if not isinstance(stream, bool):
        raise ApiError("stream: give true or false", param="stream")
    path = request.scope["path"]
    stream = stream and path.endswith(("completions", "responses"))
    hide_usage = stream and path.endswith("completions") and _ask_for_usage(body)
    row = openai_row(path, body, {"stream": True} if stream else {})
    call = backend.live_call({"model": backend.model_for(body.get("model")), "priority": PRIORITY + priority})
    return Relay(call, request.state.slots, row, stream=stream, hide_usage=hide_usage)


def _ask_for_usage(body: Json) -> bool:
    """The pool counts a stream's tokens from its usage. Returns whether the caller had not asked for that."""
    options = body.get("stream_options") or {}
    if not isinstance(options, dict) or options.get("include_usage"):
        return False
    body["stream_options"] = {"include_usage": True}
    return True


for _path in (*ROUTES, *ALIASES):
    router.add_api_route(_path, answer, methods=["POST"])
