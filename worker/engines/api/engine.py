"""The engine for a model behind an API. Each request is a task, which waits for its turn and then for the server."""

import asyncio
import contextlib
import time
from collections.abc import Sequence
from typing import Any, NoReturn

from promptmill.errors import PoolError, RequestError
from promptmill.protocol.bodies import PROMPT_ONLY, Answer, Body, aborted_answer, pack
from promptmill.protocol.kept_samples import KeptSamples
from promptmill.protocol.parts import ask_only_for

from .. import REFUSED, EngineInfo, Listener, Load
from ..request_checks import read_params
from ..top_ups import TopUp
from . import discovery
from .address import ApiServer
from .answers import prompt_of, to_answer
from .caller import Call, Caller
from .discovery import RemoteModel
from .pace import MOST_AT_ONCE, Pace
from .replies import Reply
from .requests import ANY_VOCABULARY, for_older_vllm, to_call

UNKNOWN_CONTEXT = 2**31 - 1
_LAST_ANSWERS_S = 20.0  # Those under way when the server shuts us out have been paid for.
_POLL_S = 0.02


class ApiEngine:
    def __init__(self, name: str, server: ApiServer) -> None:
        self._name, self._server = name, server
        self._pace = Pace(server.requests_per_minute, server.tokens_per_minute)
        self._tasks: dict[int, asyncio.Task[None]] = {}
        self._reported: dict[str, str] = {}  # the model that answers, by route
        self._checked_after = 0  # this many lost connections
        self._failure: Exception | None = None
        self._has_failed = asyncio.Event()
        self._looks = 0

    def load(self) -> EngineInfo:
        self._model = model = asyncio.run(self._discover())
        self._reported[model.probe.route] = model.reported
        return EngineInfo(
            model.max_model_len or UNKNOWN_CONTEXT,
            MOST_AT_ONCE,
            max_num_batched_tokens=0,  # It has no steps to fill, so the worker keeps few requests waiting.
            has_chat_template=model.probe.route == discovery.CHAT,
            default_sampling_params={},
            is_pooling=model.probe.route == discovery.EMBEDDINGS,
            fingerprint={"engine": "api", "weights": model.digest(self._server.url)},
            shared_attention_reason="the model is behind an API",
        )

    async def _discover(self) -> RemoteModel:
        async with contextlib.aclosing(Caller(self._server, self._pace, print)) as caller:
            return await discovery.discover(caller, self._name)

    async def run(self, listener: Listener) -> NoReturn:
        """Raises a PoolError with the cause once the server will answer no more."""
        self._listener = listener
        self._caller = Caller(self._server, self._pace, listener.noticed)
        async with contextlib.aclosing(self._caller):
            try:
                await self._has_failed.wait()
                deadline = time.monotonic() + _LAST_ANSWERS_S
                while self._pace.under_way and time.monotonic() < deadline:
                    await asyncio.sleep(_POLL_S)
            finally:
                self.drop(list(self._tasks))
        assert self._failure
        raise self._failure

    def add(self, requests: Sequence[tuple[int, Body]]) -> None:
        for request_id, body in requests:
            self._tasks[request_id] = asyncio.create_task(self._serve(request_id, body))

    def drop(self, request_ids: Sequence[int]) -> None:
        for request_id in request_ids:
            if task := self._tasks.pop(request_id, None):
                task.cancel()

    def abort(self, request_ids: Sequence[int]) -> None:
        unfinished = [request_id for request_id in request_ids if request_id in self._tasks]
        self.drop(unfinished)
        for request_id in unfinished:
            self._listener.finished(request_id, aborted_answer())

    def current_load(self) -> Load:
        # Waiting for the server is no stall, and each request has a time-out of its own.
        self._looks += 1
        return Load(self._looks, len(self._tasks), self._pace.under_way, 0.0)

    def hurry(self, request_ids: Sequence[int]) -> None:
        """Few requests wait here, and the server's own order is out of our hands."""

    def started(self) -> set[int]:
        """Any of them may have been paid for, and another worker would only call the same server."""
        return set(self._tasks)

    def generated(self) -> dict[int, int]:
        return {}

    def sample_lengths(self) -> dict[int, dict[int, int]]:
        return {}

    async def _serve(self, request_id: int, body: Body) -> None:
        try:
            answer = await self._answer(body)
        except RequestError as error:
            answer = Answer(error=(error.code, error.message))
        except Exception as error:
            # The request stays unfinished, so a later run sends it again.
            self._failure = self._failure or error
            self._caller.hold(True)
            self._has_failed.set()
            return
        del self._tasks[request_id]
        self._listener.finished(request_id, answer)

    async def _answer(self, body: Body) -> Answer:
        if body.prompt_only:
            return Answer(task=PROMPT_ONLY) | prompt_of(body)
        if body.kept:
            return await self._top_up(body, body.kept)
        call = to_call(body, self._model)
        reply = await self._caller.until_answered(call, self._model.probe)
        if reply.verdict == "rejected" and (other_form := for_older_vllm(call, self._model)):
            reply = await self._caller.until_answered(other_form, self._model.probe)
        if reply.verdict == "answered":
            await self._check_the_model(call, reply)
        return to_answer(body, call, reply)

    async def _top_up(self, body: Body, kept: KeptSamples) -> Answer:
        """A server can draw more samples. Few would take a sample's tokens to go on from."""
        params = read_params(body.params, ANY_VOCABULARY)
        top_up = TopUp(kept, params.get("n", 1), can_continue=False)
        if not top_up.new:
            return top_up.answer([])
        rest = body.model_copy(update={"params": pack(params), "kept": None})
        ask_only_for(rest, top_up.new)
        return top_up.answer([await self._answer(rest)])

    async def _check_the_model(self, call: Call, reply: Reply) -> None:
        """An alias may move to another version, and a server that was down may come back with other weights."""
        now = discovery.reported_model(reply)
        before = self._reported.setdefault(call.route, now)
        lost_connections = self._caller.lost_connections
        if self._model.is_on_vllm and now == before and lost_connections > self._checked_after:
            listing = await self._caller.until_answered(discovery.LISTING, discovery.LISTING)
            before, now = self._model.card.get("root", ""), discovery.card_in(listing, self._name).get("root", "")
        if now and before and now != before:
            reason = f"the server at {self._server.url} now answers for {self._name} with {now}, and no longer {before}"
            raise PoolError(f"{reason}. The answers so far are kept", REFUSED)
        self._checked_after = lost_connections

    async def pause(self, *, clear_cache: bool) -> None:
        """What the server already has cannot be frozen, and is still answered."""
        self._caller.hold(True)

    async def resume(self) -> None:
        self._caller.hold(self._failure is not None)

    def check_can_sleep(self) -> None:
        raise _cannot("sleep")

    async def sleep(self, level: int) -> None:
        raise _cannot("sleep")

    async def wake(self, tags: list[str]) -> None:
        """It never sleeps."""

    async def check_weights(self, path: str) -> None:
        raise _cannot("reload_weights")

    async def load_weights(self, path: str | None) -> NoReturn:
        raise _cannot("reload_weights")

    async def add_adapter(self, name: str, path: str) -> None:
        raise _cannot("add_lora")

    async def remove_adapter(self, name: str) -> None:
        """It never has one."""

    async def ask(self, method: str, arguments: dict[str, Any]) -> Any:
        if method == "get_supported_tasks":
            return ["embed" if self._model.probe.route == discovery.EMBEDDINGS else "generate"]
        if method in ("model_info", "check_health", "download_adapter"):  # The worker has the answers to these.
            return None
        raise _cannot(method)


def _cannot(method: str) -> PoolError:
    return PoolError(f"{method}: it is not supported for this model, which is behind an API")
