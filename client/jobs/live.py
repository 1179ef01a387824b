"""A live call in flight: rows go in, from a list or a lazy source, and outputs come out."""

import asyncio
import contextlib
import threading
import time
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterator

from promptmill.errors import PoolError, UsageError, WaitTimeoutError
from promptmill.protocol import limits
from promptmill.protocol.bodies import Answer, unpack
from promptmill.protocol.rows import Output, Row

from ..transport.connection import Connection
from ..transport.live_job_state import LiveJobState
from ..transport.token_stream import Stream

# How far a lazy source is read ahead of what the broker has.
AHEAD_ROWS = 16_384
AHEAD_BYTES = 64 * limits.MIB
# Its rows are gathered, to be sorted together, until it pauses or this long has passed.
_PAUSE_S, _GATHER_S = 0.005, 0.25


class LiveCall:
    """It may be made on any thread. Its methods run on the connection's loop."""

    def __init__(self, connection: Connection, model: str | None, priority: int, timeout_s: float | None) -> None:
        self._connection = connection
        self._changed = asyncio.Event()
        self.record = LiveJobState(model, priority, self._changed.set)
        self._timeout_s = timeout_s
        self._deadline = None if timeout_s is None else time.monotonic() + timeout_s
        self._source_error: BaseException | None = None
        self._pump: asyncio.Task[None] | None = None
        self._opened = self._is_closed = False

    def add(self, rows: list[Row], *, last: bool = False, ahead: bool = False) -> range:
        if self.record.error:
            raise self.record.error
        if not self._opened:
            self._connection.open(self.record)
            self._opened = True
        indices = self.record.add(rows, ahead=ahead)
        self.record.closed = last  # only now, since another thread may be asking whether it is over
        self._connection.touch(self.record)
        return indices

    async def feed(self, rows: list[Row], *, last: bool = False) -> None:
        """As `add`, for a caller that can wait. A call that reuses answers looks them up here."""
        self.add(rows, last=last)

    @contextlib.asynccontextmanager
    async def within_timeout(self) -> AsyncIterator[None]:
        """For whatever the call must wait for before its rows can go in."""
        try:
            async with asyncio.timeout(self._deadline and self._deadline - time.monotonic()):
                yield
        except TimeoutError:
            raise WaitTimeoutError(f"no worker had answered after {self._timeout_s:g} s") from None

    def has_waited(self, seconds: float) -> None:
        """For a call that was held back before it was made. That time counts against its timeout."""
        if self._deadline:
            self._deadline -= seconds

    def when_ended(self, callback: Callable[[], None]) -> None:
        """Once it has all its outputs or has failed, whether or not its reader has come for them."""

        def on_change() -> None:
            self._changed.set()
            if self.record.is_complete or self.record.error:
                self.record.on_change = self._changed.set
                callback()

        self.record.on_change = on_change

    def abort(self, tickets: list[int]) -> None:
        self._connection.abort(self.record, tickets)

    async def parts(self, row: Row) -> AsyncIterator[tuple[Answer, bool]]:
        """Run one request, and yield its answer each time that it has grown, with whether it is whole."""
        stream = self.record.stream = Stream()
        self.add([row], last=True)
        while (outputs := await self.next_outputs()) is not None:
            stream.has_news = False
            yield (unpack(outputs[0].body), True) if outputs else (stream.answer, False)

    def draw_from(self, source: Iterator[Row]) -> None:
        self.add([])
        self._pump = asyncio.create_task(self._draw(_Reader(source, self.record)))

    async def next_outputs(self, wait_s: float | None = None) -> list[Output] | None:
        """What has finished, which is nothing if `wait_s` passes first. None once the call is over."""
        record = self.record
        if record.is_over or self._is_closed:
            return None
        until = min(filter(None, [self._deadline, wait_s is not None and time.monotonic() + wait_s]), default=None)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(until and until - time.monotonic()):
                while not self._has_news():
                    self._changed.clear()
                    await self._changed.wait()
        if self._deadline and time.monotonic() >= self._deadline and not record.is_over:
            unfinished = record.counts.queued - record.counts.finished
            if unfinished or not record.closed:
                raise WaitTimeoutError(f"{unfinished:,} requests were unfinished after {self._timeout_s:g} s")
        if not record.unread and not self._is_closed and (error := record.error or self._source_error):
            raise error
        if record.paused:
            self._connection.touch(record)
        return record.read()

    def _has_news(self) -> bool:
        record = self.record
        streamed = record.stream and record.stream.has_news
        return bool(record.unread or streamed or record.error or record.is_over or self._source_error)

    def close(self) -> None:
        """Cancels whatever is unfinished."""
        self._is_closed = True
        if self._pump:
            self._pump.cancel()
        self._connection.end(self.record)
        self.record.fail(PoolError("the call was closed", "closed"))

    async def _draw(self, reader: "_Reader") -> None:
        try:
            while not (self.record.closed or self.record.error):
                await reader.gather()
                ended = reader.ended
                await self.feed(reader.take(), last=ended and reader.error is None)
                if ended and reader.error:
                    raise reader.error
        except Exception as error:
            self._source_error = error
            self._changed.set()
        finally:
            reader.stop()


class _Reader:
    """Reads the source on a thread, since a caller's generator may block for as long as it likes."""

    def __init__(self, source: Iterator[Row], record: LiveJobState) -> None:
        self._source, self._record = source, record
        self._loop = asyncio.get_running_loop()
        self._rows: deque[Row] = deque()
        self._read_bytes = self._taken_bytes = 0  # each is written by one thread only
        self._arrived = asyncio.Event()
        self._stopped = threading.Event()
        self.ended = False
        self.error: Exception | None = None
        threading.Thread(target=self._read, name="promptmill-input", daemon=True).start()

    async def gather(self) -> None:
        while not (self._rows or self.ended):
            await self._arrived.wait()
            self._arrived.clear()
        seen, until = 0, time.monotonic() + _GATHER_S
        while len(self._rows) > seen and not self.ended and time.monotonic() < until:
            seen = len(self._rows)
            await asyncio.sleep(_PAUSE_S)

    def take(self) -> list[Row]:
        rows = [self._rows.popleft() for _ in range(len(self._rows))]
        self._taken_bytes += sum(len(row.body) for row in rows)
        return rows

    def stop(self) -> None:
        self._stopped.set()

    def _has_room(self) -> bool:
        record = self._record
        ahead_bytes = record.unsent_bytes + self._read_bytes - self._taken_bytes
        return not record.paused and record.unsent + len(self._rows) < AHEAD_ROWS and ahead_bytes < AHEAD_BYTES

    def _read(self) -> None:
        try:
            for row in self._source:
                self._read_bytes += len(row.body)
                self._rows.append(row)
                if len(self._rows) == 1:
                    self._wake()
                while not (self._has_room() or self._stopped.wait(0.01)):
                    pass
                if self._stopped.is_set():
                    return
        except Exception as error:
            self.error = error
        except BaseException as error:  # such as SystemExit, which would stop the client's loop
            self.error = UsageError(f"prompts: reading them raised {error!r}")
        self.ended = True
        self._wake()

    def _wake(self) -> None:
        with contextlib.suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(self._arrived.set)
