"""Putting a complete file in its place, whole, and noting it in the ledger."""

from collections.abc import Callable, Set
from dataclasses import dataclass
from functools import partial

from promptmill import data
from promptmill.data.stamps import Stamp, stamp_of, stamps_of
from promptmill.data.write.one_schema import OneSchema
from promptmill.data.write.output import staged
from promptmill.errors import PromptmillError
from promptmill.repeats import digest_of

from ..contents import result_columns
from ..share import FilePair
from ..spec import RunSpec
from ..writing import changed_meanwhile
from .agreement import Agreement
from .file_rows import FileReader
from .ledger import Ledger
from .open_files import OpenFile, OpenFiles
from .records import FileRecord, Fingerprints
from .survey import FileJob

# It is given what to call with the draft's digest, and writes the file.
_Write = Callable[[Callable[[str], None]], None]


class _AlreadyThereError(PromptmillError):
    """The draft need not take the file's place."""

    def __init__(self, record: FileRecord) -> None:
        super().__init__(f"{record.name} is there already")
        self.record = record


@dataclass
class Publisher:
    """Any thread may publish. `state` is the name of the task's state, and `task` that of the task."""

    spec: RunSpec
    ledger: Ledger
    reader: FileReader
    agreement: Agreement
    state: str
    task: str

    def publish(self, file: OpenFile, files: OpenFiles, models: Fingerprints, with_context: Set[str]) -> FileRecord:
        """Returns the record of the file that is there in the end, which may be another task's."""
        job, layout, columns = file.job, file.columns.layout, file.input_columns

        def write(when_ready: Callable[[str], None]) -> None:
            path = self.ledger.path_of(job.file.name)
            with data.open_output(path, layout, columns, when_ready=when_ready, draft_name=self.state) as output:
                for row in files.rows_of(file):
                    output.write(row)

        record = self._record_of(file, layout, models, with_context)
        record = self._replace(record, bytes(file.row_keys), job.stamp, job.record, write)
        job.stamp = record.stamp
        return record

    def check(self, jobs: list[FileJob]) -> None:
        """Raises a StateError unless each output is still one that a task wrote. A run may then delete its answers."""
        stamps = stamps_of(self.ledger.path_of(job.file.name) for job in jobs)
        for job in jobs:
            stamp = stamps.get(path := self.ledger.path_of(job.file.name))
            if stamp != job.stamp and not (stamp and self.ledger.record_of(job.file.name, stamp, None)):
                raise changed_meanwhile(path)

    def give_one_schema(self, of_all_tasks: list[FilePair]) -> None:
        """Only the last task to end finds every file finished, and does anything."""
        names = {file.name for file in of_all_tasks}
        noted = {record.name: record for record in self.ledger.finished(names)}
        if names - noted.keys() - self.ledger.unreadable_among(names) or not noted:
            return
        if not all(self.agreement.settings.fit(each) and not each.is_discarded for each in noted.values()):
            return
        if self.ledger.has_one_schema(record.digest for record in noted.values()):
            return
        records = {}
        for name, last in noted.items():
            stamp = stamp_of(path := self.ledger.path_of(name))
            if stamp is None or (record := self.ledger.record_of(name, stamp, last)) is None:
                return  # Its own task will say what has become of it.
            records[path] = record
        schema = OneSchema([*records])
        for path in sorted(schema.differing):
            old, write = records[path], partial(self._rewrite, schema, path)
            records[path] = self._replace(old, self.ledger.row_keys(old), old.stamp, old, write)
        self.ledger.note_one_schema(record.digest for record in records.values())

    def _rewrite(self, schema: OneSchema, path: str, when_ready: Callable[[str], None]) -> None:
        with staged(path, when_ready, self.state) as stream:
            schema.rewrite(path, stream)

    def _replace(
        self, record: FileRecord, row_keys: bytes, found: Stamp | None, earlier: FileRecord | None, write: _Write
    ) -> FileRecord:
        """`found` is the stamp that the output had when it was looked at, and `earlier` its record."""
        record, path = record.model_copy(update={"stamp": None}), self.ledger.path_of(record.name)

        def when_ready(digest: str) -> None:
            record.digest, now = digest, stamp_of(path)
            if now not in (found, None):
                raise _AlreadyThereError(self._of_another_task(record, now))
            self.ledger.announce(record, row_keys)
            if now and earlier and earlier.digest == digest:
                raise _AlreadyThereError(record.model_copy(update={"stamp": now}))

        try:
            write(when_ready)
            record.stamp = stamp_of(path)
            if record.stamp is None:  # It was removed just as it appeared.
                raise changed_meanwhile(path)
        except _AlreadyThereError as there:
            record = there.record
        self.ledger.note_finished(record)
        if earlier and earlier.digest != record.digest:
            self.ledger.forget_version(earlier)
        return record

    def _of_another_task(self, ours: FileRecord, stamp: Stamp | None) -> FileRecord:
        """A task with the same share may have published the file first."""
        theirs = stamp and self.ledger.record_of(ours.name, stamp, None)
        if not (theirs and (theirs.recipe, theirs.source_digest) == (ours.recipe, ours.source_digest)):
            raise changed_meanwhile(self.ledger.path_of(ours.name))
        return theirs

    def _record_of(
        self, file: OpenFile, layout: data.Layout, models: Fingerprints, with_context: Set[str]
    ) -> FileRecord:
        states = {"" if self.spec.reuse.no_cache else self.state}
        if (earlier := file.job.record) and file.has_carried_rows:
            states.update(earlier.states)
            with_context = {*with_context, *earlier.with_context}
            names = models.keys() | earlier.models.keys()
            models = {name: sorted({*models.get(name, ()), *earlier.models.get(name, ())}) for name in names}
        answer_keys, returned = result_columns(layout)
        return FileRecord(
            name=file.job.file.name,
            digest="",
            recipe=self.agreement.settings.recipe,
            models=models,
            with_context=sorted(with_context),
            states=sorted(states),
            task=self.task,
            source=file.job.file.full_source,
            source_stamp=None if file.names_image_files else file.job.file.stamp,
            read_options=self.reader.read_options,
            source_digest=digest_of(bytes(file.row_keys)).hex(),
            source_rows=file.source_rows,
            first_index=file.first_index,
            rows=file.rows,
            failed=file.failed,
            dropped=file.dropped,
            answer_keys=answer_keys,
            returned=returned,
        )
