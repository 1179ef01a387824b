"""What is checked before a route sees a request: where it comes from, whose it is, and how large it is."""

import re
from collections.abc import Callable

from starlette.datastructures import Headers, MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from promptmill.errors import PromptmillError
from promptmill.protocol import accounts, addresses, limits

from .drafts import CHUNK_BYTES
from .errors import ApiError, as_response
from .settings import Settings

# A probe has no token, and the dashboard's page holds no data until it has asked for one.
# A link to a job's results carries its own proof.
_OPEN_PATHS = re.compile(r"/(health|static/[\w.]+|dashboard/downloads/\w+)?")
# With what each holds at a time.
_DOWNLOADS = {
    re.compile(r"/v1/files/.+/content"): CHUNK_BYTES,
    re.compile(r"/dashboard/downloads/.+"): limits.BATCH_BYTES,
}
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
                # Or after an upgrade, a browser would run the old page's scripts against the new routes.
                MutableHeaders(scope=message).setdefault("cache-control", "no-cache")
            await send(message)

        download_bytes = sum(size for path, size in _DOWNLOADS.items() if path.fullmatch(scope["path"]))
        try:
            self._check_account(scope)
            self._check_site(headers, may_be_linked=scope["method"] == "GET" and not download_bytes)
            _check_size(int(headers.get("content-length", 0)), limit)
            if self._settings.key and not _OPEN_PATHS.fullmatch(scope["path"]):
                scope["state"]["backend"] = await scope["state"]["backend"].for_token(_token(headers))
            hold(download_bytes)
        except PromptmillError as error:
            return await as_response(error)(scope, receive, send_safely)
        return await self._app(scope, receive_within_limit, send_safely)

    def _check_account(self, scope: Scope) -> None:
        is_open = self._settings.insecure or self._settings.key or scope["path"] == "/health"
        if not (is_open or scope["state"]["is_own_account"]):
            raise ApiError(accounts.REFUSAL, "forbidden")

    def _check_site(self, headers: Headers, *, may_be_linked: bool) -> None:
        """A page of any site can post to loopback, and can read from it by pointing its own name there."""
        host, origin, site = headers.get("host", ""), headers.get("origin"), headers.get("sec-fetch-site")
        if not (self._settings.insecure or self._settings.key or is_loopback(host)):
            raise ApiError("the Host header must name this machine's loopback, or else use --insecure", "forbidden")
        # Where the browser says whose page it is, that goes first, since a proxy may have changed the Host header.
        is_own = site in ("same-origin", "none") if site else origin is None or origin.partition("://")[2] == host
        if not (is_own or (may_be_linked and headers.get("sec-fetch-mode") == "navigate")):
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
