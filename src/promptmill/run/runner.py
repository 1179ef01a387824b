"""One run, from the command or from `map`: open the state, run each row's task, write the output, and sum up."""

import asyncio
import contextlib
import logging
import weakref
from collections.abc import Callable, Iterator
from concurrent import futures
from dataclasses import replace
from itertools import count

from promptmill import data
from promptmill.client.cache.fingerprints import PoolFingerprints
from promptmill.client.progress import Progress
from promptmill.client.transport.background_loop import in_thread
from promptmill.errors import JobError, Terminated

from .continuing import open_run
from .ending import Ending
from .folders.runner import FolderRunner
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
from .run_loop import RunLoop
from .run_pool import RunPool
from .sampled_rows import SampledRows
from .spec import RunSpec
from .tasks import Function, RowTask, Turns, needs_coroutines
from .writing import Writer

log = logging.getLogger("promptmill")

_STOP_S = 10.0
_NOTE_S = 3.0  # for which the end of a run waits to learn what its model is made of
_MOST_PASSES = 3  # over the rows, while a pipeline's model keeps changing


def run_file(spec: RunSpec, progress: Progress) -> RunSummary:
    """The whole of `promptmill run`, which has a pool of its own unless the spec names one."""
    with contextlib.closing(runner_for(spec, progress)) as runner:
        runner.open()
        try:
            with RunPool(spec.pool_to_start, runner.state.logs) as pool:
                runner.connect(pool.core, pool.fingerprints(runner.model_notes), pool.start_workers)
                pool.on_engine_ready = lambda info: log_engine_notes(runner.spec_with_rows, info)
                runner.run_blocking(pool.core.callers_loop, pool.look_after, pool.drain)
        except (KeyboardInterrupt, Terminated):
            if folder := runner.state.folder:
                log.info("The finished answers are kept in %s, and the same command resumes the run.", folder)
            raise
        runner.finish()
        return runner.summary()


def runner_for(spec: RunSpec, progress: Progress, total_rows: int | None = None) -> RunLoop:
    """The runner that suits the spec's input and output."""
    return FolderRunner(spec, progress) if spec.share else Runner(spec, progress, total_rows)


class Runner(RunLoop):
    """Takes the input as one sequence of rows, whose output is complete only at the end."""

    _store: RowStore
    _writing: futures.Future[Writer] | None = None
    _journal: Journal | None = None

    def open(self) -> None:
        """As `RunLoop.open`."""
        spec, state, stack = self._spec, self.state, self._stack
        data.check_output(spec.output.output, spec.source.files, spec.output.output_format)
        if spec.output.order == "finished" and spec.output.output:
            data.Appender.check(spec.output.output)
        self._check_trace([*spec.source.files, *spec.output_paths.values()])
        log_notes(spec.source.notes)
        stack.enter_context(state.locked([*spec.output_paths.values()]))
        # A pipeline's ids are checked first, so that a mistake in them leaves no state behind.
        self._rows = SampledRows(spec) if spec.sample else RunRows(spec, state.folder)
        migrate(spec, state)
        self._opened = open_run(spec, state)
        self._manifest = self._opened.manifest
        self._open_cache_and_trace()
        self._history = None if spec.pipeline or spec.sample else History(spec, state, self._manifest)
        if self._history:
            self._is_recounting = self._history.known_rows > 0
            self._rows = RunRows(replace(spec, request=self._history.first_request), state.folder)
            if self._history.images:
                self._rows.noted_id = self._history.images.noted_id
        self._rows.go_on_from(self._manifest, self._cache)
        self._ending = Ending(spec, state, self._opened, self._history)
        stack.callback(self._ending.close)
        if spec.reuse.restart and state.folder:
            discard_journals(state.folder)
        self._store = self._new_store()
        stack.callback(self._stop_writing)

    def finish(self) -> MapResult:
        """As `RunLoop.finish`."""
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
        self._ending.note(writer, store, self._failed, self._models.makers())
        result = MapResult(store, self._totals.reused, self._spec.source.labels, is_sample=bool(self._spec.sample))
        # The store itself is freed only by a full garbage collection, which a large program seldom has.
        weakref.finalize(result, store.discard)
        return result

    def summary(self) -> RunSummary:
        """As `RunLoop.summary`."""
        shows_reuse = self._history is None or self._history.looks_beyond_itself
        return self._summary(self._done, self._failed, self._store.dropped, shows_reuse=shows_reuse)

    def _watch_models(self, pool: PoolFingerprints) -> RunModels:
        spec, state, manifest = self._spec, self.state, self._manifest
        self._models = RunModels(spec, state, manifest, pool)
        self._one_model = OneModel(spec, state, manifest, self._models, may_change=self._opened.may_change_model)
        return self._models

    async def _run_tasks(self) -> None:
        await (self._run_pipeline() if self._history is None else self._run_plain(self._history))

    async def _run_plain(self, history: History) -> None:
        sources, model, opened = self._sources, self._one_model, self._opened
        if not (opened.leaves_output and self._spec.reuse.update):
            await sources.on_connection(model.compare())
        if opened.leaves_output:
            return
        await sources.on_connection(opened.carried.prepare(self._manifest, self._models, self._rows))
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
        await sources.on_connection(self._opened.carried.prepare(self._manifest, self._models, self._rows))
        # Without an output, `map` takes answers as they come, as `generate` does.
        may_mix = spec.reuse.allow_mixed or not (spec.output.output or spec.output.stdout)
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
            totals.live_jobs = []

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
        self._is_recounting = False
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
            stdout=output.stdout,
            readable=output.readable,
            has_one_schema=output.output_format == "parquet",
        )
        if (output.output or output.stdout) and not self._opened.leaves_output:
            writer.write()
        return writer

    def _stop_writing(self) -> None:
        """A writer that is stopped early removes its draft."""
        writing, self._writing = self._writing, None
        if writing and not writing.done():
            self._store.abandon()
            futures.wait([writing], _STOP_S if self._spec.output.output else 0)

    def _show_progress(self) -> None:
        writing = self._writing  # The rows' thread may drop it meanwhile.
        if writing and writing.done():
            writing.result()
        super()._show_progress()
