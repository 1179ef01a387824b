"""Calls the server at its pace, and tries again for as long as it is limiting us or is down."""

import asyncio
import contextlib
import math
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import httpx2
import openai

from promptmill.errors import PoolError, RequestError

from .. import REFUSED
from .address import ApiServer
from .pace import MOST_AT_ONCE, Pace, back_off_s
from .replies import Reply

ANSWER_TIMEOUT_S = 600.0  # It doubles for a request that has needed more.
_CONNECT_TIMEOUT_S = 10.0
_FAILURES_BEFORE_BLAME = 3
_STRIKES = 4  # failures of a request in a row, with the server answering another after each
_BYTES_A_TOKEN, _GUESSED_ANSWER_TOKENS = 4, 256
_LONG_WAIT_S, _NOTICE_EVERY_S = 4.0, 60.0
_SHORTEST_SECRET = 8  # A placeholder such as "x" would match ordinary text.


class Call(NamedTuple):
    route: str  # after the base URL, such as "/completions"
    body: dict[str, Any] | None = None  # None is a GET


class Caller:
    """Use it on one event loop."""

    def __init__(self, server: ApiServer, pace: Pace, notice: Callable[[str], None]) -> None:
        self._server, self._pace, self._notice = server, pace, notice
        self._client = openai.AsyncOpenAI(
            base_url=server.url,
            api_key=server.key or "none",  # The package wants one, also for a server that does not.
            max_retries=0,
            http_client=openai.DefaultAsyncHttpxClient(
                limits=httpx2.Limits(max_connections=MOST_AT_ONCE, max_keepalive_connections=MOST_AT_ONCE)
            ),
        )
        self._line, self._changed = asyncio.Lock(), asyncio.Event()
        self._is_held = False
        self._noticed_at = -math.inf
        self.lost_connections = 0

    def hold(self, is_held: bool) -> None:
        """While it is held, nothing more is sent."""
        self._is_held = is_held
        self._changed.set()

    async def aclose(self) -> None:
        await self._client.close()

    async def until_answered(self, call: Call, probe: Call) -> Reply:
        """The reply that answers or rejects the call. `probe` is one that the server answers whenever it is well.

        Raises a RequestError if only this call makes the server fail, and a PoolError if no call can succeed.
        """
        failures, strikes, timeout_s = 0, 0, ANSWER_TIMEOUT_S
        while True:
            reply = await self.once(call, timeout_s)
            if reply.verdict in ("answered", "rejected"):
                return reply
            if reply.verdict == "fatal":
                raise self.reason_to_stop(reply)
            if reply.verdict == "denied":
                if call is probe:
                    raise self.reason_to_stop(reply)
                if call.route == probe.route:
                    await self.until_answered(probe, probe)
                return reply
            if reply.verdict == "limited":
                continue
            failures += 1
            timeout_s *= 2 if reply.timed_out else 1
            if reply.verdict == "failed" and failures > _FAILURES_BEFORE_BLAME and call is not probe:
                strikes = strikes + 1 if (await self.once(probe)).verdict == "answered" else 0
                if strikes == _STRIKES:
                    reason = f"the server answers other requests, but failed {failures} times on this one"
                    raise RequestError(f"{reason}, with {reply.cause}", "engine_error")
            await asyncio.sleep(back_off_s(min(failures, _FAILURES_BEFORE_BLAME)))

    async def once(self, call: Call, timeout_s: float = ANSWER_TIMEOUT_S) -> Reply:
        """Wait for the call's turn, and send it."""
        async with self._line:
            while (wait_s := math.inf if self._is_held else self._pace.wait_s(time.monotonic())) > 0:
                self._changed.clear()
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(None if wait_s == math.inf else wait_s):
                        await self._changed.wait()
            sent = self._pace.send(time.monotonic(), _guessed_tokens(call))
        try:
            reply = await self._send(call, timeout_s)
        except BaseException:
            self._pace.withdrawn(sent)
            raise
        finally:
            self._changed.set()
        now = time.monotonic()
        self._pace.read_headers(reply.headers)
        if reply.verdict == "answered":
            self._pace.answered(sent, reply.tokens)
        elif reply.verdict == "limited":
            self._pace.limited(sent, now, reply.retry_after_s)
        elif reply.verdict in ("unavailable", "failed"):
            self._pace.failed(sent, now, reply.retry_after_s, timed_out=reply.timed_out)
        else:
            self._pace.withdrawn(sent)
        held_s = self._pace.held_until - now
        if reply.verdict != "answered" and held_s >= _LONG_WAIT_S and now > self._noticed_at + _NOTICE_EVERY_S:
            self._noticed_at = now
            self._notice(f"waits {held_s:.0f} s for {self._server.url}, and goes on trying: {reply.cause}")
        return reply

    def reason_to_stop(self, reply: Reply) -> PoolError:
        """No restart of the worker would mend it."""
        if reply.is_out_of_quota:
            what = "says that the quota is used up"
        elif reply.status == 401:
            what = "refuses the key" if self._server.key else "needs a key"
            what += ", which comes from $OPENAI_API_KEY or api_key="
        else:
            what = "does not serve this model" if reply.status else "cannot be reached"
        return PoolError(f"the server at {self._server.url} {what} ({reply.cause})", REFUSED)

    async def _send(self, call: Call, timeout_s: float) -> Reply:
        options = openai.RequestOptions(timeout=httpx2.Timeout(timeout_s, connect=_CONNECT_TIMEOUT_S))
        try:
            if call.body is None:
                response = await self._client.get(call.route, cast_to=httpx2.Response, options=options)
            else:
                response = await self._client.post(call.route, cast_to=httpx2.Response, body=call.body, options=options)
        except openai.APIStatusError as error:
            response = error.response
        except openai.APIConnectionError as error:
            self.lost_connections += 1
            cause = self._without_key(str(error.__cause__ or "") or error.message)
            return Reply(0, cause, timed_out=isinstance(error.__cause__, httpx2.ReadTimeout))
        reply = Reply(response.status_code, response.text, response.headers)
        return reply if reply.verdict == "answered" else replace(reply, text=self._without_key(reply.text))

    def _without_key(self, text: str) -> str:
        """An error may quote the key that the server was sent."""
        key = self._server.key or ""
        return text.replace(key, "[the key]") if len(key) >= _SHORTEST_SECRET else text


def _guessed_tokens(call: Call) -> float:
    return len(str(call.body)) / _BYTES_A_TOKEN + _GUESSED_ANSWER_TOKENS
