"""Runs every row of a pipeline, each as a task."""

import asyncio
import threading
from collections.abc import Iterable

from promptmill.client.transport.live_job_state import Counts
from promptmill.errors import JobError

from ..output_rows import OutputRow
from ..row_store import RowStore
from ..rows import PipelineRow
from ..spec import Plan
from . import user_function
from .background_work import Tasks
from .calls import Calls, Sources, Totals
from .channel import on_loop
from .function_spec import Pipeline
from .llm import PipelineLLM
from .read_ahead import ReadAhead
from .row_state import RowState
from .steps import Steps
from .trace import CallLog
from .turns import run_turns
from .window import Window

TRIAL_ROWS = 20  # if the first rows all raise, the fault is in the function
_CANCEL_S = 2.0


class Runner:
    """`run` may be on any loop. Any thread may read `counts`, `totals` and `has_ended`."""

    def __init__(
        self,
        plan: Plan,
        pipeline: Pipeline,
        rows: Iterable[PipelineRow],
        sources: Sources,
        store: RowStore,
        trace: CallLog | None,
    ) -> None:
        self._plan, self._pipeline, self._rows, self._sources = plan, pipeline, rows, sources
        self._store, self._trace = store, trace
        self._reader: ReadAhead | None = None
        self._finished = 0
        self._is_stopping = False
        self._trial: list[RowState] = []
        self._trial_errors: list[BaseException] = []
        self.totals = Totals()
        self.has_ended = threading.Event()

    def counts(self, total: int | None) -> Counts:
        """For the progress bar. Without a `total`, the rows that have been read stand for it."""
        return Counts(
            max(total or 0, self._reader.count if self._reader else 0), self._finished, self.totals.output_tokens
        )

    async def run(self) -> BaseException | None:
        """Returns what stopped the run, if anything. Raising a KeyboardInterrupt here would end the loop."""
        self._tasks, self._window = Tasks(), Window(self._pipeline.concurrency)
        self._calls = Calls(self._sources, self._window, self._tasks, self._trace, self.totals)
        self._steps = Steps(self._sources, self._calls, self._tasks)
        self._reader, self._row_ended = ReadAhead(self._rows), asyncio.Event()
        try:
            every_row = self._tasks.start(self._run_rows(self._reader))
            await asyncio.wait([every_row, self._tasks.failure], return_when=asyncio.FIRST_COMPLETED)  # type: ignore[type-var]
        finally:
            self._is_stopping = True
            self._reader.stop()
            await self._calls.close()
            await self._tasks.cancel(_CANCEL_S)
            self._steps.close()
            self.has_ended.set()
        return self._tasks.failure.result() if self._tasks.failure.done() else None

    async def _run_rows(self, reader: ReadAhead) -> None:
        while rows := await reader.take():
            while rows:
                await self._window.wait_for_room()
                self._start(rows.popleft())
        self._window.input_has_ended = True
        while self._finished < reader.count:
            await self._row_ended.wait()
            self._row_ended.clear()
        if self._sources.kept:
            await on_loop(self._sources.core.connection.loop, self._sources.stamps.confirm())

    def _start(self, row: PipelineRow) -> None:
        if row.error:
            self._keep(row, [{"error": row.error}])
            return
        state = RowState(row)
        self._window.start(state)
        if self._pipeline.function and len(self._trial) < TRIAL_ROWS:
            self._trial.append(state)
        self._tasks.start(self._run_row(state))

    async def _run_row(self, row: RowState) -> None:
        try:
            records = await self._work(row)
        except (Exception, SystemExit, asyncio.CancelledError) as error:
            # A function may also get a CancelledError from a task of its own.
            if self._is_stopping:
                return
            records = [{"error": self._error_of(row, error)}]
        except BaseException as error:
            self._tasks.fail(error)
            return
        finally:
            self._calls.end(row)
            self._window.end(row)
        self._keep(row.row, records)

    async def _work(self, row: RowState) -> list[OutputRow]:
        function = self._pipeline.function
        if row.row.conversation:
            work = run_turns(self._plan, self._calls, row)
        elif function is None:
            work = user_function.run_template(self._plan, self._calls, row)
        else:
            work = user_function.run_function(function, PipelineLLM(self._pipeline, self._calls, self._steps, row), row)
        if self._pipeline.row_timeout_s is None:
            return await work
        try:
            async with asyncio.timeout(self._pipeline.row_timeout_s) as row.timeout:
                return await work
        except TimeoutError:
            if row.timeout and row.timeout.expired():
                message = f"{row.row.where}: it took over {self._pipeline.row_timeout_s:g} s"
                return [{"error": {"code": "timeout", "message": message}}]
            raise

    def _error_of(self, row: RowState, error: BaseException) -> dict[str, str]:
        if row in self._trial:
            self._note_trial_error(error)
        described = user_function.describe(error, self._pipeline.function)
        return described | {"message": f"{row.row.where}: {described['message']}"}

    def _note_trial_error(self, error: BaseException) -> None:
        self._trial_errors.append(error)
        # The others may be parked far down the sorted window, and the user should hear soon.
        for row in self._trial:
            self._calls.admit_now(row)
        if len(self._trial_errors) == TRIAL_ROWS:
            first = self._trial_errors[0]
            shown = user_function.users_traceback(first)
            failure = JobError(
                f"the first {TRIAL_ROWS} rows all raised, so the run has stopped:\n{shown}", "function_error"
            )
            failure.__cause__ = first
            self._tasks.fail(failure)

    def _keep(self, row: PipelineRow, records: list[OutputRow]) -> None:
        common = {"index": row.index, "input": row.input, "output_file": row.output_file}
        self._store.add(row.index, [common | record for record in records])
        self._finished += 1
        self._row_ended.set()
