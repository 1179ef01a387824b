"""One `map` or `run --fn`, from opening its state to writing its output."""

import asyncio
import contextlib
import logging
import time
import uuid
from collections.abc import Callable, Iterable, Iterator
from concurrent import futures
from dataclasses import replace

from promptmill import data
from promptmill.client.cache.answer_cache import KeptAnswers
from promptmill.client.cache.fingerprints import PoolStamps
from promptmill.client.cache.keys import Keys
from promptmill.client.core import ClientCore
from promptmill.client.progress import Progress
from promptmill.client.transport.background_loop import Background
from promptmill.errors import Terminated, UsageError
from promptmill.run.functions.calls import Sources
from promptmill.run.functions.function_spec import Pipeline
from promptmill.run.functions.row_runner import Runner
from promptmill.run.functions.trace import Trace
from promptmill.run.output_rows import OutputRow
from promptmill.run.report import log_notes, reused_line, speed_line, terminal_progress
from promptmill.run.result import MapResult
from promptmill.run.resuming import find_earlier_run
from promptmill.run.row_store import RowStore
from promptmill.run.rows import PipelineRow, PipelineRows
from promptmill.run.run_pool import RunPool
from promptmill.run.runner import in_thread, opened_state
from promptmill.run.spec import Plan
from promptmill.run.state import PIPELINE, Manifest, State
from promptmill.run.waiting_rows import sorted_by_prefix
from promptmill.run.writing import Writer

log = logging.getLogger("promptmill")

_POLL_S = 0.25
_STOP_S = 10.0


class MapRun:
    """`open`, then `run_blocking` or `run`, then `finish`, and always `close`. Only `run` does not block."""

    def __init__(self, plan: Plan, pipeline: Pipeline, progress: Progress, total: int | None = None) -> None:
        self._plan, self._pipeline, self._progress, self._total = plan, pipeline, progress, total
        self._stack = contextlib.ExitStack()
        self._following: futures.Future[None] | None = None

    def open(self) -> None:
        """Refuses whatever is wrong with the input, the output or the state. No model is needed for that."""
        plan, pipeline, stack = self._plan, self._pipeline, self._stack
        stack.callback(self._progress.close)
        self.state = stack.enter_context(opened_state(plan))
        scratch = plan.state_folder()
        rows = PipelineRows(plan, pipeline, scratch)
        self._rows: Iterable[PipelineRow] = rows if pipeline.function else sorted_by_prefix(rows, scratch)
        self._trace = None
        if pipeline.trace:
            data.check_output(str(pipeline.trace), [*plan.source.files, *plan.outputs.values()])
            self._trace = stack.enter_context(contextlib.closing(Trace(pipeline.trace)))
        self._manifest = _resume(plan, self.state)
        self.kept = KeptAnswers(self.state.answers, plan.cache)
        if plan.cache:
            plan.cache.refresh()
        self._store = RowStore(_first_layout(plan, pipeline, rows.columns), scratch)
        self._output_signatures = {name: data.output_signature(path) for name, path in plan.outputs.items()}
        if plan.order == "finished":
            self._following = in_thread(lambda: self._write(self._store.as_finished))

    def connect(self, core: ClientCore, stamps: PoolStamps, start_workers: Callable[[], None] = lambda: None) -> None:
        """Say which pool is to answer."""
        plan = self._plan
        keys = Keys(core.own_tenant, plan.recipe.seed, self._manifest.run_id)
        sources = Sources(core, self.kept, stamps, keys, plan.priority, plan.retry_failed, start_workers)
        self.runner = Runner(plan, self._pipeline, self._rows, sources, self._store, self._trace)

    async def run(self) -> None:
        """Run every row on the caller's loop."""
        task = asyncio.create_task(self.runner.run())
        try:
            while not (await asyncio.wait([task], timeout=_POLL_S))[0]:
                self._show_progress()
        finally:
            if task.cancel():
                await asyncio.wait([task])
        if failure := task.result():
            raise failure

    def run_blocking(self, drain: Callable[[], None] = lambda: None) -> None:
        """Run every row on a new loop, since the caller's thread may have one running, as a notebook's has."""
        background = Background("promptmill-pipeline")
        future = background.submit(self.runner.run())
        try:
            while not futures.wait([future], _POLL_S).done:
                self._show_progress()
        except Terminated:
            drain()
            raise
        finally:
            if future.cancel():
                self.runner.has_ended.wait(_STOP_S)
            background.stop()
        if failure := future.result():
            raise failure

    def finish(self, *, to_stdout: bool = False) -> MapResult:
        """Write the output."""
        plan = self._plan
        self._progress.finish(self.runner.counts(None))
        self._progress.close()
        log_notes(plan.source.notes)
        self._store.close()
        if self._following:
            self._following.result()
        elif plan.output or to_stdout:
            self._write(self._store.in_input_order)
        if not self._store.failed:
            self.state.save(self._manifest.model_copy(update={"run_id": uuid.uuid4().hex}))
            if not plan.keeps_answers:
                self.state.discard_answers()
        return MapResult(self._store, self.runner.totals.reused)

    def close(self) -> None:
        """Lets go of the locks."""
        self._stack.close()

    def summary(self, seconds: float) -> str:
        """Return what a command says at its end."""
        store, totals = self._store, self.runner.totals
        done = store.rows - store.failed
        lines = [f"{done:,} row{'s' * (done != 1)} done, {store.failed:,} failed, {store.dropped:,} dropped."]
        lines += [reused_line(totals.reused), f"{totals.made:,} {'was' if totals.made == 1 else 'were'} made."]
        if totals.prompt_tokens:
            lines.append(speed_line(totals.output_tokens, seconds, totals.cached_tokens / totals.prompt_tokens))
        if store.failed:
            lines.append("Each failed row has its cause under `error`.")
        return " ".join(lines)

    @property
    def failed(self) -> int:
        """How many rows have failed."""
        return self._store.failed

    def _show_progress(self) -> None:
        if self._following and self._following.done():
            self._following.result()
        log_notes(self._plan.source.notes)
        self._progress.update(self.runner.counts(self._total))

    def _write(self, pages: Callable[[], Iterator[list[OutputRow]]]) -> None:
        Writer(
            pages,
            self._plan.outputs,
            self._store.layout,
            order=self._plan.order,
            note_size=self.state.note_size,
            signatures=self._output_signatures,
            readable=self._plan.readable,
        ).write()


