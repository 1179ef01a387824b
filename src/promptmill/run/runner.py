"""One run, from the command or from `map`: open the state, run each row's task, write the output, and sum up."""

import asyncio
import contextlib
import logging
import threading
import time
import uuid
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent import futures
from dataclasses import replace

from promptmill import data
from promptmill.client.cache.answer_cache import AnswerCache
from promptmill.client.cache.fingerprints import PoolFingerprints
from promptmill.client.cache.keys import AnswerKeys
from promptmill.client.core import ClientCore
from promptmill.client.progress import Progress
from promptmill.client.transport.background_loop import Background
from promptmill.client.transport.live_job_state import Counts
from promptmill.errors import PromptmillError, Terminated
from promptmill.protocol.job_status import JobStatus
from promptmill.protocol.messages import ReportRun

from .answers import AnswerSources, Totals
from .continuing import open_manifest, written_rows
from .functions.trace import Trace
from .history import History
from .migrate import migrate
from .one_request import OneRequest
from .output_rows import OutputRow
from .report import RunSummary, log_engine_notes, log_notes
from .result import MapResult
from .row_store import RowStore
from .rows import RunRows
from .run_pool import RunPool
from .spec import RunSpec
from .state import State
from .tasks import Function, RowTask, Turns, needs_coroutines
from .writing import Writer

log = logging.getLogger("promptmill")

_POLL_S = 0.1
_STOP_S = 10.0


def run_file(spec: RunSpec, progress: Progress) -> RunSummary:
    """The whole of `promptmill run`, which has a pool of its own unless the spec names one."""
    with contextlib.closing(Runner(spec, progress)) as runner:
        runner.open()
        try:
            with RunPool(spec.pool, runner.state.logs) as pool:
                runner.connect(pool.core, pool.fingerprints(runner.cache), pool.start_workers)
                pool.on_engine_ready = lambda info: log_engine_notes(spec, info)
                runner.run_blocking(pool.look_after, pool.drain)
        except (KeyboardInterrupt, Terminated):
            if folder := runner.state.folder:
                log.info("The finished answers are kept in %s, and the same command resumes the run.", folder)
            raise
        runner.finish()
        return runner.summary()


