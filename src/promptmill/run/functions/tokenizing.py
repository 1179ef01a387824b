"""A row's questions to a worker's tokenizer. The results are not kept, since they would be copies of the prompts."""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

from promptmill.client.controls import Controls
from promptmill.errors import JobError, PoolError, RequestError

from ..answers import AnswerSources
from .background_work import BackgroundWork
from .row_state import RowState

T = TypeVar("T")

# The broker and the workers answer these one by one, between their other work.
_MOST_AT_ONCE = 32
_TRIES = 3  # A question also fails if its worker is lost meanwhile.


class Tokenizing:
    """Use it on the rows' loop."""

    def __init__(self, sources: AnswerSources, background: BackgroundWork) -> None:
        self._sources, self._background = sources, background
        self._controls, self._turn = Controls(sources.core), asyncio.Semaphore(_MOST_AT_ONCE)

    async def ask(self, row: RowState, question: Callable[[Controls], Coroutine[Any, Any, T]]) -> T:
        """As for an answer, this waits for a worker however long that takes, and not at the row's expense."""
        if not row.is_admitted:
            row.stop_clock()
        try:
            async with self._turn:
                await asyncio.to_thread(self._sources.start_workers, None)
                return await self._once_a_worker_is_there(question)
        except JobError as error:
            self._background.fail(error)  # No row is at fault if the pool has no such model.
            raise asyncio.CancelledError from None
        finally:
            if not (row.is_admitted or row.waiting):
                row.start_clock()

    async def _once_a_worker_is_there(self, question: Callable[[Controls], Coroutine[Any, Any, T]]) -> T:
        failures = 0
        while True:
            try:
                return await self._sources.on_connection(question(self._controls))
            except PoolError as error:
                if error.code not in ("no_worker", "control_failed"):
                    raise
                failures += error.code == "control_failed"
                if failures == _TRIES:
                    raise RequestError(error.message) from None
