"""A row's questions to a worker's tokenizer. The results are not kept, since they would be copies of the prompts."""

import asyncio
from collections import defaultdict
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

from promptmill.client.controls import Controls
from promptmill.errors import JobError, PoolError, RequestError

from ..answers import AnswerSources
from .admission import Admission
from .background_work import BackgroundWork
from .row_state import RowState

T = TypeVar("T")

# The broker and the workers answer these one by one, between their other work.
_MOST_AT_ONCE = 32
_TRIES = 3  # A question also fails if its worker is lost meanwhile.


class Tokenizing:
    """Use it on the rows' loop."""

    def __init__(self, sources: AnswerSources, admission: Admission, background: BackgroundWork) -> None:
        self._sources, self._admission, self._background = sources, admission, background
        self._controls = Controls(sources.core)
        self._turns = defaultdict[str | None, asyncio.Semaphore](lambda: asyncio.Semaphore(_MOST_AT_ONCE))

    async def ask(self, row: RowState, model: str | None, question: Callable[[Controls], Coroutine[Any, Any, T]]) -> T:
        """As for an answer, this waits for a worker however long that takes, and not at the row's expense."""
        model = model or self._sources.core.model
        try:
            with self._admission.asking_about(row, model):
                async with self._turns[model]:
                    await asyncio.to_thread(self._sources.start_workers, None)
                    return await self._once_a_worker_is_there(question)
        except JobError as error:
            self._background.stop_the_run(error)  # The pool has no such model.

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
