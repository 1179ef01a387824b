"""The rows of a task's files as one stream, so that the engines never drain between two files."""

import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from itertools import chain, count
from pathlib import Path

from promptmill.errors import UsageError
from promptmill.protocol.bodies import Answer
from promptmill.scratch_db import failing_as_state_error

from ..carrying import error_of
from ..output_rows import output_row
from ..row_columns import RowColumns
from ..rows import RunRow, RunRows
from ..spec import RunSpec
from .file_rows import FileReader, key_of, names_an_image_file
from .ledger import Ledger
from .old_rows import OldRows
from .open_files import OpenFile, OpenFiles
from .survey import FileJob, Work

log = logging.getLogger("promptmill")

_Opened = tuple[FileJob, RunSpec]


class Reading:
    """Call `begin`, and then take the `rows`. Both block. A file that cannot be read fails alone.

    `on_open` is given each file's name and its `RunRows`, before any of them runs.
    """

    def __init__(
        self,
        jobs: list[FileJob],
        reader: FileReader,
        ledger: Ledger,
        files: OpenFiles,
        on_open: Callable[[str, RunRows], None],
        *,
        counts_within_files: bool,
    ) -> None:
        self._jobs, self._reader, self._ledger, self._files, self._on_open = jobs, reader, ledger, files, on_open
        self._counts_within_files = counts_within_files
        self._positions, self._numbers = count(), count()
        self._index = 0  # of the next file's first row
        self._opened = self._open_each()
        self._is_openai_batch: bool | None = None

    def begin(self) -> RunSpec | None:
        """The spec of the first file that has rows to run, which stands for them all. None if there is no such file."""
        for job, spec in self._opened:
            if spec.source.all_columns:
                self._opened = chain([(job, spec)], self._opened)
                self._is_openai_batch = spec.source.is_openai_batch
                return spec
            list(self._rows_of(job, spec))  # It has none, and gets an empty output.
        return None

    def rows(self) -> Iterator[RunRow]:
        """Those that must run. The others go straight to their files."""
        for job, spec in self._opened:
            yield from self._rows_of(job, spec)

    def _open_each(self) -> Iterator[_Opened]:
        for job in self._jobs:
            if job.work is Work.NOTHING and job.record and job.record.first_index != self._index:
                job.work = Work.OTHER_ROWS  # Its rows only need new numbers.
            try:
                spec = self._reader.open(job.file) if job.work is not Work.NOTHING and not job.fault else None
                if spec and spec.source.all_columns and self._is_openai_batch == (not spec.source.is_openai_batch):
                    raise UsageError(f"{job.file.source}: only some of the files have OpenAI batch lines; run it apart")
            except UsageError as error:
                spec, job.fault = None, error.message
            if spec:
                yield job, spec
            else:
                self._pass_over(job)

    def _pass_over(self, job: FileJob) -> None:
        if job.fault:
            log.warning("%s. The other files go on.", job.fault)
            self._ledger.note_unreadable(job.file.name, job.fault)
        self._advance(job.record.source_rows if job.record else 0)

    def _advance(self, rows: int) -> None:
        self._index += 0 if self._counts_within_files else rows

    def _rows_of(self, job: FileJob, spec: RunSpec) -> Iterator[RunRow]:
        file, scratch = None, spec.output.state_folder
        try:
            self._reader.pass_on_notes(job.file, spec.source)
            with failing_as_state_error():
                rows = RunRows(spec, scratch)
            self._on_open(job.file.name, rows)
            if arrow := spec.source.arrow_columns:
                arrow.first_index = self._index
            columns, has_copies = RowColumns(spec.first_layout(rows.columns)), bool(arrow and arrow.copied.names)
            file = OpenFile(job, next(self._numbers), self._index, columns, rows.columns, has_copies)
            self._files.open(file)
            yield from self._rows_to_run(file, spec, rows, scratch)
            self._reader.pass_on_notes(job.file, spec.source)
            self._advance(file.source_rows)
        except UsageError as error:
            job.fault = error.message
            self._pass_over(job)
        if file:
            self._files.end_reading(file)

    def _rows_to_run(self, file: OpenFile, spec: RunSpec, rows: RunRows, scratch: Path | None) -> Iterator[RunRow]:
        job, retries = file.job, spec.reuse.retry_failed or spec.follows_changes
        with failing_as_state_error(), ExitStack() as stack:
            old = None
            if job.record and job.work is Work.OTHER_ROWS:
                old = stack.enter_context(closing(OldRows(self._ledger, job.record, scratch)))
            for given, row in rows.beside_their_inputs():
                key = key_of(given, spec.source)
                file.row_keys += key
                file.source_rows += 1
                file.names_image_files |= names_an_image_file(given, spec.source)
                # The task tells rows apart by their `index`, which here goes on through all the files.
                row.start["index"] += file.first_index
                row.index, row.group = next(self._positions), file.number
                results = old.take(key) if old and not row.error else None
                if results is None or (retries and any(map(error_of, results))):
                    yield row
                    continue
                file.has_carried_rows = True
                if spec.has_function:
                    self._files.add_results(row.start, results)
                else:
                    record = output_row(Answer(columns=results[0]), row.start, row.where, row.output_keys or [])
                    self._files.add([(record, error_of(record) is not None)])
