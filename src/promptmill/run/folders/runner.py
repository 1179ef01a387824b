"""One task of a run from a folder to a folder: look at the ledger, run the unfinished files, and publish each."""

import asyncio
import logging
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from promptmill import data
from promptmill.client.cache.fingerprints import PoolFingerprints
from promptmill.data.read.damage import DamagedFileError
from promptmill.data.strict_json import as_text
from promptmill.errors import UsageError

from ..ending import ask_about_a_missing_return
from ..left_out_rows import add_left_out
from ..one_request import OneRequest
from ..report import RunSummary, log_notes
from ..result import MapResult
from ..rows import RunRows
from ..run_loop import RunLoop
from ..spec import RunSpec
from ..tasks import Function, RowTask, Turns, needs_coroutines
from .agreement import Agreement
from .file_rows import FileReader
from .ledger import Ledger
from .models import FolderModels
from .open_files import OpenFile, OpenFiles
from .progress import FileTotals
from .publishing import Publisher
from .reading import Reading
from .records import FileRecord, Fingerprints
from .survey import Survey, Work
from .task_states import TaskStates
from .written_rows import WrittenRows

log = logging.getLogger("promptmill")

_POLL_S = 0.05
_PUBLISHERS = 4  # Each mostly waits for a disk or an object store.
_FILES_A_TURN = 64
_FIRST_FILES = 8


