"""Which of a task's files are finished, and what is to become of the others. A finished one is usually not read."""

import logging
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from enum import Enum, auto

from promptmill.data import storage
from promptmill.data.stamps import Stamp, stamp_of, stamps_of
from promptmill.data.write.reading_back import index_of, output_digest, read_output
from promptmill.errors import PromptmillError, UsageError
from promptmill.repeats import digest_of

from ..carrying import error_of
from ..output_rows import OutputRow
from ..share import FilePair, Share
from ..spec import RunSpec
from .agreement import Agreement
from .file_rows import FileReader
from .ledger import Ledger
from .records import KEY_BYTES, FileRecord
from .task_states import TaskStates

log = logging.getLogger("promptmill")

_MOST_NAMED = 5


class Work(Enum):
    """What a file needs."""

    NOTHING = auto()
    ALL_ROWS = auto()  # Those that have kept answers cost nothing.
    OTHER_ROWS = auto()  # Those that its output has are carried over from it.


@dataclass(slots=True)
class FileJob:
    """One file of the task's share."""

    file: FilePair
    stamp: Stamp | None  # of the output, as it was found
    record: FileRecord | None = None  # of that output, if a task wrote it
    work: Work = Work.ALL_ROWS
    has_other_rows: bool = False  # the input has changed since
    fault: str | None = None  # why the input cannot be read


