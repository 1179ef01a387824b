"""One run, from the command or from `map`: open the state, run each row's task, write the output, and sum up."""

import asyncio
import contextlib
import logging
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent import futures
from dataclasses import replace
from itertools import count

from promptmill import data
from promptmill.client.cache.answer_cache import AnswerCache
from promptmill.client.cache.fingerprints import PoolFingerprints
from promptmill.client.cache.keys import AnswerKeys
from promptmill.client.core import ClientCore
from promptmill.client.progress import Progress
from promptmill.client.transport.background_loop import in_thread
from promptmill.client.transport.callers_loop import CallersLoop
from promptmill.client.transport.live_job_state import Counts
from promptmill.errors import JobError, PromptmillError, Terminated
from promptmill.protocol.job_status import JobStatus
from promptmill.protocol.messages import ReportRun

from .answers import AnswerSources, Totals
from .continuing import open_run
from .ending import Ending
from .functions.trace import Trace
from .history import History
from .journal import Journal, discard_journals
from .migrate import migrate
from .models import RunModels
from .one_model import OneModel, OtherModelError
from .one_request import OneRequest, PlainRun
from .output_rows import OutputRow
from .report import RunSummary, log_engine_notes, log_notes
from .result import MapResult
from .row_store import RowStore
from .rows import RunRows
from .run_pool import RunPool
from .sample import SampleState
from .sampled_rows import SampledRows
from .spec import RunSpec
from .state import State
from .tasks import Function, RowTask, Turns, needs_coroutines
from .writing import Writer

log = logging.getLogger("promptmill")

_POLL_S = 0.1
_STOP_S = 10.0
_NOTE_S = 3.0  # for which the end of a run waits to learn what its model is made of
_MOST_PASSES = 3  # over the rows, while a pipeline's model keeps changing