class FolderRunner(RunLoop):
    """For a spec that has a `share`."""

    def open(self) -> None:
        """As `RunLoop.open`."""
        spec, state, stack = self._spec, self.state, self._stack
        assert spec.share and spec.output.output
        self._share, self._ledger, self._reader = spec.share, Ledger(spec.output.output), FileReader(spec)
        sources = [file.source for file in spec.share.of_all_tasks]
        data.check_output(spec.output.output, sources, spec.output.output_format)
        self._check_trace([*sources, *(self._ledger.path_of(file.name) for file in spec.share.of_all_tasks)])
        log_notes(spec.source.notes)
        stack.enter_context(state.locked([]))
        self._states = TaskStates(spec, state)
        trial = self._states.earlier if self._states.earlier and self._states.earlier.started else None
        self._agreement = Agreement(spec, self._ledger, trial)
        self._find_named_columns()
        trial_digests = {note.digest for note in state.file_notes() if note.digest} if self._states.earlier else set()
        self._survey = Survey(spec, self._ledger, self._reader, self._agreement, trial_digests)
        self._refuse_unfit_options()
        self._manifest = self._states.manifest
        self._open_cache_and_trace()
        self._files = self._store = OpenFiles(state.folder)
        stack.callback(self._files.discard)
        self._threads = stack.enter_context(ThreadPoolExecutor(_PUBLISHERS, "promptmill-output"))
        self._written, self._held = FileTotals(), list[OpenFile]()
        shard = spec.output.shard_files
        task = f"{shard[0]}/{shard[1]}" if shard else as_text(str(state.folder))
        self._publisher = Publisher(spec, self._ledger, self._reader, self._agreement, self._manifest.name, task)

    def finish(self) -> MapResult:
        """As `RunLoop.finish`."""
        spec, jobs = self._spec, self._survey.jobs
        log_notes(spec.source.notes)
        self._publish_held_files()
        self._publisher.check([job for job in jobs if job.work is not Work.NOTHING and not job.fault])
        self._progress.finish(self._counts(None))
        self._progress.close()
        skipped = [job.record for job in jobs if job.record and job.work is Work.NOTHING and not job.fault]
        self._skipped = len(skipped)
        self._written.add(skipped)
        finished = {job.file.name for job in jobs if not job.fault}
        self._ledger.forget_unreadable_but_for({file.name for file in self._share.of_all_tasks} - finished)
        self._faults = [job.fault for job in jobs if job.fault]
        self._survey.see_to_leftovers(self._publisher.task)
        self._ledger.remove_drafts(finished)
        if spec.output.output_format == "parquet":
            self._publisher.give_one_schema(self._share.of_all_tasks)
        self._states.end(keeps_logs=bool(self._written.failed))
        paths = [self._ledger.path_of(job.file.name) for job in jobs if not job.fault]
        return MapResult(WrittenRows(paths, self._written, self._faults), self._totals.reused)

    def summary(self) -> RunSummary:
        """As `RunLoop.summary`."""
        written, own = self._written, len(self._share.own)
        summary = self._summary(
            written.rows - written.failed, written.failed, written.dropped, shows_reuse=bool(self._totals.reused)
        )
        files = f"{written.files:,} of {own:,} {'file is' if own == 1 else 'files are'} finished"
        files += f", {self._skipped:,} of them before this run." if self._skipped else "."
        return replace(summary, files=files, unreadable=self._faults)

    def _watch_models(self, pool: PoolFingerprints) -> FolderModels:
        self._models = FolderModels(self._spec, self.state, self._manifest, pool)
        return self._models

    def _find_named_columns(self) -> None:
        settings = self._agreement.settings
        if settings.named_columns is None:
            settings.named_columns = self._reader.find_named_columns(self._share.of_all_tasks)
        self._reader.named_columns = settings.named_columns

    def _refuse_unfit_options(self) -> None:
        """Until the folder has answers, options that fit none of the first files more likely have a slip."""
        misfits = []
        for job in () if self._agreement.settings.started else self._survey.jobs[:_FIRST_FILES]:
            try:
                if (spec := self._reader.open(job.file)).source.all_columns:
                    RunRows(spec, self.state.folder)
                    return
            except DamagedFileError:
                continue
            except UsageError as error:
                misfits.append(error)
        if misfits:
            raise misfits[0]

    async def _run_tasks(self) -> None:
        agreement, sources = self._agreement, self._sources
        await sources.on_connection(agreement.compare_models(self._models, self._survey.records))
        reading = await asyncio.to_thread(self._begin)
        has_ended = asyncio.Event()
        publishing = asyncio.create_task(self._publish_until(has_ended))
        running = asyncio.create_task(self._run_files(reading))
        try:
            await asyncio.wait([running, publishing], return_when=asyncio.FIRST_COMPLETED)
            has_ended.set()
            await publishing
            await running
        finally:
            self._files.abandon()
            running.cancel()
            publishing.cancel()
            await asyncio.gather(running, publishing, return_exceptions=True)

    def _begin(self) -> Reading:
        """Up to here, a run that is refused leaves the folder and the state as they were."""
        survey, states, settings = self._survey, self._states, self._agreement.settings
        survey.settle(states)
        self._agreement.save()
        if 0 < (finished := sum(job.work is Work.NOTHING for job in survey.jobs)) < len(survey.jobs):
            log.info("Resuming: %s of %s files are already finished.", f"{finished:,}", f"{len(survey.jobs):,}")
        states.begin()
        add_left_out(self.state, survey.rows_to_set_aside(states))
        self._cache.others = states.answers_of_others(
            [job.file.name for job in survey.jobs if job.work is not Work.NOTHING]
        )
        for folder in self._cache.others:
            self._stack.callback(folder.close)
        self._models.starts_afresh = not (needs_coroutines(self._spec) or self._cache.has_answers())

        def on_open(name: str, rows: RunRows) -> None:
            states.note_begun(name)
            rows.go_on_from(self._manifest, self._cache)

        return Reading(
            survey.jobs,
            self._reader,
            self._ledger,
            self._files,
            on_open,
            counts_within_files=settings.counts_within_files,
        )

    async def _run_files(self, reading: Reading) -> None:
        if spec := await asyncio.to_thread(reading.begin):
            self.spec_with_rows = spec
            await self._task_for(spec, reading).run()

    def _task_for(self, spec: RunSpec, reading: Reading) -> RowTask:
        common = spec, reading.rows(), self._sources, self._files, self._totals
        if needs_coroutines(spec):
            return (Function if spec.has_function else Turns)(*common, self._trace)
        return OneRequest(*common, None, lambda: None)

    async def _publish_until(self, has_ended: asyncio.Event) -> None:
        confirmed: Fingerprints = {}
        while True:
            is_last_turn, complete = has_ended.is_set(), self._files.take_complete()
            if (used := self._models.used) != confirmed:
                await self._sources.on_connection(self._agreement.learn_parts(self._models))
                await asyncio.to_thread(self._agreement.confirm, used)
                confirmed = used
            await self._publish(self._without_suspects(complete))
            if is_last_turn:
                return
            await asyncio.sleep(_POLL_S)

    def _without_suspects(self, complete: list[OpenFile]) -> list[OpenFile]:
        """Until some row has succeeded, the function may be at fault, and a file with no good row replaces none."""
        files, self._held = [*self._held, *complete], []
        for file in files if not self._files.succeeded else ():
            earlier = file.job.record
            if earlier and earlier.rows > earlier.failed and file.source_rows and not file.job.fault:
                self._held.append(file)
                self._files.stop_waiting_for(file)
        return [file for file in files if file not in self._held]

    async def _publish(self, files: list[OpenFile]) -> None:
        loop = asyncio.get_running_loop()
        for start in range(0, len(files), _FILES_A_TURN):
            used, some = self._models.used, files[start : start + _FILES_A_TURN]
            await asyncio.to_thread(self._agreement.confirm, used)
            records = await asyncio.gather(
                *(loop.run_in_executor(self._threads, self._publish_one, file, used) for file in some)
            )
            self._written.add(filter(None, records))

    def _publish_one(self, file: OpenFile, used: Fingerprints) -> FileRecord | None:
        record = None if file.job.fault else self._publisher.publish(file, self._files, used, self._models.with_context)
        self._files.close(file)
        return record

    def _publish_held_files(self) -> None:
        """A function that forgets to return drops every row."""
        dropped = self._written.dropped + sum(file.dropped for file in self._held)
        if dropped > self._files.failed and not self._files.succeeded:
            ask_about_a_missing_return(self._spec.output, replaces_rows=bool(self._held))
        self._written.add(filter(None, (self._publish_one(file, self._models.used) for file in self._held)))