class Survey:
    """Making one refuses an output that was edited and an input that has changed. Only `settle` writes anything.

    `trial_digests` are those of the files that an earlier run of the same state wrote without the ledger.
    """

    def __init__(
        self, spec: RunSpec, ledger: Ledger, reader: FileReader, agreement: Agreement, trial_digests: Collection[str]
    ) -> None:
        assert spec.share
        self._spec, self._ledger, self._reader, self._agreement = spec, ledger, reader, agreement
        self._trial_digests = trial_digests
        stamps = stamps_of(ledger.path_of(file.name) for file in spec.share.own)
        self._noted = {record.name: record for record in ledger.finished(file.name for file in spec.share.own)}
        self._leftovers = list(ledger.finished_but_for(file.name for file in spec.share.of_all_tasks))
        self._refuse_other_names(spec.share)
        self.jobs = [FileJob(file, stamps.get(ledger.path_of(file.name))) for file in spec.share.own]
        for job in self.jobs:
            self._look_at_output(job)
            if job.record and not (spec.reuse.restart or job.record.is_discarded):
                self._look_at_input(job, job.record)

    @property
    def records(self) -> list[FileRecord]:
        """Of the outputs that are there."""
        return [job.record for job in self.jobs if job.record]

    def settle(self, states: TaskStates) -> None:
        """Call this once the models are compared. It refuses what would replace the only copy of a file's rows."""
        for job in self.jobs:
            if job.record:
                job.work = self._work_for(job, job.record, states)
        changes = self._agreement.retry_changes
        if changes and any(job.work is Work.ALL_ROWS or job.has_other_rows for job in self.jobs):
            raise UsageError(
                f"some files are not finished, and a retry's parameters are only for failed rows: "
                f"{'; '.join(changes)}. Run it with the earlier values first, and then with --retry-failed"
            )
        if gone := [job.file.name for job in self.jobs if job.file.name in self._noted and not job.record]:
            again = "The kept answers are reused where there are any, and --restart gives new ones"
            log.warning("The output is gone or has changed: %s. %s.", _some(gone), again)
        for record in self.records:
            record = record.model_copy(update={"is_discarded": True}) if self._spec.reuse.restart else record
            if record != self._noted.get(record.name):
                self._ledger.note_finished(record)
        self._noted.clear()

    def rows_to_set_aside(self, states: TaskStates) -> Iterator[OutputRow]:
        """Those that a changed input no longer has, and of which its output is the only copy."""
        for job in () if self._spec.output.overwrite else self.jobs:
            record = job.record
            if not (record and job.has_other_rows) or states.have_answers(record.states):
                continue
            old_keys, new_keys = self._ledger.row_keys(record), set(self._reader.keys_of(job.file))
            for row in read_output(self._ledger.path_of(record.name)):
                start = (index_of(row) - record.first_index) * KEY_BYTES
                if old_keys[start : start + KEY_BYTES] not in new_keys and not error_of(row):
                    yield row

    def see_to_leftovers(self, task: str) -> None:
        """Name the outputs whose inputs this run lacks. `--overwrite` removes the task's own if those are gone."""
        staying, advice = [], ""
        for last in self._leftovers:
            path = self._ledger.path_of(last.name)
            if (stamp := stamp_of(path)) is None:
                self._ledger.forget(last)
                continue
            may_go = last.task == task and not stamp_of(last.source) and self._ledger.record_of(last.name, stamp, last)
            if may_go and self._spec.output.overwrite:
                with storage.failing_as(PromptmillError, f"cannot remove {path}"):
                    storage.remove(path)
                self._ledger.forget(last)
                log.info("Removed %s, since its input is gone.", path)
            else:
                staying.append(path)
                advice = ", and --overwrite removes it" if may_go else advice
        if staying:
            log.warning("%s is from an input that this run does not have. It stays%s.", _some(staying), advice)

    def _refuse_other_names(self, share: Share) -> None:
        """Outputs are named from the inputs' common folder. If that moves, every file would be paid for again."""
        recipe = self._agreement.settings.recipe
        earlier = {record.source: record.name for record in self._leftovers if record.recipe == recipe}
        for file in share.of_all_tasks if earlier else ():
            if (name := earlier.get(file.full_source)) and stamp_of(self._ledger.path_of(name)):
                raise UsageError(
                    f"{file.source} is finished as {self._ledger.path_of(name)}, and would now be {file.name}, since "
                    "the input's files have another common folder. Run the new files to another output"
                )

    def _look_at_output(self, job: FileJob) -> None:
        if job.stamp is None:
            return
        path, last = self._ledger.path_of(job.file.name), self._noted.get(job.file.name)
        job.record = self._ledger.record_of(job.file.name, job.stamp, last)
        if job.record or self._spec.output.overwrite:
            return
        if not (self._trial_digests and output_digest(path) in self._trial_digests):
            reason = "has changed since a run wrote it" if last else "exists"
            raise UsageError(f"{path} {reason}; --overwrite replaces it")

    def _look_at_input(self, job: FileJob, record: FileRecord) -> None:
        read_options = self._reader.read_options
        if (record.source_stamp, record.read_options) == (job.file.stamp, read_options):
            return
        try:
            keys = b"".join(self._reader.keys_of(job.file))
        except UsageError as error:
            job.fault = error.message
            return
        if digest_of(keys).hex() == record.source_digest:
            stamp = record.source_stamp and job.file.stamp
            job.record = record.model_copy(update={"source_stamp": stamp, "read_options": read_options})
            return
        job.has_other_rows, reuse = True, self._spec.reuse
        may_have_mended_images = reuse.retry_failed and record.failed and record.source_stamp is None
        may_change = self._spec.follows_changes or may_have_mended_images
        if not (may_change or keys.startswith(self._ledger.row_keys(record))):
            raise UsageError(
                f"{job.file.source} has changed since {self._ledger.path_of(record.name)} was made of it. Only "
                "appended rows continue a run. --update runs the rows that have changed, and --restart starts over"
            )

    def _work_for(self, job: FileJob, record: FileRecord, states: TaskStates) -> Work:
        spec, reuse = self._spec, self._spec.reuse
        if reuse.restart or record.is_discarded:
            return Work.ALL_ROWS
        if not self._agreement.settings.fit(record):
            # A function under --no-cache is meant to run afresh after each edit.
            may_lose = spec.output.overwrite or (spec.pipeline and reuse.no_cache) or record.rows == record.failed
            if not (may_lose or states.have_answers(record.states)):
                raise UsageError(
                    f"{self._ledger.path_of(record.name)} was made with other settings, and may be the only copy of "
                    "its rows, since its answers are not all here. Give another output to keep it, or --overwrite to "
                    "replace it"
                )
            return Work.ALL_ROWS
        if spec.follows_changes and self._agreement.had_another_context(record) and states.have_answers(record.states):
            return Work.ALL_ROWS
        is_retried = record.failed and (reuse.retry_failed or spec.follows_changes)
        # For a pipeline, `--update` is for what it reads while it runs.
        if not (job.has_other_rows or is_retried or (spec.pipeline and reuse.update)):
            return Work.NOTHING
        return Work.ALL_ROWS if spec.pipeline and states.have_answers(record.states) else Work.OTHER_ROWS


def _some(names: list[str]) -> str:
    more = f" and {len(names) - _MOST_NAMED:,} more" if len(names) > _MOST_NAMED else ""
    return ", ".join(sorted(names)[:_MOST_NAMED]) + more
