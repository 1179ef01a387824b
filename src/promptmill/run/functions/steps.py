"""A row's slow work other than model calls, whose results are kept like answers."""

import asyncio
import inspect
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, NoReturn

from promptmill.client.cache.answer_cache import STEP
from promptmill.client.cache.answer_file import CacheEntry
from promptmill.client.cache.keys import AnswerId, Content
from promptmill.data.cells import RowError
from promptmill.data.plain import pack_plain, plain, unpack_plain
from promptmill.errors import UsageError
from promptmill.protocol.rows import OK
from promptmill.repeats import digest_of

from ..answers import AnswerSources
from .admission import Admission
from .background_work import BackgroundWork, Batcher
from .reach.graph import Reach
from .row_state import RowState

THREADS = 64


class Steps:
    """Use it on the rows' loop, and always `close` it."""

    def __init__(self, sources: AnswerSources, admission: Admission, background: BackgroundWork) -> None:
        self._sources, self._admission = sources, admission
        self._background, self._reach = background, Reach()
        self._threads = ThreadPoolExecutor(THREADS, "promptmill-step")
        self._finder, self._keeper = Batcher(background, self._find), Batcher(background, self._keep)

    async def run(self, row: RowState, function: Callable[..., Any], arguments: tuple[Any, ...], version: Any) -> Any:
        """The result is always read back from its stored form, so that it is the same on a replay."""
        if not callable(function):
            raise UsageError(f"step: give a function and then its arguments, not a {type(function).__name__}")
        name = _name_of(function)
        _plain(f"an argument of {name}", arguments)
        reached, given = self._reach.of_function(function, row.row.index), self._reach.of_arguments(arguments)
        if version is None and (unhashable := reached.unhashable or given.unhashable):
            self._stop_the_run(
                f"step: {name} reaches {unhashable}, and that cannot be hashed. Give the step a `version`, and change "
                "it whenever that changes"
            )
        digest = digest_of(reached.digest + given.digest + pack_plain(_plain(f"the version of {name}", version)))
        key = self._sources.keys.key(AnswerId(Content(digest), row.asked[digest], row.row.identity))
        row.asked[digest] += 1
        if self._sources.cache and (kept := await self._finder.add(key)):
            return unpack_plain(kept.body)
        with self._admission.stepping(row):
            if inspect.iscoroutinefunction(function):
                result = function(*arguments)
            else:
                result = await asyncio.get_running_loop().run_in_executor(self._threads, function, *arguments)
            if inspect.isawaitable(result):
                result = await result
        packed = pack_plain(_plain(f"the result of {name}", result))
        if self._sources.cache:
            await self._keeper.add(CacheEntry(key, STEP, OK, packed))
        return unpack_plain(packed)

    def close(self) -> None:
        """A step that is running on a thread cannot be stopped, and is left to end by itself."""
        self._threads.shutdown(wait=False, cancel_futures=True)

    def _stop_the_run(self, message: str) -> NoReturn:
        """No row is at fault, and a function must not take it for a step that has failed."""
        self._background.fail(UsageError(message))
        raise asyncio.CancelledError

    async def _find(self, keys: list[bytes]) -> list[CacheEntry | None]:
        return await asyncio.to_thread(self._sources.cache.find, [(key, [STEP]) for key in keys])

    async def _keep(self, results: list[CacheEntry]) -> list[CacheEntry]:
        await asyncio.to_thread(self._sources.cache.add, results)
        return results


def _name_of(function: Any) -> str:
    while isinstance(function, partial):
        function = function.func
    return str(getattr(function, "__name__", type(function).__name__))


def _plain(what: str, value: Any) -> Any:
    try:
        return plain(value)
    except RowError as error:
        raise UsageError(f"step: {what} is not plain data: {error}") from None
