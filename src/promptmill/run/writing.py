"""Follows a stored job, and writes its outputs: to one file, to a file for each input, or as they come."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain, groupby
from typing import Literal

from promptmill import files
from promptmill.client.file_jobs import FileJob
from promptmill.errors import JobError

from .output_rows import OutputRow, to_output_row, widened


class _LayoutGrewError(Exception):
    """A row has a key that the rows before it were written without."""


@dataclass
class Writer:
    job: FileJob
    layout: files.Layout
    columns: Sequence[str] = ()
    order: Literal["input", "finished"] = "input"
    partial: bool = False
    cancelled_is_error: bool = False
    kept_rows: dict[str, int] = field(default_factory=dict)  # by path: rows of the old file that stay
    before_writing: Callable[[str], None] = lambda path: None
    after_writing: Callable[[str], None] = lambda path: None
    rows: dict[str, int] = field(default_factory=dict)  # by path: how many it has in the end

    def to_standard_output(self) -> None:
        with files.open_output(None, self.layout) as output:
            for page in self._pages():
                output.layout = self.layout = widened(self.layout, page)
                for record in page:
                    output.write(record)

    def append_to(self, path: str) -> None:
        pages = self._pages()
        first = next(pages)
        self.before_writing(path)
        with files.Appender(path, self.layout, self.kept_rows.get(path, 0)) as appender:
            for page in chain([first], pages):
                appender.layout = self.layout = widened(self.layout, page)
                for record in page:
                    appender.write(record)
        self.rows[path] = appender.rows
        self.after_writing(path)

    def to_files(self, paths: dict[str, str]) -> None:
        """`paths` has a file for each `output_file` that rows name, or one under an empty name."""
        while True:
            try:
                self._write_files(paths)
                return
            except _LayoutGrewError:
                continue

    def _write_files(self, paths: dict[str, str]) -> None:
        records = chain.from_iterable(map(self._checked, self._pages()))
        groups = groupby(records, key=lambda record: "" if "" in paths else record["output_file"])
        unwritten = dict(paths)
        for source, its_records in groups:
            self._write_file(unwritten.pop(source), its_records)
        for path in unwritten.values():
            if path in self.kept_rows:
                self.rows[path] = self.kept_rows[path]
            else:
                self._write_file(path, iter(()))

    def _write_file(self, path: str, records: Iterator[OutputRow]) -> None:
        with files.open_output(path, self.layout, self.columns, keep_rows=self.kept_rows.get(path, 0)) as output:
            for record in records:
                output.write(record)
            self.before_writing(path)
        self.rows[path] = output.rows
        self.after_writing(path)

    def _checked(self, page: list[OutputRow]) -> list[OutputRow]:
        layout, self.layout = self.layout, widened(self.layout, page)
        if layout != self.layout:
            raise _LayoutGrewError
        return page

    def _pages(self) -> Iterator[list[OutputRow]]:
        for rows in self.job.pages(self.order, partial=self.partial):
            if self.cancelled_is_error and any(cursor is None for _, cursor, _, _ in rows):
                raise JobError("the job was cancelled; the same command resumes it", "cancelled")
            yield [to_output_row(index, body, metadata, self.job.origin) for index, _, body, metadata in rows]
