"""Gets a call its answer: a kept one if there is one, and otherwise from the pool."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import NamedTuple

from promptmill.client.cache.answer_cache import KeptAnswers
from promptmill.client.cache.answer_file import Kept
from promptmill.client.cache.calls import KeepingCall
from promptmill.client.cache.fingerprints import PoolStamps
from promptmill.client.cache.keys import Draw, Keys, Lora, redrawn, with_seed
from promptmill.client.core import ClientCore
from promptmill.client.jobs.coverage import CoverageWatch
from promptmill.protocol.bodies import Answer, unpack
from promptmill.protocol.cache_costs import CacheCosts
from promptmill.protocol.rows import Output, Row

from .admission import Gate
from .background_work import Batcher, Tasks
from .channel import Channel, on_loop
from .row_state import Call, RowState
from .trace import CallLog
from .window import Window

_SIZES_EVERY_S = 0.5
_CLOSE_S = 30.0


@dataclass(frozen=True)
class Sources:
    """Where answers come from."""

    core: ClientCore
    kept: KeptAnswers
    stamps: PoolStamps
    keys: Keys
    priority: int = 0
    retry_failed: bool = False
    start_workers: Callable[[], None] = lambda: None  # it is called before a request goes to the pool


class Ask(NamedTuple):
    """A request, with how often it may be drawn again."""

    model: str | None
    request: Row
    draw: Draw
    samples: int = 1
    retries: int = 0


@dataclass
class Totals:
    """Counts one run's answers. The tokens are of those that were made."""

    reused: int = 0
    made: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    first_sent_at: float | None = None  # when a worker was first there to take one


