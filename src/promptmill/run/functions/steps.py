"""A row's slow work other than model calls, whose results are kept like answers."""

import asyncio
import inspect
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from types import CodeType
from typing import Any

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
from .row_state import RowState

THREADS = 64


class Steps:
    """Use it on the rows' loop, and always `close` it."""

    def __init__(self, sources: AnswerSources, admission: Admission, background: BackgroundWork) -> None:
        self._sources, self._admission = sources, admission
        self._threads = ThreadPoolExecutor(THREADS, "promptmill-step")
        self._finder, self._keeper = Batcher(background, self._find), Batcher(background, self._keep)

    async def run(self, row: RowState, function: Callable[..., Any], arguments: tuple[Any, ...], version: Any) -> Any:
        """The result is always read back from its stored form, so that it is the same on a replay."""
        name, code = _identity_of(_checked(function))
        digest = digest_of(pack_plain([name, code, _plain(f"an argument of {name}", [arguments, version])]))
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

    async def _find(self, keys: list[bytes]) -> list[CacheEntry | None]:
        return await asyncio.to_thread(self._sources.cache.find, [(key, [STEP]) for key in keys])

    async def _keep(self, results: list[CacheEntry]) -> list[CacheEntry]:
        await asyncio.to_thread(self._sources.cache.add, results)
        return results


def _checked(function: Any) -> Any:
    """The function itself, without its decorators. Whatever else it could carry would go unseen when it changes."""
    own = inspect.unwrap(function) if callable(function) else function
    is_builtin = inspect.isbuiltin(own) and inspect.ismodule(own.__self__)
    if is_builtin or (inspect.isfunction(own) and own.__name__ != "<lambda>" and not own.__closure__):
        return own
    if inspect.isfunction(own):
        what = "a lambda" if own.__name__ == "<lambda>" else f"a closure over {', '.join(own.__code__.co_freevars)}"
    else:
        what = f"a {type(own).__name__}"
    raise UsageError(f"step: give a function made with `def`, and pass what it needs as arguments. This is {what}")


@lru_cache(maxsize=1024)
def _identity_of(function: Any) -> tuple[str, str]:
    """Its qualified name and its source. A function that was typed at a prompt has only its compiled code."""
    if inspect.isbuiltin(function):
        return function.__qualname__, function.__module__
    try:
        return function.__qualname__, inspect.getsource(function)
    except OSError:
        return function.__qualname__, repr([_compiled(function.__code__), function.__defaults__])


def _compiled(code: CodeType) -> list[Any]:
    constants = [_compiled(each) if isinstance(each, CodeType) else each for each in code.co_consts]
    return [code.co_code, code.co_names, [sorted(map(repr, c)) if isinstance(c, frozenset) else c for c in constants]]


def _plain(what: str, value: Any) -> Any:
    try:
        return plain(value)
    except RowError as error:
        raise UsageError(f"step: {what} is not plain data: {error}") from None
