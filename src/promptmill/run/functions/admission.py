"""Decides when a row's first call goes to a model. Its later calls go at once, and ahead of those of new rows.

A row is admitted while the engines have room, and while the contexts of the rows under way fit their caches. The rows
that wait are sorted by prefix.
"""

import asyncio
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from promptmill.protocol.cache_costs import CacheCosts
from promptmill.protocol.order import FAMILY_KEY_BYTES, ranks
from promptmill.protocol.rows import Output

from ..answers import AnswerSources, Totals
from .background_work import BackgroundWork
from .cache_use import CacheUse
from .channel import Channel
from .row_state import Call, Reservation, RowState
from .window import Window

_CACHE_SHARE = 0.9
_SPARE_SEQUENCES = 32
# Long prompts are gathered, to be sorted together, until they pause or this long has passed.
_POLL_S, _PAUSE_S, _GATHER_S = 0.005, 0.1, 2.0
_NEXT_TURNS_S = 0.1  # the longest that new rows wait for the next calls of those that have just had an answer
_SIZES_EVERY_S = 0.5
_CLOSE_S = 30.0


@dataclass
class _Model:
    """One model's room, and the rows that wait for it."""

    channel: Channel
    cache: CacheUse = field(default_factory=CacheUse)
    max_sequences: int = 0  # of all its ready workers together, like `cache_tokens`
    cache_tokens: int = 0
    workers: int = 0  # that have a cache of their own to fill
    sequences: int = 0  # of the calls that are running
    just_answered: list[RowState] = field(default_factory=list)
    # What arrives while one segment is being admitted is sorted as the next.
    segment: deque[RowState] = field(default_factory=deque)
    arrivals: list[RowState] = field(default_factory=list)
    arrived_at: float = 0.0
    # It has given its GPUs to another model. One call is sent, so that the pool knows of the need, and the rest gather.
    is_away: bool = False
    gathered: deque[Call] = field(default_factory=deque)
    running: set[Call] = field(default_factory=set)
    changed: asyncio.Event = field(default_factory=asyncio.Event)