class Calls:
    """It belongs to the pipeline's loop. Always `close` it."""

    def __init__(self, sources: Sources, window: Window, tasks: Tasks, trace: CallLog | None, totals: Totals) -> None:
        self._sources, self._window, self._tasks, self._trace, self._totals = sources, window, tasks, trace, totals
        self._connection_loop = sources.core.connection.loop
        self._gates: dict[str | None, Gate] = {}
        self._coverage = CoverageWatch()
        self._carriers: list[asyncio.Task[None]] = []
        self._finders: dict[tuple[str | None, Lora | None], Batcher[bytes, tuple[Kept | None, Sequence[str]]]] = {}

    async def draw(self, row: RowState, ask: Ask, accept: Callable[[Answer], Awaitable[bool]]) -> Answer:
        """Return the first answer that is accepted, or else the last one.

        Kept draws are tried also beyond `retries`, since `retry_failed` may have added them.
        """
        last: Answer = {}
        made = 0
        for attempt in count():
            has_crashed = "error" in last and last["error"][0] == "engine_crash"
            may_retry = self._sources.retry_failed and made <= (0 if has_crashed else ask.retries)
            found = await self._answer(
                row, ask, attempt, may_run=may_retry or (attempt <= ask.retries and not has_crashed)
            )
            if found is None:
                break
            last, made = found[0], made + (not found[1])
            self._coverage.note(last)
            if self._trace:
                self._trace.write(row.row.index, ask.model, self._request(ask, attempt), attempt, *found)
            if await accept(last):
                return last
            if not ("outputs" in last and not last.get("aborted")) and last.get("error", "?")[0] != "engine_crash":
                break  # It was refused, and another draw would be too.
        return last

    @contextmanager
    def stepping(self, row: RowState) -> Iterator[None]:
        """A row that waits for a step gives up its share of the caches."""
        is_counted = bool(row.gate) and not row.steps
        row.steps += 1
        self._window.stepping_rows += is_counted
        resting = [hold for hold in row.holds if hold.is_answered]
        for hold in resting:
            hold.use.release(hold)
        self._wake_gates()
        try:
            yield
        finally:
            row.steps -= 1
            self._window.stepping_rows -= is_counted
            for hold in resting:
                if hold in row.holds:
                    hold.use.count(hold)
            self._wake_gates()

    def admit_now(self, row: RowState) -> None:
        """Admit it now, if it is parked."""
        if row.parked:
            row.parked[0].gate.admit(row)

    def end(self, row: RowState) -> None:
        """Cancel whatever calls it has left."""
        row.is_over = True
        for call in [*row.parked, *row.running]:
            call.output.cancel()
        row.parked.clear()
        for hold in row.holds:
            hold.use.release(hold)
        row.holds.clear()
        if row.gate:
            row.gate.end(row)
        self._wake_gates()

    async def close(self) -> None:
        """Cancels the calls that are running, and waits until those that have finished are kept."""
        self._coverage.finish()
        for gate in self._gates.values():
            gate.channel.close()
        if self._carriers:
            await asyncio.wait(self._carriers, timeout=_CLOSE_S)

    async def _answer(self, row: RowState, ask: Ask, attempt: int, *, may_run: bool) -> tuple[Answer, bool] | None:
        """Return the answer with whether it was reused, or None if none is kept and it may not run."""
        sources, draw = self._sources, ask.draw._replace(attempt=attempt) if attempt else ask.draw
        model, key = ask.model or sources.core.model, b""
        stamps: Sequence[str] = ()
        if sources.kept:
            if not row.gate:
                row.stop_clock()  # The first look may wait for a model to load.
            kept, stamps = await self._finder(model, draw.content.lora).add(key := sources.keys.key(draw))
            if not (row.gate or row.parked):
                row.start_clock()
            if kept:
                self._totals.reused += 1
                return unpack(kept.body), True
        if row.is_over:
            raise asyncio.CancelledError
        if not may_run:
            return None
        request = self._request(ask, attempt)
        call = Call(
            row, self._gate(model), request, ask.samples, key, stamps, asyncio.get_running_loop().create_future()
        )
        call.gate.submit(call)
        try:
            output = await call.output
        except asyncio.CancelledError:
            call.gate.cancel(call)
            raise
        return self._count_and_unpack(output), False

    def _request(self, ask: Ask, attempt: int) -> Row:
        return with_seed(redrawn(ask.request, attempt), self._sources.keys.seed_for(ask.draw._replace(attempt=attempt)))

    def _count_and_unpack(self, output: Output) -> Answer:
        totals = self._totals
        totals.made += 1
        totals.first_sent_at = totals.first_sent_at or time.monotonic()
        totals.prompt_tokens += output.prompt_tokens
        totals.cached_tokens += output.cached_tokens
        totals.output_tokens += output.output_tokens
        answer: Answer = unpack(output.body)
        return answer

    def _finder(self, model: str | None, lora: Lora | None) -> Batcher[bytes, tuple[Kept | None, Sequence[str]]]:
        async def find(keys: list[bytes]) -> list[tuple[Kept | None, Sequence[str]]]:
            stamps = await on_loop(self._connection_loop, self._sources.stamps.get(model, lora))
            found = await asyncio.to_thread(self._sources.kept.find, [(key, stamps) for key in keys])
            return [(kept, stamps) for kept in found]

        if (model, lora) not in self._finders:
            self._finders[model, lora] = Batcher(self._tasks, find)
        return self._finders[model, lora]

    def _gate(self, model: str | None) -> Gate:
        if model not in self._gates:
            gate = self._gates[model] = Gate(self._window, partial(self._open_channel, model))
            self._carriers.append(self._tasks.start(gate.channel.carry()))
            self._tasks.start(self._run_gate(model, gate))
        return self._gates[model]

    def _open_channel(self, model: str | None, on_output: Callable[[Call, Output], None]) -> Channel:
        def deliver(call: Call, output: Output) -> None:
            on_output(call, output)
            self._wake_gates()

        sources = self._sources
        live = KeepingCall(sources.core.connection, model, sources.priority, None, sources.kept)
        return Channel(live, self._connection_loop, bool(sources.kept), deliver)

    async def _run_gate(self, model: str | None, gate: Gate) -> None:
        """Workers come and go, so the gate's sizes follow them."""
        await asyncio.to_thread(self._sources.start_workers)
        await self._resize_gate(model, gate)
        self._tasks.start(gate.admit_rows())
        while True:
            await asyncio.sleep(_SIZES_EVERY_S)
            await self._resize_gate(model, gate)

    async def _resize_gate(self, model: str | None, gate: Gate) -> None:
        workers = (await on_loop(self._connection_loop, self._sources.core.overview()))["workers"]
        ready = [worker for worker in workers if worker["state"] == "ready" and model in (None, worker["model"])]
        if ready and self._totals.first_sent_at is None:
            self._totals.first_sent_at = time.monotonic()
        cache_tokens = sum(worker["cache_tokens"] for worker in ready if not worker["side"])
        costs = CacheCosts(**ready[0]["cache_costs"]) if ready else CacheCosts()
        gate.set_sizes(sum(worker["max_num_seqs"] for worker in ready), cache_tokens, costs)

    def _wake_gates(self) -> None:
        for gate in self._gates.values():
            gate.changed.set()
