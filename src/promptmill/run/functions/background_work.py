"""The tasks that serve a pipeline's rows. An error in any of them ends the whole run, and is no row's fault."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, Generic, NoReturn, TypeVar

T = TypeVar("T")
R = TypeVar("R")


class BackgroundWork:
    """`failure` gets the first error as its result."""

    def __init__(self) -> None:
        self.failure: asyncio.Future[BaseException] = asyncio.get_running_loop().create_future()
        self._running: set[asyncio.Task[None]] = set()

    def start(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """The task is held until it has ended."""
        task = asyncio.create_task(work)
        self._running.add(task)
        task.add_done_callback(self._ended)
        return task

    def fail(self, error: BaseException) -> None:
        """End the run, unless another error has."""
        if not self.failure.done():
            self.failure.set_result(error)

    def stop_the_run(self, error: BaseException) -> NoReturn:
        """Call this in a row's task. No row is at fault, and its function must not take this for a failed call."""
        self.fail(error)
        raise asyncio.CancelledError

    async def cancel(self, wait_s: float) -> None:
        """Cancel every task. A user's function may ignore that, so the wait has a limit."""
        for task in self._running:
            task.cancel()
        if self._running:
            await asyncio.wait(self._running, timeout=wait_s)

    def _ended(self, task: asyncio.Task[None]) -> None:
        self._running.discard(task)
        if not task.cancelled() and (error := task.exception()):
            self.fail(error)


class Batcher(Generic[T, R]):
    """Gathers the items that come while `work` is busy, since a trip to a thread or a disk costs more than an item."""

    def __init__(self, background: BackgroundWork, work: Callable[[list[T]], Awaitable[list[R]]]) -> None:
        self._background, self._work = background, work
        self._waiting: list[tuple[T, asyncio.Future[R]]] = []
        self._is_busy = False

    def add(self, item: T) -> asyncio.Future[R]:
        """Queue the item, and return a future for its result."""
        result: asyncio.Future[R] = asyncio.get_running_loop().create_future()
        self._waiting.append((item, result))
        if not self._is_busy:
            self._is_busy = True
            self._background.start(self._run())
        return result

    async def _run(self) -> None:
        while self._waiting:
            batch, self._waiting = self._waiting, []
            for (_, future), result in zip(batch, await self._work([item for item, _ in batch]), strict=True):
                if not future.done():
                    future.set_result(result)
        self._is_busy = False
