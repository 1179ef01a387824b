"""The files that a task has begun and not published, with their finished rows."""

import threading
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from promptmill.data.plain import pack_plain, unpack_plain
from promptmill.errors import StateError
from promptmill.protocol.limits import MIB
from promptmill.scratch_db import failing_as_state_error, insert_rows, scratch_db

from ..output_rows import OutputRow
from ..row_columns import RowColumns
from .survey import FileJob

# The next file is opened while fewer than these are under way. That keeps the largest pools full.
_MOST_ROWS, _MOST_FILES = 50_000, 2000
_MOST_FILES_WITH_COPIES = 48  # of Arrow columns, each of which holds a file open
_PAGE_ROWS, _PAGE_BYTES = 512, 4 * MIB
_SCHEMA = """
    create table rows (number integer primary key, file integer, position integer, record blob);
    create index input_order on rows (file, position, number);
"""


@dataclass(slots=True, eq=False)
class OpenFile:
    """Its reader fills in what it learns of the input, and the counts follow as the rows end."""

    job: FileJob
    number: int
    first_index: int
    columns: RowColumns
    input_columns: tuple[str, ...]
    has_copies: bool  # Columns of its input wait in a temporary file.
    row_keys: bytearray = field(default_factory=bytearray)
    names_image_files: bool = False
    has_carried_rows: bool = False
    is_read: bool = False
    source_rows: int = 0
    ended: int = 0  # of those
    rows: int = 0
    failed: int = 0
    dropped: int = 0


class OpenFiles:
    """The `RowSink` of a folder's run. Any thread may use it."""

    def __init__(self, scratch: Path | None) -> None:
        self._db = scratch_db(_SCHEMA, scratch)
        self._changed = threading.Condition()
        self._files: dict[str, OpenFile] = {}
        self._complete: list[OpenFile] = []
        self._unwritten: list[tuple[int, int, bytes]] = []
        self._unwritten_bytes = self._rows_under_way = self._files_with_copies = 0
        self._is_abandoned = False
        self.failed = self.succeeded = 0  # output rows, in all the files so far

    def open(self, file: OpenFile) -> None:
        """Waits until there is room for another file."""
        with self._changed:
            self._changed.wait_for(lambda: self._is_abandoned or self._has_room())
            if self._is_abandoned:
                raise StateError("the run has stopped before its last row")
            self._files[file.job.file.name] = file
            self._files_with_copies += file.has_copies

    def end_reading(self, file: OpenFile) -> None:
        """Its `source_rows` are all that it has."""
        with self._changed:
            file.is_read = True
            self._rows_under_way += file.source_rows - file.ended
            self._note_if_complete(file)

    def add(self, records: Iterable[tuple[OutputRow, bool]]) -> None:
        """As `RowSink.add`."""
        with self._changed:
            for record, failed in records:
                self._end_row(self._files[record["output_file"]], [(record, failed)])

    def add_results(self, start: OutputRow, results: list[OutputRow]) -> None:
        """As `RowSink.add_results`."""
        records = [(start | result, result.get("error") is not None) for result in results]
        with self._changed:
            self._end_row(self._files[start["output_file"]], records)

    def take_complete(self) -> list[OpenFile]:
        """The files whose last rows have ended since the last call."""
        with self._changed:
            complete, self._complete = self._complete, []
            return complete

    def rows_of(self, file: OpenFile) -> Iterator[OutputRow]:
        """In input order."""
        after = -1, 0
        while page := self._page(file, after):
            after = page[-1][:2]
            yield from (unpack_plain(record) for _, _, record in page)

    def stop_waiting_for(self, file: OpenFile) -> None:
        """It is complete, and no longer keeps other files from being opened."""
        with self._changed:
            if self._files.pop(file.job.file.name, None):
                self._files_with_copies -= file.has_copies
            self._changed.notify_all()

    def close(self, file: OpenFile) -> None:
        """Forget its rows."""
        self.stop_waiting_for(file)
        with self._changed, failing_as_state_error():
            self._write()
            self._db.execute("delete from rows where file = ?", (file.number,))

    def abandon(self) -> None:
        """The run has stopped, so whoever waits for room gets an error."""
        with self._changed:
            self._is_abandoned = True
            self._changed.notify_all()

    def discard(self) -> None:
        """Nothing more is published, so the rows' space on the disk is given back."""
        self.abandon()
        with self._changed:
            self._db.close()

    def _has_room(self) -> bool:
        has_few_files = len(self._files) < _MOST_FILES and self._files_with_copies < _MOST_FILES_WITH_COPIES
        return has_few_files and self._rows_under_way < _MOST_ROWS

    def _end_row(self, file: OpenFile, records: list[tuple[OutputRow, bool]]) -> None:
        for record, failed in records:
            packed = pack_plain(record)
            self._unwritten.append((file.number, record["index"], packed))
            file.columns.note(record)
            self._unwritten_bytes += len(packed)
            file.rows, file.failed = file.rows + 1, file.failed + failed
            self.failed, self.succeeded = self.failed + failed, self.succeeded + (not failed)
        file.ended, file.dropped = file.ended + 1, file.dropped + (not records)
        self._rows_under_way -= file.is_read
        if len(self._unwritten) >= _PAGE_ROWS or self._unwritten_bytes > _PAGE_BYTES:
            self._write()
        self._note_if_complete(file)

    def _note_if_complete(self, file: OpenFile) -> None:
        if file.is_read and file.ended == file.source_rows:
            self._complete.append(file)
        if self._rows_under_way == _MOST_ROWS - 1:
            self._changed.notify_all()

    def _page(self, file: OpenFile, after: tuple[int, int]) -> list[tuple[int, int, bytes]]:
        query = """select position, number, record from rows where file = ? and (position, number) > (?, ?)
                   order by position, number limit ?"""
        page, size_bytes = [], 0
        with self._changed, failing_as_state_error():
            self._write()
            for row in self._db.execute(query, (file.number, *after, _PAGE_ROWS)):
                page.append(row)
                size_bytes += len(row[2])
                if size_bytes > _PAGE_BYTES:
                    break
        return page

    def _write(self) -> None:
        with failing_as_state_error():
            insert_rows(self._db, "insert into rows (file, position, record)", self._unwritten)
        self._unwritten, self._unwritten_bytes = [], 0
