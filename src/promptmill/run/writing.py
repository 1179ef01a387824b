"""Follows a stored job, and writes its outputs: to one file, to a file for each input, or as they come."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain, groupby
from typing import Literal

from promptmill import files
from promptmill.client.blocking_core import BlockingJob
from promptmill.errors import JobError, StateError

from .output_rows import OutputRow, to_output_row


class _LayoutGrewError(Exception):
    """A row has a key that the rows before it were written without."""


@dataclass
class Writer:
    """Where there are several output files, rows name theirs in `output_file`."""

    job: BlockingJob
    paths: dict[str, str]  # none for standard output
    layout: files.Layout
    columns: Sequence[str] = ()
    order: Literal["input", "finished"] = "input"
    partial: bool = False
    cancelled_is_error: bool = False
    kept_rows: dict[str, int] = field(default_factory=dict)  # rows of the old file that stay
    note_size: Callable[[str, str, int | None], None] = lambda name, path, size: None  # None just before it changes
    rows: dict[str, int] = field(default_factory=dict)  # how many each has in the end

    def write(self) -> None:
        name, path = next(iter(self.paths.items()), ("", None))
        if path is None or (len(self.paths) == 1 and files.is_device(path)):
            self._as_they_come(path)
        elif self.order == "finished":
            self._append_to(name, path)
        else:
            self._to_files()

    def _as_they_come(self, device: str | None) -> None:
        with files.open_output(device, self.layout, self.columns) as output:
            for page in self._pages():
                output.layout = self.layout
                for record in page:
                    output.write(record)

    def _append_to(self, name: str, path: str) -> None:
        pages = self._pages()
        first = next(pages)
        self.note_size(name, path, None)
        with files.Appender(path, self.layout, self.kept_rows.get(name, 0)) as appender:
            for page in chain([first], pages):
                appender.layout = self.layout
                for record in page:
                    appender.write(record)
        self._wrote(name, appender.rows)

    def _to_files(self) -> None:
        while True:
            try:
                return self._try_files()
            except _LayoutGrewError:
                continue

    def _try_files(self) -> None:
        unwritten, first = dict(self.paths), next(iter(self.paths))
        for name, records in groupby(
            self._alike(), key=lambda record: record["output_file"] if len(self.paths) > 1 else first
        ):
            self._write_file(name, unwritten.pop(name), records)
        for name, path in unwritten.items():
            if self.kept_rows.get(name):
                self.rows[name] = self.kept_rows[name]
            else:
                self._write_file(name, path, iter(()))

    def _write_file(self, name: str, path: str, records: Iterator[OutputRow]) -> None:
        kept_rows = self.kept_rows.get(name, 0)
        with files.open_output(path, self.layout, self.columns, keep_rows=kept_rows) as output:
            if output.rows < kept_rows:
                raise StateError(f"{path} has lost rows that are only there. Put it back as it was, or give --restart")
            for record in records:
                output.write(record)
            self.note_size(name, path, None)
        self._wrote(name, output.rows)

    def _wrote(self, name: str, rows: int) -> None:
        self.rows[name] = rows
        self.note_size(name, self.paths[name], files.output_size(self.paths[name]))

    def _alike(self) -> Iterator[OutputRow]:
        layout = self.layout
        for page in self._pages():
            if self.layout != layout:
                raise _LayoutGrewError
            yield from page

    def _pages(self) -> Iterator[list[OutputRow]]:
        """Each widens the layout as it needs."""
        for rows in self.job.pages(self.order, partial=self.partial):
            if self.cancelled_is_error and any(row.cursor is None for row in rows):
                raise JobError("the job was cancelled; the same command resumes it", "cancelled")
            page = [to_output_row(row) for row in rows]
            self.layout = self.layout.widened({key for record in page for key in record})
            yield page
