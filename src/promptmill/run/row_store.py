"""A run's finished rows. They are on the disk, so that memory is flat and a slow row holds up no other."""

import os
import tempfile
import threading
import weakref
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Protocol

from promptmill import data
from promptmill.data.plain import pack_plain, unpack_plain
from promptmill.errors import StateError
from promptmill.protocol.limits import MIB
from promptmill.scratch_db import failing_as_state_error, insert_rows, scratch_db

from .journal import Journal
from .output_rows import OutputRow
from .row_columns import RowColumns

_SCHEMA = """
    create table rows (number integer primary key, position integer, failed integer, start integer, size integer);
    create index input_order on rows (position, number, failed);
"""
_PAGE_ROWS, _PAGE_BYTES = 512, 4 * MIB
_BEFORE_ALL = -(2**62)  # Rows are numbered from 1 as they finish.


class RowSink(Protocol):
    """Where a run's task puts each row that has ended."""

    failed: int

    def add(self, records: Iterable[tuple[OutputRow, bool]]) -> None:
        """Add output rows of which each is its input row's only one, with whether it has failed."""

    def add_results(self, start: OutputRow, results: list[OutputRow]) -> None:
        """Add all that one input row has given, which is nothing if its function has dropped it."""


class RowSource(Protocol):
    """The rows of a run that has ended."""

    rows: int
    failed: int
    dropped: int

    @property
    def layout(self) -> data.Layout:
        """With every column that the rows have."""

    def in_input_order(self, *, only_failed: bool = False) -> Iterator[list[OutputRow]]:
        """Pages of records."""


class RowStore:
    """One thread adds, and any may read. The rows are packed one after another in a file, and a database sorts them.

    Nothing reads them in a later run, since the kept answers are the record. With a `journal`, `show` can read them.
    """

    def __init__(self, layout: data.Layout, folder: Path | None, journal: Journal | None = None) -> None:
        self._db, self._columns = scratch_db(_SCHEMA, folder), RowColumns(layout)
        self._journal, self._file_bytes = journal, 0
        self._file = journal.rows_file if journal else tempfile.TemporaryFile(buffering=0, dir=folder)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._changed = threading.Condition()
        self._is_closed = self._is_abandoned = False
        self._unwritten: list[tuple[OutputRow, bool, bytes]] = []
        self._unwritten_bytes = 0
        self._failure: StateError | None = None
        self.rows = self.failed = self.dropped = 0

    @property
    def layout(self) -> data.Layout:
        """With every column that the rows so far have."""
        with self._changed:
            return self._columns.layout

    def add(self, records: Iterable[tuple[OutputRow, bool]]) -> None:
        """Add output rows, each with whether it has failed."""
        with self._changed:
            for record, failed in records:
                self.rows, self.failed, packed = self.rows + 1, self.failed + failed, pack_plain(record)
                self._unwritten.append((record, failed, packed))
                self._unwritten_bytes += len(packed)
                self._columns.note(record)
                if len(self._unwritten) >= _PAGE_ROWS or self._unwritten_bytes > _PAGE_BYTES:
                    self._write()
            self._changed.notify_all()

    def add_results(self, start: OutputRow, results: list[OutputRow]) -> None:
        """As `RowSink.add_results`."""
        self.dropped += not results
        self.add((start | result, result.get("error") is not None) for result in results)

    def flush(self) -> None:
        """Give the journal the rows that still wait in memory."""
        with self._changed:
            try:
                self._write()
            except StateError as error:  # The database may be half written, so the run must hear of this too.
                self._failure = error
                raise

    def put_first(self, positions: Iterable[int]) -> None:
        """Have `as_finished` begin with the rows at these positions, so that a resumed output keeps its order."""
        with self._changed:
            self._write()
            for number, position in enumerate(positions, _BEFORE_ALL + 1):
                self._db.execute("update rows set number = ? where position = ?", (number, position))

    def abandon(self) -> None:
        """The run has stopped early, so whoever waits for more rows gets an error."""
        self._is_abandoned = True
        self.close()

    def close(self) -> None:
        """No more rows will come."""
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()

    def discard(self) -> None:
        """Nobody will read the rows again, so their files and their space on the disk are given back."""
        self._db.close()
        self._file.close()

    def in_input_order(self, *, only_failed: bool = False) -> Iterator[list[OutputRow]]:
        """Pages of records, once no more will come."""
        query = "where (position, number) > (?, ?) and failed >= ?"
        after = -1, 0
        while page := self._page(f"{query} order by position, number", (*after, only_failed)):
            after = page[-1][:2]
            yield [unpack_plain(record) for _, _, record in page]

    def as_finished(self) -> Iterator[list[OutputRow]]:
        """Pages of records as they are added, until `close`. The last page is empty."""
        after = _BEFORE_ALL
        while True:
            rows_before, was_closed = self.rows, self._is_closed
            page = self._page("where number > ? order by number", (after,))
            if page or was_closed:
                yield [unpack_plain(record) for _, _, record in page]
            if page:
                after = page[-1][1]
            elif was_closed:
                return
            else:
                self._wait_for_more_than(rows_before)

    def as_ready(self, position: int, step: int) -> Iterator[list[OutputRow]]:
        """Pages of records in input order, until `close`. Each `step`th position from this one has exactly one."""
        query = "where position >= ? and position < ? order by position"
        while True:
            rows_before, was_closed, ready = self.rows, self._is_closed, []
            for its_position, _, record in self._page(query, (position, position + step * _PAGE_ROWS)):
                if its_position == position:
                    ready.append(unpack_plain(record))
                    position += step
            if ready:
                yield ready
            elif was_closed:
                return
            else:
                self._wait_for_more_than(rows_before)

    def _wait_for_more_than(self, rows: int) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self.rows > rows or self._is_closed)

    def _page(self, which: str, values: tuple[int, ...]) -> list[tuple[int, int, bytes]]:
        query = f"select position, number, start, size from rows {which} limit {_PAGE_ROWS}"
        page, size_bytes = [], 0
        with self._changed:
            if self._is_abandoned:
                raise StateError("the run has stopped before its last row")
            self._write()
            for position, number, start, size in self._db.execute(query, values):
                page.append((position, number, os.pread(self._file.fileno(), size, start)))
                size_bytes += size
                if size_bytes > _PAGE_BYTES:
                    break
        return page

    def _write(self) -> None:
        if self._failure:
            raise self._failure
        if not self._unwritten:
            return
        entries, start = [], self._file_bytes
        for record, failed, packed in self._unwritten:
            entries.append((record["index"], failed, start, len(packed)))
            start += len(packed)
        numbered = [(number, *entry) for number, entry in enumerate(entries, self.rows - len(entries) + 1)]
        with failing_as_state_error():
            left = b"".join(packed for _, _, packed in self._unwritten)
            while left:
                left = left[os.pwrite(self._file.fileno(), left, start - len(left)) :]
            insert_rows(self._db, "insert into rows", numbered)
            if self._journal:
                self._journal.add(entries, [record for record, _, _ in self._unwritten])
        self._unwritten, self._unwritten_bytes, self._file_bytes = [], 0, start
