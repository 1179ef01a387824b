"""Reads the input on a thread, since a caller's generator or a pipe may block for as long as it likes."""

import asyncio
import threading
from collections import deque
from collections.abc import Iterable
from contextlib import suppress

from promptmill.protocol.limits import MIB

from .rows import RunRow

_AHEAD_ROWS = 1024
_AHEAD_BYTES = 16 * MIB


class ReadAhead:
    """Call `take` until it gives nothing, and always `stop`."""

    def __init__(self, rows: Iterable[RunRow]) -> None:
        self._loop = asyncio.get_running_loop()
        self._rows: deque[RunRow] = deque()
        self._bytes = 0
        self._has_room = threading.Condition()
        self._arrived = asyncio.Event()
        self._has_ended = self._is_stopped = False
        self._error: BaseException | None = None
        threading.Thread(target=self._read, args=(rows,), name="promptmill-input", daemon=True).start()

    async def take(self) -> deque[RunRow]:
        """The rows that have been read since the last call, once there are any. Raises what reading raised."""
        await self._wait_for_news()
        with self._has_room:
            rows, self._rows, self._bytes = self._rows, deque(), 0
            self._has_room.notify()
        if self._error and not rows:
            raise self._error
        return rows

    async def has_news_within(self, timeout_s: float) -> bool:
        """Wait until `take` would return at once, and say whether it would."""
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout_s):
                await self._wait_for_news()
        return bool(self._rows or self._has_ended)

    async def _wait_for_news(self) -> None:
        while not (self._rows or self._has_ended):
            await self._arrived.wait()
            self._arrived.clear()

    def stop(self) -> None:
        """No more is read after the row that the thread may be waiting for."""
        with self._has_room:
            self._is_stopped = True
            self._has_room.notify()

    def _read(self, rows: Iterable[RunRow]) -> None:
        try:
            for row in rows:
                with self._has_room:
                    self._rows.append(row)
                    self._bytes += row.size_bytes + (len(row.request.body) if row.request else 0)
                    if len(self._rows) == 1:
                        self._wake()
                    while (len(self._rows) >= _AHEAD_ROWS or self._bytes > _AHEAD_BYTES) and not self._is_stopped:
                        self._has_room.wait()
                    if self._is_stopped:
                        return
        except BaseException as error:
            self._error = error
        self._has_ended = True
        self._wake()

    def _wake(self) -> None:
        with suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(self._arrived.set)