class Runner:
    """Call `open`, `connect`, `run_blocking` or `run`, and `finish`, and always `close`. Only `run` does not block."""

    def __init__(self, spec: RunSpec, progress: Progress, total_rows: int | None = None) -> None:
        self._spec, self._progress, self._total_rows = spec, progress, total_rows
        self.state = State(spec.output.state_folder)
        self.cache = AnswerCache(self.state.answers, spec.reuse.shared_cache)
        self._stack = contextlib.ExitStack()
        self._totals = Totals()
        self._writing: futures.Future[Writer] | None = None
        self._job: JobStatus | None = None  # as the pool last described it
        self._limited_by: Counter[str] = Counter()
        self._has_ended = threading.Event()

    def open(self) -> None:
        """Refuse whatever is wrong with the input, the output or the state. No model is needed for that."""
        spec, state, stack = self._spec, self.state, self._stack
        stack.callback(self._progress.close)
        data.check_output(spec.output.output, spec.source.files)
        if spec.output.order == "finished" and spec.output.output:
            data.Appender.check(spec.output.output)
        if trace := spec.pipeline and spec.pipeline.trace:
            data.check_output(str(trace), [*spec.source.files, *spec.output_paths.values()])
        log_notes(spec.source.notes)
        stack.enter_context(state.locked([*spec.output_paths.values()]))
        # A pipeline's ids are checked first, so that a mistake in them leaves no state behind.
        self._rows = RunRows(spec, state.folder)
        self._trace = stack.enter_context(contextlib.closing(Trace(trace))) if trace else None
        migrate(spec, state)
        self._manifest = open_manifest(spec, state)
        self._history = None if spec.pipeline else History(spec, state, self._manifest)
        if self._history:
            self._rows = RunRows(replace(spec, request=self._history.first_request), state.folder)
            if self._history.images:
                self._rows.noted_id = self._history.images.noted_id
        if spec.reuse.shared_cache:
            spec.reuse.shared_cache.refresh()
        self._rows.go_on_from(self._manifest, self.cache)
        self._store = RowStore(spec.first_layout(self._rows.columns).widened(self._manifest.written_keys), state.folder)
        self._signatures = {name: data.output_signature(path) for name, path in spec.output_paths.items()}
        stack.callback(self._stop_writing)

    def connect(
        self,
        core: ClientCore,
        fingerprints: PoolFingerprints | None = None,
        start_workers: Callable[[int | None], None] = lambda tokens: None,
    ) -> None:
        """Say which pool is to answer."""
        keys = AnswerKeys(core.own_tenant, self._spec.request.seed, self._manifest.run_id)
        fingerprints = fingerprints or PoolFingerprints(core.connection)
        self._sources = AnswerSources(core, self.cache, fingerprints, keys, start_workers)

    async def run(self) -> None:
        """Run every row on the caller's loop."""
        work = asyncio.create_task(self._run_rows())
        try:
            while not (await asyncio.wait([work], timeout=_POLL_S))[0]:
                self._show_progress()
        finally:
            if work.cancel():
                await asyncio.wait([work])
        if failure := work.result():
            raise failure

    def run_blocking(self, poll: Callable[[], None] = lambda: None, drain: Callable[[], None] = lambda: None) -> None:
        """Run every row on a new loop, since the caller's thread may have one running, as a notebook's has."""
        background = Background("promptmill-run")
        work = background.submit(self._run_rows())
        try:
            while not futures.wait([work], _POLL_S).done:
                poll()
                self._show_progress()
            poll()
        except Terminated:
            drain()
            raise
        finally:
            if work.cancel():
                self._has_ended.wait(_STOP_S)
            background.stop()
        if failure := work.result():
            raise failure

    def finish(self) -> MapResult:
        """Write the output, and note in the state that it is written."""
        spec, manifest, store = self._spec, self._manifest, self._store
        log_notes(spec.source.notes)
        store.close()
        writer = self._writing.result() if self._writing else self._write(store.in_input_order)
        self._progress.finish(self._counts(None))
        self._progress.close()
        if self._history:
            self._history.accept([])
        if not store.failed:
            if self._history:
                manifest.written = {name: written_rows(spec, name, rows) for name, rows in writer.rows.items() if rows}
                manifest.written_keys = writer.layout.flags
            if manifest.written or not self._history:
                manifest.run_id, manifest.is_update, manifest.seeds_by_position = uuid.uuid4().hex, False, False
                manifest.old_seeds = False
                self.state.save(manifest)
                if spec.reuse.no_cache:
                    self.state.discard_answers()
            self.state.remove_logs()
        return MapResult(store, self._totals.reused, spec.source.labels)

    def summary(self) -> RunSummary:
        """What the run has done, once it has finished."""
        store, history = self._store, self._history
        return RunSummary(
            done=store.rows - store.failed + (history.written_rows if history else 0),
            failed=store.failed,
            dropped=store.dropped,
            totals=self._totals,
            seconds=self._ended_at - (self._totals.running_since or self._ended_at),
            shows_reuse=history is None or history.looks_beyond_itself,
            limited_by=next((cause for cause, _ in self._limited_by.most_common(1)), None),
            concurrency=self._job["concurrency"] if self._job else None,
        )

    def close(self) -> None:
        """Let go of the locks."""
        self._stack.close()

    async def _run_rows(self) -> BaseException | None:
        """Returns what stopped the run, if anything. Raising a KeyboardInterrupt here would end the loop."""
        sources, reporting = self._sources, asyncio.create_task(self._report_to_the_pool())
        try:
            await self._task().run()
            self._ended_at = time.monotonic()
            if sources.cache:
                await sources.on_connection(sources.fingerprints.confirm(self._spec.request.adapter))
        except asyncio.CancelledError:
            raise
        except BaseException as error:
            return error
        finally:
            reporting.cancel()
            self._has_ended.set()
        return None

    def _task(self) -> RowTask:
        common = self._spec, self._rows, self._sources, self._store, self._totals
        if not needs_coroutines(self._spec):
            return OneRequest(*common, self._history, self._on_input_checked)
        self._start_writing(rows_come_in_turn=False)
        return (Function if self._spec.has_function else Turns)(*common, self._trace)

    def _on_input_checked(self) -> None:
        history, spec = self._history, self._spec
        if history and history.known_rows and (done := self._totals.rows_finished):
            log.info("Resuming: %s already finished.", "1 row is" if done == 1 else f"{done:,} rows are")
        if history and spec.output.order == "finished" and spec.output.output:
            self._store.put_first(data.Appender.indices_in(spec.output.output))
        self._start_writing(rows_come_in_turn=True)

    def _start_writing(self, *, rows_come_in_turn: bool) -> None:
        """Write while the rows run, unless the output must wait for the last of them to know its columns."""
        spec, store = self._spec, self._store
        if spec.output.order == "finished":
            self._writing = _in_thread(lambda: self._write(store.as_finished))
        elif rows_come_in_turn and not (store.layout.flat and (spec.pipeline or spec.output.output)):
            shard, shards = spec.source.read_options.shard or (0, 1)
            first = shard + shards * self._manifest.written_rows
            self._writing = _in_thread(lambda: self._write(lambda: store.as_ready(first, shards)))

    def _write(self, pages: Callable[[], Iterator[list[OutputRow]]]) -> Writer:
        output = self._spec.output
        writer = Writer(
            pages,
            self._spec.output_paths,
            self._store.layout,
            columns=self._rows.columns,
            order=output.order,
            kept_rows={name: written.rows for name, written in self._manifest.written.items()},
            note_size=self.state.note_size,
            signatures=self._signatures,
            readable=output.readable,
        )
        if output.output or output.to_stdout:
            writer.write()
        return writer

    def _stop_writing(self) -> None:
        """A writer that is stopped early removes its draft."""
        if self._writing and not self._writing.done():
            self._store.abandon()
            futures.wait([self._writing], _STOP_S if self._spec.output.output else 0)

    async def _report_to_the_pool(self) -> None:
        """The pool lists the run with these counts, and answers with what holds it back."""
        totals, store, core = self._totals, self._store, self._sources.core
        while True:
            if totals.live_job:
                failed = min(store.failed, totals.rows_finished)
                counts = self._counts(self._total_rows).queued, totals.rows_finished - failed, failed, totals.cut_off
                report = ReportRun(totals.live_job.id, self._manifest.name, *counts, totals.prompt_tokens)
                # Whatever is wrong with the job or the pool also reaches the task, which raises it.
                with contextlib.suppress(PromptmillError):
                    self._job = job = await self._sources.on_connection(core.call(report))
                    if job["limited_by"]:
                        totals.running_since = totals.running_since or time.monotonic()
                        self._limited_by[job["limited_by"]] += 1
            await asyncio.sleep(_POLL_S)

    def _show_progress(self) -> None:
        if self._writing and self._writing.done():
            self._writing.result()
        log_notes(self._spec.source.notes)
        waiting_for = self._job and self._job["waiting_for"]
        self._progress.update(self._counts(self._total_rows), f"waiting for {waiting_for}" if waiting_for else "")

    def _counts(self, total_rows: int | None) -> Counts:
        """Without a total, the rows that have been read stand for it."""
        totals = self._totals
        unfinished_tokens = totals.live_job.counts.unfinished_tokens if totals.live_job else 0
        return Counts(
            max(total_rows or 0, totals.rows_read), totals.rows_finished, totals.output_tokens, unfinished_tokens
        )


def _in_thread(write: Callable[[], Writer]) -> futures.Future[Writer]:
    """The thread is a daemon, since whoever reads standard output may never take the rest."""
    future: futures.Future[Writer] = futures.Future()

    def run() -> None:
        try:
            future.set_result(write())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, name="promptmill-output", daemon=True).start()
    return future