class Admission:
    """Runs the calls that have no kept answer. Use it on the rows' loop, and always `close` it."""

    def __init__(
        self, sources: AnswerSources, priority: int, window: Window, background: BackgroundWork, totals: Totals
    ) -> None:
        self._sources, self._priority, self._window = sources, priority, window
        self._background, self._totals = background, totals
        self._models: dict[str | None, _Model] = {}
        self._carriers: list[asyncio.Task[None]] = []

    async def run(self, call: Call) -> Output:
        """Wait for the call's turn, and then for its output."""
        row, model = call.row, self._model(call.model)
        if row.is_admitted:
            self._send_in_turn(call)
        else:
            if not row.waiting:
                model.arrivals.append(row)
                model.arrived_at = time.monotonic()
                model.changed.set()
            row.waiting.append(call)
            row.stop_clock()
            self._window.wait(row, len(call.request.body))
        try:
            return await call.output
        except asyncio.CancelledError:
            self._withdraw(call)
            raise
        finally:
            self._end_wait_for_turn(call)

    def admit(self, row: RowState) -> None:
        """Send the row's waiting calls, if it has any, whatever room there is."""
        if not row.waiting:
            return
        calls, row.waiting = row.waiting, []
        row.is_admitted, row.first_model = True, calls[0].model
        self._window.admit(row)
        # Without a worker, its clock starts with its first answer.
        if self._models[row.first_model].max_sequences:
            row.start_clock()
        for call in calls:
            self._send_in_turn(call)

    @contextmanager
    def asking_about(self, row: RowState, name: str | None) -> Iterator[None]:
        """For a question to a model's worker. The time that it needs to load, or to get its turn, is not the row's."""
        may_be_away = self._window.has_turns and (name not in self._models or self._models[name].is_away)
        if may_be_away:
            self._set_aside(row)
        elif not row.is_admitted:
            row.stop_clock()
        try:
            yield
        finally:
            if may_be_away:
                self._take_back(row)
            elif not (row.is_admitted or row.waiting):
                row.start_clock()

    @contextmanager
    def stepping(self, row: RowState) -> Iterator[None]:
        """A row that waits for a step gives up its share of the caches."""
        is_counted = row.is_admitted and not row.steps
        row.steps += 1
        self._window.stepping_rows += is_counted
        resting = [reservation for reservation in row.reservations if reservation.is_answered]
        for reservation in resting:
            self._cache_of(reservation).release(reservation)
        self._wake()
        try:
            yield
        finally:
            row.steps -= 1
            self._window.stepping_rows -= is_counted
            for reservation in resting:
                if reservation in row.reservations:
                    self._cache_of(reservation).count(reservation)
            self._wake()

    def end(self, row: RowState) -> None:
        """Cancel whatever calls the row has left."""
        row.is_over = True
        for call in [*row.waiting, *row.running, *row.out_of_turn]:
            call.output.cancel()
        row.waiting.clear()
        for reservation in row.reservations:
            self._cache_of(reservation).release(reservation)
        row.reservations.clear()
        if row.is_admitted:
            self._models[row.first_model].cache.note_end(row)
        self._wake()

    async def close(self) -> None:
        """Cancel the calls that are running, and wait until those that have finished are kept."""
        for model in self._models.values():
            model.channel.close()
        if self._carriers:
            await asyncio.wait(self._carriers, timeout=_CLOSE_S)

    def _model(self, name: str | None) -> _Model:
        if name not in self._models:
            channel = Channel(self._sources, name, self._priority, self._finish)
            self._totals.live_jobs.append(channel.record)
            self._models[name] = _Model(channel)
            self._carriers.append(self._background.start(channel.carry()))
            self._background.start(self._follow_workers(name, self._models[name]))
        return self._models[name]

    async def _follow_workers(self, name: str | None, model: _Model) -> None:
        """Workers come and go, so the model's room follows them."""
        await asyncio.to_thread(self._sources.start_workers, None)
        await self._measure_room(name, model)
        self._background.start(self._admit_rows(model))
        while True:
            await asyncio.sleep(_SIZES_EVERY_S)
            await self._measure_room(name, model)

    async def _measure_room(self, name: str | None, model: _Model) -> None:
        overview = await self._sources.on_connection(self._sources.core.overview())
        workers = overview["workers"]
        ready = [worker for worker in workers if worker["state"] == "ready" and name in (None, worker["model"])]
        model.cache_tokens = sum(worker["cache_tokens"] for worker in ready if not worker["side"])
        model.workers = sum(not worker["side"] for worker in ready)
        model.cache.costs = CacheCosts(**ready[0]["cache_costs"]) if ready else CacheCosts()
        model.max_sequences = sum(worker["max_num_seqs"] for worker in ready)
        takes_turns = any(each["takes_turns"] for each in overview["models"] if each["name"] == name)
        self._window.has_turns |= takes_turns
        was_away, model.is_away = model.is_away, takes_turns and not ready
        for call in model.running if model.is_away else ():
            self._begin_wait_for_turn(call)
        model.changed.set()
        if was_away and ready and self._sources.cache:
            # Kept answers may have been found by a remembered fingerprint, which can be checked only during its turn.
            await self._sources.on_connection(self._sources.fingerprints.get(name, None))

    async def _admit_rows(self, model: _Model) -> None:
        while await model.changed.wait():
            model.changed.clear()
            await self._let_next_turns_pass(model)
            while model.gathered and (model.gathered[0].output.done() or self._has_room_for(model.gathered[0])):
                self._send_gathered(model.gathered.popleft())
            while (model.segment or model.arrivals) and not model.gathered:
                if not model.segment:
                    await self._gather(model)
                    model.segment, model.arrivals = _in_running_order(model.arrivals, model.cache), []
                elif not model.segment[0].waiting or self._may_admit(model.segment[0]):
                    self.admit(model.segment.popleft())
                else:
                    break

    async def _let_next_turns_pass(self, model: _Model) -> None:
        """A cache drops what was used longest ago. That would be their contexts, and not those of the rows that ended.

        The workers' answers come out of step, so rows often end while others are about to make their next call.
        """
        rows, model.just_answered = model.just_answered, []
        until = time.monotonic() + _NEXT_TURNS_S
        while rows and (model.segment or model.arrivals) and time.monotonic() < until:
            if rows[-1].running or rows[-1].is_over or rows[-1].steps:
                rows.pop()
            else:
                await asyncio.sleep(_POLL_S)

    def _may_admit(self, row: RowState) -> bool:
        is_held_back = self._window.has_too_many_steps or self._window.has_gathered_enough
        return not is_held_back and self._has_room_for(row.waiting[0])

    def _has_room_for(self, call: Call) -> bool:
        model = self._models[call.model]
        # Always, since the rows under way may be waiting for a lock that a waiting row holds.
        if not model.running:
            return True
        # Twice what can run, so that the engines always have the next ones at hand.
        if not model.max_sequences or model.sequences >= 2 * model.max_sequences + _SPARE_SEQUENCES:
            return False
        is_bounded = model.cache_tokens and model.cache.matters
        return not is_bounded or model.cache.tokens_with(call) <= _CACHE_SHARE * model.cache_tokens

    async def _gather(self, model: _Model) -> None:
        if any(len(row.waiting[0].request.key) >= FAMILY_KEY_BYTES for row in model.arrivals if row.waiting):
            until = time.monotonic() + _GATHER_S
            while not self._window.is_settled and time.monotonic() < min(until, model.arrived_at + _PAUSE_S):
                await asyncio.sleep(_POLL_S)

    def _send_in_turn(self, call: Call) -> None:
        model = self._model(call.model)
        if model.is_away or model.gathered:
            self._begin_wait_for_turn(call)
            model.gathered.append(call)
            model.changed.set()
        else:
            self._send(call)

    def _send_gathered(self, call: Call) -> None:
        if not call.output.done():
            self._send(call)
            if not self._models[call.model].is_away:
                self._end_wait_for_turn(call)

    def _begin_wait_for_turn(self, call: Call) -> None:
        if call not in call.row.out_of_turn and not call.output.done():
            call.row.out_of_turn.add(call)
            self._set_aside(call.row)

    def _end_wait_for_turn(self, call: Call) -> None:
        if call in call.row.out_of_turn:
            call.row.out_of_turn.remove(call)
            self._take_back(call.row)

    def _set_aside(self, row: RowState) -> None:
        """Its clock stands, and it gives up its share of the caches, which a swap empties."""
        row.awaited_models += 1
        row.stop_clock()
        self._window.set_aside(row)
        self._give_up_answered(row)

    def _take_back(self, row: RowState) -> None:
        row.awaited_models -= 1
        if not row.awaited_models:
            self._window.take_back(row)
            if not row.waiting:
                row.start_clock()
            self._wake()

    def _give_up_answered(self, row: RowState) -> None:
        for reservation in [each for each in row.reservations if each.is_answered]:
            # No row ends during the first turn, and the estimate must learn from some.
            self._cache_of(reservation).note_end(row)
            self._cache_of(reservation).release(reservation)
            row.reservations.remove(reservation)
        self._wake()

    def _send(self, call: Call) -> None:
        row, model = call.row, self._models[call.model]
        self._window.running_rows += not row.running
        row.running.add(call)
        model.running.add(call)
        model.sequences += call.samples
        # The call's context takes the place of its row's answered ones.
        for earlier in [reservation for reservation in row.reservations if reservation.is_answered]:
            model.cache.note_next_call(call, earlier)
            self._cache_of(earlier).release(earlier)
            row.reservations.remove(earlier)
        model.cache.reserve_for(call)
        model.channel.send(call, ahead=row.first_tokens > 0)

    def _withdraw(self, call: Call) -> None:
        row = call.row
        if call in row.waiting:
            row.waiting.remove(call)
            if not row.waiting:
                row.start_clock()
        elif call in row.running:
            self._models[call.model].channel.abort(call)

    def _finish(self, call: Call, output: Output) -> None:
        row, model = call.row, self._models[call.model]
        row.running.remove(call)
        model.running.remove(call)
        self._window.running_rows -= not row.running
        model.sequences -= call.samples
        model.cache.note_answer(call, output)
        if model.workers > 1 and model.cache.matters:
            model.just_answered.append(row)
        if any(other is not call for other in row.out_of_turn):
            self._give_up_answered(row)
        row.start_clock()
        if not call.output.done():
            call.output.set_result(output)
        self._wake()

    def _cache_of(self, reservation: Reservation) -> CacheUse:
        return self._models[reservation.model].cache

    def _wake(self) -> None:
        for model in self._models.values():
            model.changed.set()


def _in_running_order(rows: list[RowState], cache: CacheUse) -> deque[RowState]:
    rows = [row for row in rows if row.waiting]
    requests = [row.waiting[0].request for row in rows]
    groups, keys = (row.row.group for row in rows), (request.key for request in requests)
    places = sorted(zip(groups, ranks(requests), keys, range(len(rows)), strict=True))
    in_order = deque(rows[number] for *_, number in places)
    # The cache is held back until a few rows have ended, which takes long if the longest answers start first.
    if len({request.max_tokens for request in requests}) > 1:
        in_order.rotate(min(cache.rows_to_learn_from, len(in_order)))
    return in_order
