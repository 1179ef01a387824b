"""A pipeline's finished rows. They are on the disk, so that memory is flat and a slow row holds up no other."""

import sqlite3
import threading
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from promptmill import data
from promptmill.errors import StateError
from promptmill.protocol.limits import MIB
from promptmill.run.output_rows import OutputRow
from promptmill.run.packing import pack_plain, unpack_plain
from promptmill.scratch_db import insert_rows, scratch_db

_SCHEMA = """
    create table rows (number integer primary key, position integer, failed integer, record blob);
    create index input_order on rows (position, number, failed);
"""
_PAGE_ROWS, _PAGE_BYTES = 512, 4 * MIB


class RowStore:
    """One thread adds, and any may read. It is gone with its process, since every run makes its rows again."""

    def __init__(self, layout: data.Layout, folder: Path | None) -> None:
        self._db, self._first_layout = scratch_db(_SCHEMA, folder), layout
        self._changed = threading.Condition()
        self._is_closed = False
        self._unwritten: list[tuple[None, int, bool, bytes]] = []
        self._unwritten_bytes = 0
        self._keys: set[str] = set()
        # Where each column first stands, so that their order does not depend on which rows finish first.
        self._places: dict[str, dict[str, tuple[int, int]]] = {"input": {}, "returned": {}}
        self.rows = self.failed = self.dropped = 0

    @property
    def layout(self) -> data.Layout:
        """With every column that the rows so far have."""
        layout, flat = self._first_layout, self._first_layout.flat
        assert flat
        inputs, returned = (sorted(places, key=places.__getitem__) for places in self._places.values())
        flat = replace(flat, inputs=tuple(dict.fromkeys([*flat.inputs, *inputs])), results=(*flat.results, *returned))
        return replace(layout.widened(self._keys), flat=flat)

    def add(self, position: int, records: list[OutputRow]) -> None:
        """All the records of the input's row at this position."""
        with self._changed:
            self.dropped += not records
            for record in records:
                failed, packed = record.get("error") is not None, pack_plain(record)
                self._unwritten.append((None, position, failed, packed))
                self._unwritten_bytes += len(packed)
                self.rows, self.failed = self.rows + 1, self.failed + failed
                self._note_columns(position, record)
            if len(self._unwritten) >= _PAGE_ROWS or self._unwritten_bytes > _PAGE_BYTES:
                self._write()
            self._changed.notify_all()

    def close(self) -> None:
        """No more rows will come."""
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()

    def in_input_order(self, *, only_failed: bool = False) -> Iterator[list[OutputRow]]:
        """Pages of records, once no more will come."""
        query = "select position, number, record from rows where (position, number) > (?, ?) and failed >= ?"
        after = -1, 0
        while page := self._page(f"{query} order by position, number", (*after, only_failed)):
            after = page[-1][:2]
            yield [unpack_plain(record) for _, _, record in page]

    def as_finished(self) -> Iterator[list[OutputRow]]:
        """Pages of records as they are added, until `close`. The last page is empty."""
        after = 0
        while True:
            with self._changed:
                while self.rows <= after and not self._is_closed:
                    self._changed.wait()
            page = self._page("select position, number, record from rows where number > ? order by number", (after,))
            yield [unpack_plain(record) for _, _, record in page]
            if not page:
                return
            after = page[-1][1]

    def _page(self, query: str, values: tuple[int, ...]) -> list[tuple[int, int, bytes]]:
        page, size_bytes = [], 0
        with self._changed:
            self._write()
            for row in self._db.execute(f"{query} limit {_PAGE_ROWS}", values):
                page.append(row)
                size_bytes += len(row[2])
                if size_bytes > _PAGE_BYTES:
                    break
        return page

    def _write(self) -> None:
        try:
            insert_rows(self._db, "insert into rows", self._unwritten)
        except sqlite3.Error as error:
            raise StateError(f"cannot hold the finished rows on the disk: {error}") from None
        self._unwritten, self._unwritten_bytes = [], 0

    def _note_columns(self, position: int, record: OutputRow) -> None:
        self._keys.update(record)
        for part, places in self._places.items():
            for number, name in enumerate(record.get(part, ())):
                if name not in places or position < places[name][0]:
                    places[name] = position, number
