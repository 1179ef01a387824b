"""One model's live job, which runs on the connection's loop, as the rows' loop uses it.

Answers are kept on the connection's side, so a function that holds up its own loop loses none in a crash.
"""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from itertools import count, groupby
from typing import Any

from promptmill.client.cache.calls import KeepingCall
from promptmill.errors import PoolError
from promptmill.protocol.rows import Output

from ..answers import AnswerSources
from .row_state import Call


class Channel:
    """`on_output` is called on the rows' loop, once for each call that was sent. `carry` must be running."""

    def __init__(
        self, sources: AnswerSources, model: str | None, priority: int, on_output: Callable[[Call, Output], None]
    ) -> None:
        self._sources, self._on_output = sources, on_output
        self._live = KeepingCall(sources.core.connection, model, priority, None, sources.cache)
        self.record = self._live.record
        self._rows_loop, self._connection_loop = asyncio.get_running_loop(), sources.core.connection.loop
        self._tickets = count()  # as the live job numbers them
        self._sent: dict[int, Call] = {}
        self._outbox: list[tuple[Call, bool]] = []
        self._aborts: list[int] = []

    def send(self, call: Call, *, ahead: bool) -> None:
        """Whatever is sent in one turn of the loop crosses together."""
        self._flush_soon()
        call.ticket = next(self._tickets)
        self._sent[call.ticket] = call
        self._outbox.append((call, ahead))

    def abort(self, call: Call) -> None:
        """The call still gets an output."""
        assert call.ticket is not None
        self._flush_soon()
        self._aborts.append(call.ticket)

    async def carry(self) -> None:
        """Returns after `close`, once every answer that had arrived is kept. Raises what ends the live job."""
        await self._sources.on_connection(self._pump())

    def close(self) -> None:
        """Cancels the calls that are running."""
        _call_soon(self._connection_loop, self._live.close)

    def _flush_soon(self) -> None:
        if not (self._outbox or self._aborts):
            self._rows_loop.call_soon(self._flush)

    def _flush(self) -> None:
        _call_soon(self._connection_loop, self._add, self._outbox, self._aborts)
        self._outbox, self._aborts = [], []

    def _deliver(self, outputs: list[Output]) -> None:
        for output in outputs:
            self._on_output(self._sent.pop(output.ticket), output)

    # These run on the connection's loop.

    def _add(self, calls: list[tuple[Call, bool]], aborts: list[int]) -> None:
        live = self._live
        if self._sources.cache:
            live.keys |= {call.ticket or 0: (call.key, call.fingerprints) for call, _ in calls}
        try:
            for ahead, some in groupby(calls, key=lambda pair: pair[1]):
                live.add([call.request for call, _ in some], ahead=ahead)
            if aborts:
                live.abort(aborts)
        except PoolError as error:
            live.record.fail(error)

    async def _pump(self) -> None:
        try:
            while (outputs := await self._live.next_outputs()) is not None:
                _call_soon(self._rows_loop, self._deliver, outputs)
        finally:
            self._live.close()
        await self._live.keep(self._live.record.read())


def _call_soon(loop: asyncio.AbstractEventLoop, function: Callable[..., object], *arguments: Any) -> None:
    with suppress(RuntimeError):  # the loop has closed
        loop.call_soon_threadsafe(function, *arguments)
