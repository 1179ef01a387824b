"""What every run does, whatever its output is: it runs its rows on a loop, and reports how far they are."""

import asyncio
import contextlib
import time
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Sequence

from promptmill import data
from promptmill.client.cache.answer_cache import AnswerCache
from promptmill.client.cache.fingerprints import PoolFingerprints
from promptmill.client.cache.keys import AnswerKeys
from promptmill.client.core import ClientCore
from promptmill.client.progress import Progress
from promptmill.client.transport.callers_loop import CallersLoop, Drain
from promptmill.client.transport.live_job_state import Counts, LiveJobState
from promptmill.errors import PoolError, PromptmillError
from promptmill.protocol.job_status import JobStatus
from promptmill.protocol.messages import ReportRun
from promptmill.worker.supervision.settings import Settings

from .answers import AnswerSources, Totals
from .api_requests import wait_for_apis
from .functions.trace import Trace
from .models import RunModels
from .report import RunSummary, log_notes
from .result import MapResult
from .row_store import RowSink
from .sample import SampleState
from .spec import RunSpec
from .state import Manifest, State

_POLL_S = 0.1


class RunLoop(ABC):
    """Call `open`, `connect`, `run_blocking` or `run`, and `finish`, and always `close`. Only `run` does not block."""

    _manifest: Manifest
    _store: RowSink
    # A resumed run counts its finished rows again. Whoever follows its progress lines should not see the count fall.
    _is_recounting = False

    def __init__(self, spec: RunSpec, progress: Progress, total_rows: int | None = None) -> None:
        self._spec, self._progress, self._total_rows = spec, progress, total_rows
        self.spec_with_rows = spec  # Its `source` shows what the input is like.
        self.state = SampleState(spec.sample) if spec.sample else State(spec.output.state_folder)
        self._stack = contextlib.ExitStack()
        self._stack.callback(progress.close)
        if spec.reuse.shared_cache:
            self._stack.callback(spec.reuse.shared_cache.close)
        self._totals = Totals()
        self._job: JobStatus | None = None  # as the pool last described it
        self._limited_by: Counter[str] = Counter()

    @abstractmethod
    def open(self) -> None:
        """Refuse whatever is wrong with the input, the output or the state. No model is needed for that."""

    @abstractmethod
    def finish(self) -> MapResult:
        """Complete the output, and note in the state that the run has ended."""

    @abstractmethod
    def summary(self) -> RunSummary:
        """What the run has done, once it has finished."""

    @property
    def model_notes(self) -> AnswerCache:
        """Where a run's own pool notes its model. The notes outlast `--no-cache`, so that a rerun loads nothing."""
        state = self.state
        if self._spec.reuse.no_cache:
            return AnswerCache(state.model_notes, read_only=state.answers)
        return AnswerCache(state.answers, self._cache.shared, read_only=state.model_notes)

    def connect(
        self,
        core: ClientCore,
        fingerprints: PoolFingerprints | None = None,
        start_workers: Callable[[int | None], None] = lambda tokens: None,
    ) -> None:
        """Say which pool is to answer."""
        keys = AnswerKeys(core.own_tenant, self._spec.request.seed, self._manifest.run_id)
        models = self._watch_models(fingerprints or PoolFingerprints(core.connection))
        self._cache.admits = models.admits
        self._sources = AnswerSources(
            core, self._cache, models, keys, start_workers, models.note_answer, self._wait_for_apis
        )

    async def run(self) -> None:
        """Run every row on the caller's loop."""
        work = asyncio.create_task(self._run_rows())
        try:
            while not (await asyncio.wait([work], timeout=_POLL_S))[0]:
                self._show_progress()
        except asyncio.CancelledError:
            await self._wait_for_apis()
            raise
        finally:
            if work.cancel():
                await asyncio.wait([work])
        if failure := work.result():
            raise failure

    def run_blocking(
        self, loop: CallersLoop, poll: Callable[[], None] = lambda: None, drain: Drain = lambda interruption: None
    ) -> None:
        """Run every row on the client's loop for functions. `poll` and `drain` are as there."""

        def look_after() -> None:
            poll()
            self._show_progress()

        def before_stopping(interruption: BaseException) -> None:
            drain(interruption)
            asyncio.run(self._wait_for_apis())

        if failure := loop.run(self._run_rows(), look_after, before_stopping):
            raise failure

    def close(self) -> None:
        """Let go of the locks."""
        self._stack.close()

    @abstractmethod
    def _watch_models(self, pool: PoolFingerprints) -> RunModels:
        """Make what stands between this run and the pool's fingerprints."""

    @abstractmethod
    async def _run_tasks(self) -> None:
        """Run every row."""

    def _check_trace(self, other_files: Sequence[str]) -> None:
        if trace := self._spec.pipeline and self._spec.pipeline.trace:
            data.check_output(str(trace), other_files)
            if not self._spec.output.overwrite:
                Trace.check(trace)

    def _open_cache_and_trace(self) -> None:
        reuse, trace = self._spec.reuse, self._spec.pipeline and self._spec.pipeline.trace
        self._trace = self._stack.enter_context(contextlib.closing(Trace(trace))) if trace else None
        self._cache = self.state.cache(reuse.shared_cache, no_cache=reuse.no_cache)
        self._cache.reads_shared = not self._manifest.is_restart
        if reuse.shared_cache:
            reuse.shared_cache.refresh()

    def _summary(self, done: int, failed: int, dropped: int, *, shows_reuse: bool) -> RunSummary:
        return RunSummary(
            done=done,
            failed=failed,
            dropped=dropped,
            totals=self._totals,
            seconds=self._ended_at - (self._totals.running_since or self._ended_at),
            shows_reuse=shows_reuse,
            limited_by=next((cause for cause, _ in self._limited_by.most_common(1)), None),
            concurrency=self._job["concurrency"] if self._job else None,
        )

    async def _run_rows(self) -> BaseException | None:
        """Returns what stopped the run, if anything. Raising a KeyboardInterrupt here would end the loop."""
        sources, reporting = self._sources, asyncio.create_task(self._report_to_the_pool())
        try:
            await self._run_tasks()
            self._ended_at = time.monotonic()
            if sources.cache:
                await sources.on_connection(sources.fingerprints.confirm(self._spec.request.adapter))
        except asyncio.CancelledError:
            raise
        except BaseException as error:
            return error
        finally:
            reporting.cancel()
        return None

    async def _report_to_the_pool(self) -> None:
        """The pool lists the run with these counts, and answers with what holds it back."""
        totals = self._totals
        while True:
            if totals.live_jobs:
                # Whatever is wrong with the job or the pool also reaches the task, which raises it.
                with contextlib.suppress(PromptmillError):
                    self._job = job = await self._sources.on_connection(self._report_on(totals.live_jobs[0]))
                    if job["limited_by"]:
                        totals.running_since = totals.running_since or time.monotonic()
                        self._limited_by[job["limited_by"]] += 1
            await asyncio.sleep(_POLL_S)

    async def _report_on(self, live_job: LiveJobState) -> JobStatus:
        totals = self._totals
        failed = min(self._store.failed, totals.rows_finished)
        counts = self._counts(self._total_rows).queued, totals.rows_finished - failed, failed, totals.cut_off
        report = ReportRun(live_job.id, self._manifest.name, *counts, totals.prompt_tokens)
        status: JobStatus = await self._sources.core.call(report)
        return status

    async def _wait_for_apis(self) -> None:
        settings = self._spec.pool.settings
        timeout_s = settings.drain_timeout if settings else Settings.drain_timeout
        waiting = wait_for_apis(self._sources.core.connection, self._totals, self._report_on, timeout_s)
        with contextlib.suppress(PoolError):  # The client may be closed already.
            await self._sources.on_connection(waiting)

    def _show_progress(self) -> None:
        log_notes(self._spec.source.notes)
        waiting_for = self._job and self._job["waiting_for"]
        label = f"waiting for {waiting_for}" if waiting_for else ""
        self._progress.update(self._counts(self._total_rows), label, only_the_bar=self._is_recounting)

    def _counts(self, total_rows: int | None) -> Counts:
        """Without a total, the rows that have been read stand for it."""
        totals = self._totals
        live = next((job.counts for job in totals.live_jobs), Counts())
        queued = max(total_rows or 0, totals.rows_read)
        return Counts(queued, totals.rows_finished, totals.output_tokens, live.unfinished_tokens, live.seconds_left)