def run_file(spec: RunSpec, progress: Progress) -> RunSummary:
    """The whole of `promptmill run`, which has a pool of its own unless the spec names one."""
    with contextlib.closing(Runner(spec, progress)) as runner:
        runner.open()
        try:
            with RunPool(spec.pool, runner.state.logs) as pool:
                runner.connect(pool.core, pool.fingerprints(runner.model_notes), pool.start_workers)
                pool.on_engine_ready = lambda info: log_engine_notes(spec, info)
                runner.run_blocking(pool.core.callers_loop, pool.look_after, pool.drain)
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
        self.state = SampleState(spec.sample) if spec.sample else State(spec.output.state_folder)
        self._stack = contextlib.ExitStack()
        self._totals = Totals()
        self._writing: futures.Future[Writer] | None = None
        self._journal: Journal | None = None
        self._job: JobStatus | None = None  # as the pool last described it
        self._limited_by: Counter[str] = Counter()

    def open(self) -> None:
        """Refuse whatever is wrong with the input, the output or the state. No model is needed for that."""
        spec, state, stack = self._spec, self.state, self._stack
        stack.callback(self._progress.close)
        data.check_output(spec.output.output, spec.source.files, spec.output.output_format)
        if spec.output.order == "finished" and spec.output.output:
            data.Appender.check(spec.output.output)
        if trace := spec.pipeline and spec.pipeline.trace:
            data.check_output(str(trace), [*spec.source.files, *spec.output_paths.values()])
            if not spec.output.overwrite:
                Trace.check(trace)
        log_notes(spec.source.notes)
        stack.enter_context(state.locked([*spec.output_paths.values()]))
        # A pipeline's ids are checked first, so that a mistake in them leaves no state behind.
        self._rows = SampledRows(spec) if spec.sample else RunRows(spec, state.folder)
        migrate(spec, state)
        self._opened = open_run(spec, state)
        self._manifest = self._opened.manifest
        self._trace = stack.enter_context(contextlib.closing(Trace(trace))) if trace else None
        self._history = None if spec.pipeline or spec.sample else History(spec, state, self._manifest)
        if self._history:
            self._rows = RunRows(replace(spec, request=self._history.first_request), state.folder)
            if self._history.images:
                self._rows.noted_id = self._history.images.noted_id
        self._cache = state.cache(spec.reuse.shared_cache, no_cache=spec.reuse.no_cache)
        self._cache.reads_shared = not self._manifest.is_restart
        if spec.reuse.shared_cache:
            spec.reuse.shared_cache.refresh()
        self._rows.go_on_from(self._manifest, self._cache)
        self._ending = Ending(spec, state, self._opened, self._history)
        stack.callback(self._ending.close)
        if spec.reuse.restart and state.folder:
            discard_journals(state.folder)
        self._store = self._new_store()
        stack.callback(self._stop_writing)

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
        spec, state, manifest = self._spec, self.state, self._manifest
        keys = AnswerKeys(core.own_tenant, spec.request.seed, manifest.run_id)
        self._models = models = RunModels(spec, state, manifest, fingerprints or PoolFingerprints(core.connection))
        self._one_model = OneModel(spec, state, manifest, models, may_change=self._opened.may_change_model)
        self._cache.admits = models.admits
        self._sources = AnswerSources(core, self._cache, models, keys, start_workers, models.note_answer)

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

    def run_blocking(
        self, loop: CallersLoop, poll: Callable[[], None] = lambda: None, drain: Callable[[], None] = lambda: None
    ) -> None:
        """Run every row on the client's loop for functions. `poll` and `drain` are as there."""

        def look_after() -> None:
            poll()
            self._show_progress()

        if failure := loop.run(self._run_rows(), look_after, drain):
            raise failure

    def finish(self) -> MapResult:
        """Write the output, and note in the state that it is written."""
        store = self._store
        log_notes(self._spec.source.notes)
        self._ending.question_dropped_rows(store)
        store.close()
        writer = self._writing.result() if self._writing else self._write(store.in_input_order)
        if self._journal:
            self._journal.finish(writer.layout, keeps_tally=not self._spec.reuse.no_cache)
        self._progress.finish(self._counts(None))
        self._progress.close()
        self._done, self._failed = self._ending.count_rows(store)
        self._ending.note(writer, self._failed, self._models.makers())
        return MapResult(store, self._totals.reused, self._spec.source.labels, is_sample=bool(self._spec.sample))

    def summary(self) -> RunSummary:
        """What the run has done, once it has finished."""
        store, history = self._store, self._history
        return RunSummary(
            done=self._done,
            failed=self._failed,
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
            await (self._run_pipeline() if self._history is None else self._run_plain(self._history))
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

    async def _run_plain(self, history: History) -> None:
        sources, model, opened = self._sources, self._one_model, self._opened
        if not (opened.leaves_output and self._spec.reuse.update):
            await sources.on_connection(model.compare())
        if opened.leaves_output:
            return
        await sources.on_connection(opened.carried.prepare(self._manifest, self._models))
        rows, plain = self._ending.noting_keys(self._rows), PlainRun(history, model, opened.carried)
        noting = asyncio.create_task(sources.on_connection(model.note_parts()))
        try:
            await OneRequest(self._spec, rows, sources, self._store, self._totals, plain, self._on_input_checked).run()
            if model.fingerprints and (await asyncio.wait([noting], timeout=_NOTE_S))[0]:
                noting.result()
        except OtherModelError:
            raise await sources.on_connection(model.named_change()) from None
        finally:
            noting.cancel()

    async def _run_pipeline(self) -> None:
        """If a model changes meanwhile, the rows run again. The answers of the new one are kept by then."""
        spec, sources = self._spec, self._sources
        await sources.on_connection(self._opened.carried.prepare(self._manifest, self._models))
        # Without an output, `map` takes answers as they come, as `generate` does.
        may_mix = spec.reuse.allow_mixed or not (spec.output.output or spec.output.to_stdout)
        for passes in count(1):
            await self._pipeline_task().run()
            if may_mix or not (changed := ", ".join(await sources.on_connection(self._models.take_changed()))):
                return
            has_shown_rows = self._writing is not None and not spec.output.state_folder
            if passes == _MOST_PASSES or has_shown_rows or not spec.source.can_read_again:
                raise JobError(
                    f"{changed} has changed during the run, and an output has the answers of only one. Run it again "
                    "to make the earlier calls anew, or with --allow-mixed to keep them",
                    "conflict",
                )
            log.warning("%s has changed during the run, so the calls that it answered before are made again.", changed)
            await asyncio.to_thread(self._stop_writing)
            totals, self._store = self._totals, self._new_store()
            totals.rows_read = totals.rows_finished = totals.cut_off = totals.reused = 0
            totals.live_job = None

    def _pipeline_task(self) -> RowTask:
        rows, carried = self._ending.noting_keys(self._rows), self._opened.carried
        if carried.is_ready:
            rows = carried.others(rows, self._store)
        common = self._spec, rows, self._sources, self._store, self._totals
        if not needs_coroutines(self._spec):
            return OneRequest(*common, None, self._on_input_checked)
        self._start_writing(rows_come_in_turn=False)
        return (Function if self._spec.has_function else Turns)(*common, self._trace)

    def _new_store(self) -> RowStore:
        spec, state = self._spec, self.state
        layout = spec.first_layout(self._rows.columns).widened(self._manifest.written_keys)
        if self._journal:
            self._journal.close()
        if state.folder and spec.output.output and not self._opened.leaves_output:
            with state.writing():
                place = state.place_of(spec.output.output)
                self._journal = Journal(state.folder, place, spec.output_paths, self._kept_rows)
            self._stack.callback(self._journal.close)
        return RowStore(layout, state.folder, self._journal)

    @property
    def _kept_rows(self) -> dict[str, int]:
        return {name: written.rows for name, written in self._manifest.written.items()}

    def _progress_for_the_journal(self) -> tuple[data.Layout, int, int]:
        finished = self._totals.rows_finished
        self._store.flush()
        return self._store.layout, self._totals.rows_read, finished

    def _on_input_checked(self) -> None:
        history, spec = self._history, self._spec
        if history and history.known_rows and (done := self._totals.rows_finished):
            log.info("Resuming: %s already finished.", "1 row is" if done == 1 else f"{done:,} rows are")
        if history and spec.output.order == "finished" and spec.output.output:
            self._store.put_first(data.Appender.indices_in(spec.output.output))
        self._start_writing(rows_come_in_turn=spec.sample is None)

    def _start_writing(self, *, rows_come_in_turn: bool) -> None:
        """Write while the rows run, unless the output must wait for the last of them to know its columns."""
        spec, store = self._spec, self._store
        if self._journal:
            self._journal.publish(self._progress_for_the_journal)
        if spec.output.order == "finished":
            self._writing = in_thread(lambda: self._write(store.as_finished), "promptmill-output")
        elif rows_come_in_turn and not (store.layout.flat and (spec.pipeline or spec.output.output)):
            shard, shards = spec.source.read_options.shard or (0, 1)
            first = shard + shards * self._manifest.written_rows
            self._writing = in_thread(lambda: self._write(lambda: store.as_ready(first, shards)), "promptmill-output")

    def _write(self, pages: Callable[[], Iterator[list[OutputRow]]]) -> Writer:
        output = self._spec.output
        writer = Writer(
            pages,
            self._spec.output_paths,
            self._store.layout,
            columns=self._rows.columns,
            order=output.order,
            kept_rows=self._kept_rows,
            watcher=self._opened.outputs,
            signatures=self._opened.outputs.signatures,
            readable=output.readable,
            has_one_schema=output.output_format == "parquet",
        )
        if (output.output or output.to_stdout) and not self._opened.leaves_output:
            writer.write()
        return writer

    def _stop_writing(self) -> None:
        """A writer that is stopped early removes its draft."""
        writing, self._writing = self._writing, None
        if writing and not writing.done():
            self._store.abandon()
            futures.wait([writing], _STOP_S if self._spec.output.output else 0)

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
        writing = self._writing  # The rows' thread may drop it meanwhile.
        if writing and writing.done():
            writing.result()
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