def run_pipeline(plan: Plan, pipeline: Pipeline) -> int:
    """For `run --fn` and `run --turns-column`. Returns how many rows failed."""
    run = MapRun(plan, pipeline, terminal_progress(plan))
    with contextlib.closing(run):
        run.open()
        try:
            with RunPool(plan, plan.state_folder()) as pool:
                run.connect(pool.core, pool.stamps(run.kept), pool.start_workers)
                run.run_blocking(pool.drain)
                seconds = time.monotonic() - (run.runner.totals.first_sent_at or 0.0)
        except (KeyboardInterrupt, Terminated):
            if folder := plan.state_folder():
                log.info("The finished calls are kept in %s, and the same command resumes the run.", folder)
            raise
        run.finish(to_stdout=True)
        run.state.remove_store()
        log.info("%s", run.summary(seconds))
    return run.failed


def _resume(plan: Plan, state: State) -> Manifest:
    """A pipeline goes on whatever has changed, since only the answers whose keys still match are reused."""
    earlier, ours = find_earlier_run(plan, state)
    if earlier and not plan.restart:
        if earlier.is_pipeline:
            return earlier
        if earlier.started or state.has_finished_rows():
            raise UsageError(
                f"{state.folder} holds a run that is no pipeline. Give another output to keep it, or else --restart "
                "(in Python, restart=True)"
            )
    state.discard_answers()
    manifest = Manifest(asked=PIPELINE, started=True, legacy_reading=False, keeps_answers=True)
    state.save(manifest)
    state.clear(keep_sizes=[*ours.values()])
    return manifest


def _first_layout(plan: Plan, pipeline: Pipeline, columns: tuple[str, ...]) -> data.Layout:
    if pipeline.function:
        return data.Layout(flat=data.Flat(columns, (), True, plan.source.arrow_types))
    layout = replace(plan, flat=True).first_layout()
    assert layout.flat
    return replace(layout, source=False, flat=replace(layout.flat, inputs=columns))
