"""One file run, from opening or resuming its state to its summary."""

import contextlib
import logging
import tempfile
import threading
import uuid
from collections.abc import Callable, Iterator
from concurrent import futures
from pathlib import Path
from typing import Any

from promptmill import data
from promptmill.client.cache.answer_cache import KeptAnswers
from promptmill.client.cache.fingerprints import weights_of
from promptmill.client.cache.keys import Keys
from promptmill.client.jobs import coverage
from promptmill.client.jobs.stored_result import FinishedRow
from promptmill.errors import JobError, PromptmillError, Terminated

from .input_loader import InputLoader
from .locks import lock_output
from .output_rows import OutputRow, stored_pages
from .report import Report, log_notes
from .resuming import kept_in, resume
from .reusing import Keeper, RowKeys
from .run_pool import RunPool
from .spec import Plan
from .state import Manifest, State, UnsavedState, new_job_name
from .writing import Writer

log = logging.getLogger("promptmill")

_POLL_S = 0.1
_SIZING_S = 2.0


def run_file(plan: Plan) -> int:
    """Returns how many rows failed."""
    with opened_state(plan) as state:
        run = _Run(plan, state, resume(plan, state))
        try:
            with run.connected():
                failed = run.to_the_end()
        except (KeyboardInterrupt, Terminated):
            if folder := plan.state_folder():
                log.info("The finished rows are kept in %s, and the same command resumes the run.", folder)
            raise
        if run.is_only_in_output:
            state.remove_store()
            if not plan.keeps_answers:
                state.discard_answers()
        return failed


@contextlib.contextmanager
def opened_state(plan: Plan) -> Iterator[State]:
    """Checks the output, and holds the locks on it and on the state folder."""
    data.check_output(plan.output, plan.source.files)
    if plan.order == "finished" and plan.output:
        data.Appender.check(plan.output)
    log_notes(plan.source.notes)
    with contextlib.ExitStack() as stack:
        if folder := plan.state_folder():
            state = State(folder)
            stack.enter_context(state.locked())
        else:
            state = UnsavedState(Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="promptmill-"))))
        stack.enter_context(lock_output([*plan.outputs.values()]))
        stack.callback(KeptAnswers(state.answers).close)
        yield state


