"""Brings a worker's engine to the pool's state, from whatever state it is in.

The order is always the same: stop, wake, load weights, load adapters, and then sleep or go on.
"""

import asyncio
import threading
from collections.abc import Callable
from typing import Any

import msgpack

from promptmill.errors import PoolError, PromptmillError
from promptmill.protocol import limits
from promptmill.protocol import messages as m
from promptmill.protocol.bodies import Answer

from .engines import Engine
from .request_tracker import RequestTracker

_PARTS = ("weights", "kv_cache")
_POLL_S = 0.005
_FIRST_WORD_S = 1.0  # how long a new worker waits to hear whether the pool sleeps


class StateReconciler:
    def __init__(
        self,
        tracker: RequestTracker,
        on_change: Callable[[], None],
        give_up: Callable[[Exception], None],
        send_to_parent: Callable[..., None],
    ) -> None:
        self._send_to_parent = send_to_parent
        self._tracker, self._on_change, self._give_up = tracker, on_change, give_up
        self._wanted = m.PoolState()
        self._heard, self._awake = threading.Event(), threading.Event()
        self._changed = asyncio.Event()
        self._task: asyncio.Task[None] | None = None
        self._applied: m.Applied | None = None
        # The engine as it is.
        self.is_frozen = False
        self._asleep: set[str] = set()
        self._weights = m.Weights()
        self._weights_are_whole = True
        self._a_load_has_failed = False  # and none has succeeded since
        self._adapters: dict[str, m.Adapter] = {}
        self._earlier: dict[int, list[tuple[str, dict[int, int]]]] = {}  # for requests that outlive their weights

    def want(self, state: m.PoolState) -> None:
        self._wanted = state
        self._awake.clear() if state.sleep_level else self._awake.set()
        self._heard.set()
        self._changed.set()

    @property
    def pool_sleeps(self) -> bool:
        """Whether `wait_until_awake` would wait."""
        return bool(self._wanted.sleep_level)

    def wait_until_awake(self) -> None:
        """For the thread that loads the engine: while the pool sleeps, a trainer may hold the memory."""
        if self._heard.wait(_FIRST_WORD_S):
            self._awake.wait()

    def attach_engine(self, engine: Engine) -> None:
        self._tracker.state = "updating"
        self._changed.set()
        self._task = asyncio.create_task(self._keep(engine))

    def check_health(self) -> None:
        if self._applied and self._applied.error:
            raise PoolError(f"it takes no work until a control succeeds, such as reload_weights: {self._applied.error}")

    def with_weight_versions(self, request_id: int, answer: Answer) -> Answer:
        if self._weights.path is not None:
            answer["weights"] = self._weights.version
        if self._earlier and request_id in self._earlier:
            answer["earlier_weights"] = self._earlier.pop(request_id)
        return answer

    async def _keep(self, engine: Engine) -> None:
        while await self._changed.wait():
            self._changed.clear()
            state = self._wanted
            if self._applied is None or self._applied.state_id != state.id:
                self._show("updating", self._tracker.state_id)
                error = await self._try(engine, state)
                # Whoever starts a worker may not know what the pool was last told.
                if self._applied is None and error:
                    self._send_to_parent(notice=f"takes no work, since it cannot take on the pool's state: {error}")
                elif self._applied is None and state.weights.path:
                    self._send_to_parent(
                        notice=f"runs the pool's weights {state.weights.version}, from {state.weights.path}"
                    )
                self._applied = m.Applied(state.id, error)
            resting: m.WorkerState = "asleep" if state.sleep_level is not None else "paused"
            self._show("failed" if self._applied.error else resting if self.is_frozen else "ready", state.id)
            # The report goes first, so that `status` agrees with a control that has returned.
            await asyncio.sleep(0)
            self._tracker.session.send(self._applied)

    def _show(self, state: m.WorkerState, state_id: str) -> None:
        if self._tracker.state not in ("draining", "dead"):
            self._tracker.state, self._tracker.state_id = state, state_id
            self._on_change()

    async def _try(self, engine: Engine, state: m.PoolState) -> str | None:
        is_second_try = self._a_load_has_failed
        try:
            await self._apply(engine, state)
        except Exception as error:
            # A load that fails halfway can leave vLLM unable to load anything, and only a restart mends that.
            if is_second_try and self._a_load_has_failed:
                self._give_up(PoolError(f"the weights could not be restored: {describe(error)}"))
            return describe(error)
        return None

    async def _apply(self, engine: Engine, state: m.PoolState) -> None:
        new_weights = state.weights != self._weights
        asleep = set(_PARTS) - set(state.awake) if state.sleep_level else set()
        if state.weights.path and (new_weights or not (self._weights_are_whole or "weights" in asleep)):
            await engine.check_weights(state.weights.path)
        if state.sleep_level:
            engine.check_can_sleep()
        rests = state.paused or state.sleep_level is not None
        if rests or new_weights:
            await self._freeze(engine, state)

        # An engine sleeps all at once, so it first wakes if only some of it is asleep.
        to_sleep = bool(asleep - self._asleep)
        for part in _PARTS:
            if part in self._asleep and (to_sleep or part not in asleep):
                await engine.wake([part])
                self._asleep.remove(part)
        if "weights" not in self._asleep and (new_weights or not self._weights_are_whole):
            await self._load_weights(engine, state.weights)
        if not self._asleep:
            await self._load_adapters(engine, state.adapters)

        if to_sleep and state.sleep_level:
            await engine.sleep(state.sleep_level)
            self._asleep, self._weights_are_whole = set(_PARTS), state.sleep_level < 2
            if state.awake:  # it joined a pool that was half woken
                await self._apply(engine, state)
        elif self.is_frozen and not rests:
            await engine.resume()
            self.is_frozen = False

    async def _freeze(self, engine: Engine, state: m.PoolState) -> None:
        # Requests that an earlier pause kept stay kept, unless they are aborted.
        if state.mode == "abort" or (state.mode == "wait" and not self.is_frozen):
            if state.mode == "abort":
                engine.abort(list(self._tracker.runs))
            while self._tracker.runs:
                await asyncio.sleep(_POLL_S)
        if not self._asleep and (state.clear_cache or not self.is_frozen):
            self.is_frozen = True
            await engine.pause(clear_cache=state.clear_cache)

    async def _load_weights(self, engine: Engine, weights: m.Weights) -> None:
        self._weights_are_whole, self._adapters = False, {}
        self._a_load_has_failed = True
        loaded = await engine.load_weights(weights.path)
        if self._tracker.fingerprints:
            self._tracker.fingerprints.weights = loaded
        self._a_load_has_failed = False
        if weights != self._weights:
            self._earlier = {
                request_id: [*self._earlier.get(request_id, []), (self._weights.version, lengths)]
                for request_id, lengths in engine.sample_lengths().items()
            }
        self._weights, self._weights_are_whole = weights, True

    async def _load_adapters(self, engine: Engine, adapters: dict[str, m.Adapter]) -> None:
        for name in self._adapters.keys() - adapters.keys():
            await engine.remove_adapter(name)
            del self._adapters[name]
        for name, adapter in adapters.items():
            if self._adapters.get(name) != adapter:
                await engine.add_adapter(name, adapter.path)
                self._adapters[name] = adapter


def describe(error: BaseException) -> str:
    text = error.message if isinstance(error, PromptmillError) else f"{type(error).__name__}: {error}"
    return text[:2000].encode(errors="backslashreplace").decode()[:4000]


def pack_plainly(value: Any) -> bytes:
    """An engine's answer may hold anything. What has no plain form travels as its repr."""

    def plain(item: Any) -> Any:
        if hasattr(item, "tolist"):
            return item.tolist()
        return list(item) if isinstance(item, set | frozenset) else repr(item)

    packed: bytes = msgpack.packb(value, default=plain)
    if len(packed) > limits.OUTPUT_BYTES:
        raise PoolError(f"the answer has {len(packed):,} bytes, over the limit of {limits.OUTPUT_BYTES:,}")
    return packed
