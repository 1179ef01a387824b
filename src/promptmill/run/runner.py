"""One file run, from opening or resuming its state to its summary."""

import contextlib
import logging
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent import futures
from pathlib import Path
from typing import Any

from promptmill import files
from promptmill.client.blocking_core import BlockingCore
from promptmill.errors import JobError, PromptmillError, Terminated
from promptmill.launch.launcher import Launch
from promptmill.protocol import addresses, keys
from promptmill.worker.process import HAND_OVER_S

from .input_loader import InputLoader
from .locks import lock_output
from .plan import Plan
from .report import Report, log_notes
from .resuming import kept_in, resume
from .state import Manifest, State, UnsavedState, new_job_name
from .writing import Writer

log = logging.getLogger("promptmill")

_LOOK_S = 0.1
_SIZING_S = 2.0
_SIGNAL_S = 1.0  # for workers elsewhere to get the same signal, and to say that they drain


def run_file(plan: Plan) -> int:
    """Returns how many rows failed."""
    files.check_output(plan.output, plan.source.files)
    if plan.order == "finished" and plan.output:
        files.Appender.check(plan.output)
    log_notes(plan.source.notes)
    with contextlib.ExitStack() as stack:
        folder = plan.state_folder()
        if folder:
            state = State(folder)
            stack.enter_context(state.locked())
        else:
            state = UnsavedState(Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="promptmill-"))))
        stack.enter_context(lock_output([*plan.outputs.values()]))
        run = _Run(plan, state, resume(plan, state))
        try:
            with run.connected(folder):
                failed = run.to_the_end()
        except (KeyboardInterrupt, Terminated):
            if folder:
                log.info("The finished rows are kept in %s, and the same command resumes the run.", folder)
            raise
        if run.is_only_in_output:
            state.remove_store()
        return failed


class _Run:
    def __init__(self, plan: Plan, state: State, manifest: Manifest) -> None:
        self._plan, self._state, self._manifest = plan, state, manifest
        if plan.settings:  # a model's folder may be spelt another way than the last time
            plan.model = plan.settings.served_model_name = manifest.served_model or plan.model
        self._launch: Launch | None = None
        self._threads: list[futures.Future[None]] = []
        self._stamps = {name: files.output_stamp(path) for name, path in plan.outputs.items()}
        self.is_only_in_output = False

    @contextlib.contextmanager
    def connected(self, folder: Path | None) -> Iterator[None]:
        """A client and the job, on a broker of our own unless the plan names one."""
        plan = self._plan
        with contextlib.ExitStack() as stack:
            if plan.broker is None:
                # A run holds GPUs, and nobody is there to make room.
                self._launch = Launch(folder, stop_on_full_disk=True)
                stack.callback(self._launch.stop)
                if plan.settings and plan.settings.launcher == "ray":
                    plan.bind, plan.key = self._launch.open_to_ray(plan.bind, plan.key, insecure=plan.insecure)
                self._bound = self._launch.start_broker(plan.bind, plan.address_file, plan.key)
            stack.callback(lambda: futures.wait(self._threads[:1], 5))  # the writer removes its draft
            key = plan.key if plan.broker else keys.own(plan.key, "admin")
            self._core = core = stack.enter_context(
                BlockingCore(
                    plan.broker or addresses.local_form(self._bound),
                    plan.model,
                    key,
                    connect_timeout=plan.connect_timeout,
                )
            )
            if self._launch:
                self._launch.on_error = core.fail
            self._delete_the_job_before()
            self._job = core.blocking_job(
                core.open_job(self._manifest.job, "run", priority=plan.priority, weights=self._manifest.kept_weights)
            )
            try:
                yield
            except Terminated:
                self._drain()
                raise
            finally:
                self._leave_shared_pool(resumable=folder is not None)

    def to_the_end(self) -> int:
        plan, manifest = self._plan, self._manifest
        before = self._job.status()
        self._state.check_chunks(manifest.kept_rows + before["total"])
        if not manifest.started and before["total"]:
            self._start_workers()
        if plan.retry_failed and before["failed"]:
            self._save(retries=manifest.retries + 1)
        self._job.reopen()
        loader = InputLoader(plan, self._state, manifest, self._job)
        loader.check_known(stored=before["total"])
        if plan.retry_failed:
            self._save(retried_as=plan.options)

        def read_the_rest() -> None:
            loader.add_new()
            self._job.close()

        report, writer = Report(plan, manifest.kept_rows, self._job.status()), self._writer()
        self._threads = [_in_thread(writer.write), _in_thread(read_the_rest)]
        with contextlib.closing(report):
            if not before["total"]:
                self._size_the_job(loader, self._threads[1])
            if not manifest.started:
                self._start_workers()
            status = self._watch(report)
            self._finish(writer, status)
            report.summary(status)
        return int(status["failed"])

    def _watch(self, report: Report) -> dict[str, Any]:
        reported_engine = False
        while True:
            done, unfinished = futures.wait(self._threads, _LOOK_S, futures.FIRST_EXCEPTION)
            for thread in done:
                thread.result()
            status = self._job.status()
            if status["completed"] + status["failed"] < status["total"]:
                self._start_workers()
            if not self._manifest.started and (self._plan.broker or status["state"] != "waiting"):
                self._save(started=True)
            supervisor = self._launch and self._launch.supervisor
            if supervisor and supervisor.info and not reported_engine:
                reported_engine = True
                report.engine_is_ready(supervisor.info)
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

    def _start_workers(self) -> None:
        launch, settings = self._launch, self._plan.settings
        if launch and settings and not launch.supervisor:
            launch.start_workers(settings, self._bound, keys.own(self._plan.key, "worker"))

    def _drain(self) -> None:
        """A cluster manager stops every node at once, and their workers need this broker for their last rows."""
        plan, started = self._plan, time.monotonic()
        if self._launch:
            self._launch.drain()
        if not (plan.bind and plan.settings):
            return
        while (elapsed := time.monotonic() - started) < plan.settings.drain_timeout + HAND_OVER_S:
            states = {worker["state"] for worker in self._core.background.run(self._core.overview())["workers"]}
            if not states or (elapsed > _SIGNAL_S and "draining" not in states):
                return
            time.sleep(_LOOK_S)

    def _writer(self) -> Writer:
        plan, manifest = self._plan, self._manifest
        return Writer(
            self._job,
            plan.outputs,
            layout=plan.first_layout().widened(manifest.kept_keys),
            columns=plan.source.columns,
            order="finished" if plan.order == "finished" else "input",
            cancelled_is_error=True,
            kept_rows={key: kept.rows for key, kept in manifest.kept.items()},
            note_size=self._state.note_size,
            stamps=self._stamps,
        )

    def _finish(self, writer: Writer, status: dict[str, Any]) -> None:
        plan = self._plan
        if plan.output is None or files.is_device(plan.output) or status["failed"]:
            return
        self._save(
            kept={key: kept_in(plan, key, rows) for key, rows in writer.rows.items() if rows},
            kept_keys=writer.layout.flags,
            kept_weights=status["weights"],
            job=new_job_name(),  # so that a store which a crash leaves behind is not taken for the next rows'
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
                self._job.cancel() if resumable and not self.is_only_in_output else self._job.delete()

    def _save(self, **changes: Any) -> None:
        for name, value in changes.items():
            setattr(self._manifest, name, value)
        self._state.save(self._manifest)


def _in_thread(work: Callable[[], None]) -> futures.Future[None]:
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
