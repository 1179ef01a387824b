"""What is checked before a route sees a request: where it comes from, whose it is, and how large it is."""

import re
from collections.abc import Callable

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from promptmill.errors import PromptmillError
from promptmill.protocol import addresses

from .drafts import CHUNK_BYTES
from .errors import ApiError, as_response
from .settings import Settings

# A probe has no token, and the dashboard's page holds no data until it has asked for one.
_OPEN_PATHS = re.compile(r"/(health|static/[\w.]+)?")
_DOWNLOADS = re.compile(r"/v1/files/[^/]+/content")
_SAFE_HEADERS = [
    (b"x-content-type-options", b"nosniff"),
    (b"content-security-policy", b"default-src 'self'; frame-ancestors 'none'"),
]


class Guard:
    def __init__(self, app: ASGIApp, settings: Settings) -> None:
        self._app, self._settings = app, settings

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        with scope["state"]["budget"].for_request() as hold:
            return await self._serve(scope, receive, send, hold)

    async def _serve(self, scope: Scope, receive: Receive, send: Send, hold: Callable[[int], None]) -> None:
        headers, read, is_upload = Headers(scope=scope), 0, scope["path"] == "/v1/files"
        limit = self._settings.max_upload_bytes if is_upload else self._settings.max_body_bytes

        async def receive_within_limit() -> Message:
            nonlocal read
            message = await receive()
            read += len(message.get("body", b""))
            _check_size(read, limit)
            hold(min(read, CHUNK_BYTES) if is_upload else read)  # the rest of an upload goes to disk
            return message

        async def send_safely(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message.get("headers", ()), *_SAFE_HEADERS]
            await send(message)

        try:
            self._check_site(headers.get("host", ""), headers.get("origin"))
            _check_size(int(headers.get("content-length", 0)), limit)
            if self._settings.key and not _OPEN_PATHS.fullmatch(scope["path"]):
                scope["state"]["backend"] = await scope["state"]["backend"].for_token(_token(headers))
            if _DOWNLOADS.fullmatch(scope["path"]):
                hold(CHUNK_BYTES)
        except PromptmillError as error:
            return await as_response(error)(scope, receive, send_safely)
        return await self._app(scope, receive_within_limit, send_safely)

    def _check_site(self, host: str, origin: str | None) -> None:
        """A page of any site can post to loopback, and can read from it by pointing its own name there."""
        if not (self._settings.insecure or self._settings.key or is_loopback(host)):
            raise ApiError("the Host header must name this machine's loopback, or else use --insecure", "forbidden")
        if origin is not None and origin.partition("://")[2] != host:
            raise ApiError("pages of other sites may not call this gateway", "forbidden")


def is_loopback(host_and_port: str) -> bool:
    return addresses.is_private(f"http://{host_and_port}")


def _token(headers: Headers) -> str:
    scheme, _, token = headers.get("authorization", "").partition(" ")
    if scheme.lower() != "bearer" or not token.strip():
        hint = "send `Authorization: Bearer TOKEN`, which `promptmill keys DIR --token NAME` prints"
        raise ApiError(f"this pool needs a token: {hint}", "unauthorized")
    return token.strip()


def _check_size(size_bytes: int, limit: int) -> None:
    if size_bytes > limit:
        raise ApiError(f"the request is over the limit of {limit:,} bytes", "too_large")