class _Run:
    def __init__(self, plan: Plan, state: State, manifest: Manifest) -> None:
        self._plan, self._state, self._manifest = plan, state, manifest
        if plan.settings:  # a model's folder may be spelt another way than the last time
            plan.model = plan.settings.served_model_name = manifest.served_model or plan.model
        self._reuses = manifest.is_update or plan.cache is not None
        manifest.keeps_answers &= plan.keeps_answers
        self._kept = KeptAnswers(state.answers if manifest.keeps_answers or manifest.is_update else None, plan.cache)
        self._threads: list[futures.Future[None]] = []
        self._output_signatures = {name: data.output_signature(path) for name, path in plan.outputs.items()}
        self.is_only_in_output = False

    @contextlib.contextmanager
    def connected(self) -> Iterator[None]:
        """A client and the job, on a broker of our own unless the plan names one."""
        plan, folder = self._plan, self._plan.state_folder()
        with contextlib.ExitStack() as stack:
            stack.callback(lambda: futures.wait(self._threads[:1], 5))  # the writer removes its draft
            self._pool = stack.enter_context(RunPool(plan, folder))
            self._core, self._stamps = self._pool.core, self._pool.stamps(self._kept)
            self._delete_the_job_before()
            if self._reuses and not (plan.broker or self._manifest.kept_weights):
                # Kept answers go into the job before any worker has, and a resume must not add others' to them.
                self._save(kept_weights=weights_of(self._current_stamps()))
            weights = self._manifest.kept_weights
            self._job = self._core.blocking_job(
                self._core.open_job(self._manifest.job, "run", priority=plan.priority, weights=weights)
            )
            try:
                yield
            except Terminated:
                self._pool.drain()
                raise
            finally:
                self._leave_shared_pool(resumable=folder is not None)

    def to_the_end(self) -> int:
        plan, manifest = self._plan, self._manifest
        before = self._job.status()
        self._state.check_chunks(manifest.kept_rows + before["total"])
        must_start = not (manifest.started or self._reuses)
        if must_start and before["total"]:
            self._pool.start_workers()
        if plan.retry_failed and before["failed"]:
            self._save(retries=manifest.retries + 1)
        self._job.reopen()
        row_keys = self._row_keys()
        loader = InputLoader(plan, self._state, manifest, self._job, row_keys)
        loader.check_known(stored=before["total"])
        if plan.retry_failed:
            self._save(retried_as=plan.options)

        def read_the_rest() -> None:
            loader.add_new()
            self._job.close()

        report, writer = Report(plan, manifest.kept_rows, self._job.status()), self._writer()
        self._threads = [in_thread(writer.write), in_thread(read_the_rest)]
        with contextlib.closing(report):
            if not before["total"]:
                self._size_the_job(loader, self._threads[1])
            if must_start:
                self._pool.start_workers()
            status = self._watch(report)
            self._finish(writer, status)
            report.summary(status, row_keys.reused if row_keys and self._reuses else None)
        return int(status["failed"])

    def _watch(self, report: Report) -> dict[str, Any]:
        reported_engine, awaits_coverage = False, self._plan.recipe.task == "choose"
        while True:
            done, unfinished = futures.wait(self._threads, _POLL_S, futures.FIRST_EXCEPTION)
            for thread in done:
                thread.result()
            status = self._job.status()
            if status["completed"] + status["failed"] < status["total"]:
                self._pool.start_workers()
            if not self._manifest.started and (self._plan.broker or status["state"] != "waiting"):
                self._save(started=True)
            if (info := self._pool.engine_info) and not reported_engine:
                reported_engine = True
                report.engine_is_ready(info)
            if awaits_coverage and (status["completed"] >= coverage.FIRST_ROWS or status["state"] == "finished"):
                awaits_coverage = False
                # Rows run in the order of their prefixes, so the input's first ones may be the last to finish.
                coverage.warn_if_low(row.answer() for page in self._job.pages("finished", partial=True) for row in page)
            report.update(status)
            if not unfinished:
                if status["state"] != "finished":
                    raise JobError(f"the job was {status['state']}; the same command resumes it", status["state"])
                return status

    def _size_the_job(self, loader: InputLoader, reading: futures.Future[None]) -> None:
        """The workers start differently for a small job, so they wait a moment for the end of the input."""
        if self._plan.settings and futures.wait([reading], _SIZING_S).done:
            reading.result()
            self._plan.settings.job_tokens = loader.tokens

    def _row_keys(self) -> RowKeys | None:
        plan, manifest = self._plan, self._manifest
        if not self._kept:
            return None
        keys = Keys(self._core.own_tenant, plan.recipe.seed, manifest.run_id)
        retries = manifest.retries if manifest.is_update and plan.retry_failed else 0
        return RowKeys(keys, self._kept, self._current_stamps if self._reuses else None, retries, plan.state_folder())

    def _current_stamps(self) -> list[str]:
        return self._core.background.run(self._stamps.get(self._plan.model, self._plan.recipe.adapter))

    def _pages(self) -> Iterator[list[OutputRow]]:
        keeper = Keeper(self._kept)

        def on_page(page: list[FinishedRow]) -> None:
            if any(row.cursor is None for row in page):
                raise JobError("the job was cancelled; the same command resumes it", "cancelled")
            keeper.keep(page)

        yield from stored_pages(self._job, self._plan.order, on_page=on_page)
        if self._kept:
            self._core.background.run(self._stamps.confirm(self._plan.recipe.adapter))

    def _writer(self) -> Writer:
        plan, manifest = self._plan, self._manifest
        return Writer(
            self._pages,
            plan.outputs,
            readable=plan.readable,
            layout=plan.first_layout().widened(manifest.kept_keys),
            columns=plan.source.columns,
            order=plan.order,
            kept_rows={key: kept.rows for key, kept in manifest.kept.items()},
            note_size=self._state.note_size,
            signatures=self._output_signatures,
        )

    def _finish(self, writer: Writer, status: dict[str, Any]) -> None:
        plan = self._plan
        if plan.output is None or data.is_device(plan.output) or status["failed"]:
            return
        self._save(
            kept={key: kept_in(plan, key, rows) for key, rows in writer.rows.items() if rows},
            kept_keys=writer.layout.flags,
            kept_weights=status["weights"],
            job=new_job_name(),  # so that a store which a crash leaves behind is not taken for the next rows'
            is_update=False,
            run_id=uuid.uuid4().hex,
        )
        self.is_only_in_output = True

    def _delete_the_job_before(self) -> None:
        if self._manifest.replaces:
            with contextlib.suppress(JobError):
                self._core.blocking_job(self._core.find_job(self._manifest.replaces)).delete()
            self._save(replaces=None)

    def _leave_shared_pool(self, *, resumable: bool) -> None:
        if self._plan.broker and self._core.connection.is_open:
            with contextlib.suppress(PromptmillError):
                if resumable and not self.is_only_in_output:
                    self._job.cancel()
                else:
                    self._job.delete()

    def _save(self, **changes: Any) -> None:
        for name, value in changes.items():
            setattr(self._manifest, name, value)
        self._state.save(self._manifest)


def in_thread(work: Callable[[], None]) -> futures.Future[None]:
    """A daemon, since standard input may block for ever."""
    future: futures.Future[None] = futures.Future()

    def run() -> None:
        try:
            work()
            future.set_result(None)
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future
