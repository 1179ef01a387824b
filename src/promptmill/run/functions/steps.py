"""A row's slow work other than model calls, whose results are kept like answers."""

import asyncio
import inspect
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from functools import partial
from typing import Any

from promptmill.client.cache.answer_cache import STEP
from promptmill.client.cache.answer_file import CacheEntry
from promptmill.client.cache.keys import AnswerId, Content
from promptmill.client.transport.background_loop import in_thread
from promptmill.data.plain import pack_plain, unpack_plain
from promptmill.errors import UsageError
from promptmill.protocol.rows import OK
from promptmill.repeats import digest_of

from ..answers import AnswerSources
from .admission import Admission
from .background_work import BackgroundWork, Batcher
from .reach.graph import Reach
from .row_state import RowState
from .step_processes.pool import ProcessPool
from .step_values import NeedsThreadError, StepTimeoutError, as_plain, name_of, packed_result
from .turns_to_run import MOST_STEPS, TurnsToRun

_NOTICEABLE_S = 0.02
_GATHER_S = 0.02

_Work = Callable[[], Awaitable[bytes]]  # runs a step, and gives its packed result


class Steps:
    """Use it on the rows' loop, and always `close` it.

    Hashing what a step reaches holds up the loop, so that no row can change it meanwhile. `on_held_up` is told for how
    many seconds.
    """

    def __init__(
        self,
        sources: AnswerSources,
        admission: Admission,
        background: BackgroundWork,
        on_held_up: Callable[[float], None],
    ) -> None:
        self._sources, self._admission, self._background, self._on_held_up = sources, admission, background, on_held_up
        self._reach, self._processes, self._threads = Reach(), ProcessPool(background), TurnsToRun(MOST_STEPS)
        self._running = 0  # with those that wait for a process or a thread
        self._finder, self._keeper = Batcher(background, self._find), Batcher(background, self._keep)

    async def run(
        self,
        row: RowState,
        function: Callable[..., Any],
        arguments: tuple[Any, ...],
        version: Any,
        *,
        timeout: float | None = None,
        thread: bool = False,
    ) -> Any:
        """The result is always read back from its stored form, so that it is the same on a replay."""
        _check(function, arguments, timeout)
        try:
            started = time.monotonic()
            digest, work = self._prepare(row, function, arguments, version, timeout, thread)
            if time.monotonic() - started > _NOTICEABLE_S:
                self._on_held_up(time.monotonic() - started)
            return unpack_plain(await self._kept_or_made(row, digest, work))
        except NeedsThreadError as error:
            advice = "Give it `thread=True`, which runs it in this process"
            self._background.stop_the_run(UsageError(f"step: {name_of(function)} {error}. {advice}"))

    async def close(self) -> None:
        """A step that is running on a thread cannot be stopped, and is left to end by itself or with the program."""
        await self._processes.close()

    def _prepare(
        self,
        row: RowState,
        function: Callable[..., Any],
        arguments: tuple[Any, ...],
        version: Any,
        timeout: float | None,
        thread: bool,
    ) -> tuple[bytes, _Work]:
        reached, given = self._reach.of_function(function, row.row.index), self._reach.of_arguments(arguments)
        unhashable = reached.unhashable or given.unhashable
        if unhashable and version is None:
            advice = "Give the step a `version`, and change that whenever its results would change"
            message = f"step: {name_of(function)} reaches {unhashable}, and that cannot be hashed. {advice}"
            self._background.stop_the_run(UsageError(message))
        # `thread` counts too: a verifier that needs the main thread gives other results without it.
        options = pack_plain([as_plain("the version", function, version), bool(thread)])
        digest = digest_of(reached.digest + given.digest + options)
        if _is_async(function):
            return digest, partial(_on_the_loop, function, arguments, timeout)
        if thread:
            return digest, partial(self._on_a_thread, row, function, arguments, timeout)
        call = self._processes.pack(function, arguments, [reached, given])
        return digest, partial(self._processes.run, name_of(function), call, timeout, partial(_queued, row))

    async def _kept_or_made(self, row: RowState, digest: bytes, work: _Work) -> bytes:
        key = self._sources.keys.key(AnswerId(Content(digest), row.asked[digest], row.row.identity))
        row.asked[digest] += 1
        if self._sources.cache and (kept := await self._finder.add(key)):
            return kept.body
        self._running += 1
        try:
            with self._admission.stepping(row):
                packed = await work()
        finally:
            self._running -= 1
            _set_clock(row)
        if self._sources.cache:
            await self._keeper.add(CacheEntry(key, STEP, OK, packed))
        return packed

    async def _on_a_thread(
        self, row: RowState, function: Callable[..., Any], arguments: tuple[Any, ...], timeout: float | None
    ) -> bytes:
        """Each call has a new thread, so one that hangs takes none away from the others."""
        with _queued(row):
            await self._threads.take()
        try:
            call = in_thread(partial(function, *arguments), "promptmill-step")
            async with _time_limit(function, timeout):
                result = await asyncio.wrap_future(call)
                return packed_result(function, await result if inspect.isawaitable(result) else result)
        except StepTimeoutError:
            # If other code has held up the loop, the result may be there unread.
            if not call.done() or inspect.isawaitable(call.result()):
                raise
            return packed_result(function, call.result())
        finally:
            self._threads.give_back()

    async def _find(self, keys: list[bytes]) -> list[CacheEntry | None]:
        return await asyncio.to_thread(self._sources.cache.find, [(key, [STEP]) for key in keys])

    async def _keep(self, results: list[CacheEntry]) -> list[CacheEntry]:
        await asyncio.to_thread(self._sources.cache.add, results)
        # A commit costs more than a quick step, so while many are under way, the next batch is given time to fill.
        if self._running > 1:
            await asyncio.sleep(_GATHER_S)
        return results


def _check(function: Any, arguments: tuple[Any, ...], timeout: Any) -> None:
    if not callable(function):
        raise UsageError(f"step: give a function and then its arguments, not a {type(function).__name__}")
    if timeout is not None and not (isinstance(timeout, int | float) and timeout > 0):
        raise UsageError(f"timeout: give a number of seconds above 0, not {timeout!r}")
    as_plain("an argument", function, arguments)


def _is_async(function: Any) -> bool:
    """A decorator's plain wrapper around an async function counts too."""
    forms = function, inspect.unwrap(function), type(function).__call__
    return any(map(inspect.iscoroutinefunction, forms))


async def _on_the_loop(function: Callable[..., Any], arguments: tuple[Any, ...], timeout: float | None) -> bytes:
    async with _time_limit(function, timeout):
        result = function(*arguments)
        return packed_result(function, await result if inspect.isawaitable(result) else result)


@asynccontextmanager
async def _time_limit(function: Callable[..., Any], timeout: float | None) -> AsyncIterator[None]:
    try:
        async with asyncio.timeout(timeout) as limit:
            yield
    except TimeoutError:
        if timeout and limit.expired():
            raise StepTimeoutError(name_of(function), timeout) from None
        raise


@contextmanager
def _queued(row: RowState) -> Iterator[None]:
    """Waiting for a process or a thread does not count against a row."""
    row.queued_steps += 1
    _set_clock(row)
    try:
        yield
    finally:
        row.queued_steps -= 1
        _set_clock(row)


def _set_clock(row: RowState) -> None:
    """It runs while any of the row's steps does, since the others may be waiting for that one to be killed."""
    if row.steps and row.queued_steps == row.steps:
        row.stop_clock()
    elif not row.waiting:
        row.start_clock()
