"""Runs every row of an input, each as a coroutine."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Iterable

from promptmill.errors import JobError

from ..answers import AnswerSources, Totals
from ..output_rows import OutputRow
from ..read_ahead import ReadAhead
from ..row_store import RowSink
from ..rows import RunRow
from ..spec import RunSpec
from . import user_function
from .admission import Admission
from .background_work import BackgroundWork
from .calls import Calls
from .row_state import RowState
from .step_values import StepTimeoutError
from .steps import Steps
from .trace import CallLog
from .window import Window

TRIAL_ROWS = 20  # if the first rows all raise, the fault is in the function
_CANCEL_S = 2.0


class RowRunner(ABC):
    """Make one on the loop that is to run the rows. A subclass says what the `work` for one row is."""

    def __init__(
        self,
        spec: RunSpec,
        rows: Iterable[RunRow],
        sources: AnswerSources,
        store: RowSink,
        totals: Totals,
        trace: CallLog | None,
    ) -> None:
        assert spec.pipeline
        self.spec, self.pipeline = spec, spec.pipeline
        self._rows, self._sources, self._store, self._totals = rows, sources, store, totals
        self._background, self._window = BackgroundWork(), Window(self.pipeline.concurrency)
        self._admission = Admission(sources, spec.pool.priority, self._window, self._background, totals)
        retry_failed = spec.reuse.retry_failed
        self.calls = Calls(sources, self._admission, self._background, totals, trace, retry_failed=retry_failed)
        self.steps = Steps(sources, self._admission, self._background, self._set_clocks_back)
        self._under_way: set[RowState] = set()
        self._row_ended = asyncio.Event()
        self._is_stopping = False
        self._trial: list[RowState] = []
        self._trial_errors: list[BaseException] = []

    @abstractmethod
    async def work(self, row: RowState) -> list[OutputRow]:
        """The columns of each output row that this row gives. An exception fails only this row."""

    async def run(self) -> None:
        """Raises whatever stops the whole run."""
        reader, failure = ReadAhead(self._rows), self._background.failure
        try:
            every_row = self._background.start(self._run_rows(reader))
            await asyncio.wait([every_row, failure], return_when=asyncio.FIRST_COMPLETED)  # type: ignore[type-var]
            if failure.done():
                every_row.cancel()
                await self._sources.wait_for_apis()
        finally:
            self._is_stopping = True
            reader.stop()
            self.calls.coverage.finish()
            await self._admission.close()
            await self._background.cancel(_CANCEL_S)
            await self.steps.close()
        if failure.done():
            raise failure.result()

    async def _run_rows(self, reader: ReadAhead) -> None:
        while rows := await reader.take():
            self._totals.rows_read += len(rows)
            while rows:
                await self._window.wait_for_room()
                self._start(rows.popleft())
        self._window.input_has_ended = True
        while self._totals.rows_finished < self._totals.rows_read:
            await self._row_ended.wait()
            self._row_ended.clear()

    def _start(self, row: RunRow) -> None:
        if row.error:
            self._keep(row, [{"error": row.error}])
            return
        state = RowState(row)
        self._window.start(state)
        self._under_way.add(state)
        if self.pipeline.function and len(self._trial) < TRIAL_ROWS:
            self._trial.append(state)
        self._background.start(self._run_row(state))

    async def _run_row(self, row: RowState) -> None:
        try:
            records = await self._work_in_time(row)
        except (Exception, SystemExit, asyncio.CancelledError) as error:
            # A function may also get a CancelledError from a task of its own.
            if self._has_stopped:
                return
            records = [{"error": self._error_of(row, error)}]
        except BaseException as error:
            self._background.fail(error)
            return
        finally:
            self._admission.end(row)
            self._window.end(row)
            self._under_way.remove(row)
        # A function that catches everything takes the run's end for a failed call, and returns its fallback.
        if not self._has_stopped:
            self._keep(row.row, records)

    @property
    def _has_stopped(self) -> bool:
        return self._is_stopping or self._background.failure.done()

    async def _work_in_time(self, row: RowState) -> list[OutputRow]:
        if self.pipeline.row_timeout is None:
            return await self.work(row)
        try:
            async with asyncio.timeout(self.pipeline.row_timeout) as row.timeout:
                return await self.work(row)
        except TimeoutError:
            if row.timeout and row.timeout.expired():
                message = f"{row.row.where}: it took over {self.pipeline.row_timeout:g} s"
                return [{"error": {"code": "timeout", "message": message}}]
            raise

    def _set_clocks_back(self, seconds: float) -> None:
        for row in self._under_way:
            row.set_clock_back(seconds)

    def _error_of(self, row: RowState, error: BaseException) -> dict[str, str]:
        # Steps that hang may stand together in the input, and say nothing about the function.
        if row in self._trial and not isinstance(error, StepTimeoutError):
            self._note_trial_error(error)
        described = user_function.describe(error, self.pipeline.function)
        return described | {"message": f"{row.row.where}: {described['message']}"}

    def _note_trial_error(self, error: BaseException) -> None:
        self._trial_errors.append(error)
        # The others may be waiting far down the sorted window, and the user should hear soon.
        for row in self._trial:
            self._admission.admit(row)
        if len(self._trial_errors) == TRIAL_ROWS:
            first = self._trial_errors[0]
            shown = user_function.users_traceback(first)
            failure = JobError(
                f"the first {TRIAL_ROWS} rows all raised, so the run has stopped:\n{shown}", "function_error"
            )
            failure.__cause__ = first
            self._background.fail(failure)

    def _keep(self, row: RunRow, records: list[OutputRow]) -> None:
        self._store.add_results(row.start, records)
        if records and records[0].get("error"):
            self._totals.count_failure(records[0]["error"])
        self._totals.rows_finished += 1
        self._row_ended.set()
