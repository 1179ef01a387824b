"""An event loop on a thread of its own, which lets blocking code use the async client from any thread."""

import asyncio
import contextlib
import functools
import inspect
import os
import threading
import time
from collections.abc import AsyncGenerator, Callable, Coroutine, Iterator
from concurrent.futures import CancelledError, Future
from typing import Any, Concatenate, ParamSpec, TypeVar

from promptmill.errors import PoolError, PromptmillError, UsageError

_STOP_S = 1.0

T = TypeVar("T")
P = ParamSpec("P")


def blocking(method: Callable[Concatenate[Any, P], Coroutine[Any, Any, T]]) -> Callable[Concatenate[Any, P], T]:
    """The blocking twin of an async method, for a class that has `_async` and `_background`."""

    @functools.wraps(method)
    def call(self: Any, /, *args: P.args, **kwargs: P.kwargs) -> T:
        result: T = self._background.run(method(self._async, *args, **kwargs))
        return result

    return call


class Background:
    def __init__(self) -> None:
        self._loop = asyncio.new_event_loop()
        self._pid = os.getpid()
        self._lock = threading.Lock()
        self._stopped = False
        self._thread = threading.Thread(target=self._serve, name="promptmill-client", daemon=True)
        self._thread.start()

    @property
    def is_usable(self) -> bool:
        return not self._stopped and os.getpid() == self._pid

    def run(self, work: Coroutine[Any, Any, T]) -> T:
        future = self._submit(work)
        try:
            return future.result()
        except CancelledError:
            raise PoolError("the client is closed", "closed") from None
        finally:
            if future.cancel():  # after Ctrl-C
                _wait_until_over(work)

    async def run_from_another_loop(self, work: Coroutine[Any, Any, T]) -> T:
        try:
            return await asyncio.wrap_future(self._submit(work))
        except asyncio.CancelledError:
            if (caller := asyncio.current_task()) and caller.cancelling():
                raise
            raise PoolError("the client is closed", "closed") from None

    def submit(self, work: Coroutine[Any, Any, T]) -> Future[T]:
        """Start it, and do not wait."""
        # Before the lock, which another thread may have held at the fork.
        if os.getpid() != self._pid:
            raise PoolError("the client belongs to the process that made it: make a new Client", "closed")
        if threading.current_thread() is self._thread:
            raise UsageError("an argument of a call may not itself call this client; give it as a list")
        with self._lock:
            if self._stopped:
                raise PoolError("the client is closed", "closed")
            return asyncio.run_coroutine_threadsafe(work, self._loop)

    def call(self, function: Callable[[], T]) -> T:
        async def work() -> T:
            return function()

        return self.run(work())

    def call_soon(self, function: Callable[[], object]) -> None:
        with contextlib.suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(function)

    def iterate(self, items: AsyncGenerator[T, None]) -> Iterator[T]:
        async def following() -> T | None:
            return await anext(items, None)

        async def close() -> None:
            # After Ctrl-C it may still be running, and then the cancellation closes it.
            with contextlib.suppress(RuntimeError):
                await items.aclose()

        try:
            while (item := self.run(following())) is not None:
                yield item
        finally:
            self.call_soon(lambda: self._loop.create_task(close()))

    def stop(self) -> None:
        with self._lock:
            self._stopped = True
        self.call_soon(self._loop.stop)
        self._thread.join(_STOP_S)  # it also waits for a caller's iterable, which may be blocked for good

    def _submit(self, work: Coroutine[Any, Any, T]) -> Future[T]:
        try:
            # Before the lock, which another thread may have held at the fork.
            if os.getpid() != self._pid:
                raise PoolError("the client belongs to the process that made it: make a new Client", "closed")
            if threading.current_thread() is self._thread:
                raise UsageError("an argument of a call may not itself call this client; give it as a list")
            with self._lock:
                if self._stopped:
                    raise PoolError("the client is closed", "closed")
                return asyncio.run_coroutine_threadsafe(work, self._loop)
        except PromptmillError:
            work.close()
            raise

    def _serve(self) -> None:
        # On leaving, the runner cancels what is still waiting.
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.get_loop().run_forever()


def in_thread(work: Callable[[], T], name: str) -> Future[T]:
    """The thread is a daemon, so that work which never ends does not keep the program from ending."""
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, name=name, daemon=True).start()
    return future


def _wait_until_over(work: Coroutine[Any, Any, Any]) -> None:
    """It may have to tidy up, and its caller may be about to close the client."""
    deadline = time.monotonic() + _STOP_S
    while inspect.getcoroutinestate(work) != inspect.CORO_CLOSED and time.monotonic() < deadline:
        time.sleep(0.005)
