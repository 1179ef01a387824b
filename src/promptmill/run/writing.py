"""Writes rows as they become ready: to one file, to a file for each input, or as they come."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, groupby
from typing import TextIO

from promptmill import data
from promptmill.client.jobs.stored import Order
from promptmill.data.write.one_schema import OneSchema
from promptmill.data.write.output import staged
from promptmill.errors import StateError

from .output_rows import OutputRow

log = logging.getLogger("promptmill")

_APPEND_TRIES = 3


class _LayoutGrewError(Exception):
    """A row has a key that the rows before it were written without."""


class FileWatcher:
    """Is told of each change to an output file. This one does nothing."""

    def will_change(self, name: str, digest: str | None) -> None:
        """The file is about to be replaced by one with this digest, or with None to be appended to."""

    def will_lose_lines(self, name: str) -> None:
        """Whole lines are about to be cut from the end of a file that is appended to."""

    def wrote(self, name: str, size_bytes: int, digest: str) -> None:
        """The file is as we leave it."""


@dataclass
class Writer:
    """Where there are several output files, rows name theirs in `output_file`.

    `write` returns only once it has checked that each file is as it wrote it, since a run may then delete its answers.
    """

    pages: Callable[[], Iterator[list[OutputRow]]]  # all the rows, from the first; it may be called again
    paths: dict[str, str]  # none for standard output
    layout: data.Layout
    columns: Sequence[str] = ()
    order: Order = "input"
    kept_rows: dict[str, int] = field(default_factory=dict)  # rows of the old file that stay
    watcher: FileWatcher = field(default_factory=FileWatcher)
    # Each file has the signature with which we last left or found it.
    signatures: dict[str, tuple[int, ...] | None] = field(default_factory=dict)
    rows: dict[str, int] = field(default_factory=dict)  # how many each has in the end
    stdout: TextIO | None = None  # in place of `sys.stdout`
    readable: bool = False  # standard output is for a person, even if it is no terminal
    has_one_schema: bool = False  # the files are Parquet, and must load as one data set

    def write(self) -> None:
        name, path = next(iter(self.paths.items()), ("", None))
        if path is None or (len(self.paths) == 1 and data.is_device(path)):
            self._as_they_come(path)
        elif self.order == "finished":
            self._append_to(name, path)
        else:
            self._to_files()

    def _as_they_come(self, device: str | None) -> None:
        with data.open_output(device, self.layout, self.columns, stdout=self.stdout, readable=self.readable) as output:
            for page in self._pages():
                output.layout = self.layout
                for record in page:
                    output.write(record)

    def _append_to(self, name: str, path: str) -> None:
        for _ in range(_APPEND_TRIES):
            if self._try_appending(name, path):
                return
            if self.kept_rows.get(name):
                break  # its first rows are taken from the file itself, so they cannot be written again
            log.warning("%s was changed while rows were appended to it, so it is written again.", path)
            self.signatures.pop(name, None)
        raise changed_meanwhile(path)

    def _try_appending(self, name: str, path: str) -> bool:
        """Returns whether the file ends up with these rows and no others."""
        pages, kept_rows = self._pages(), self.kept_rows.get(name, 0)
        first = next(pages)
        self._refuse_to_write_over_changes(name)
        self.watcher.will_change(name, None)
        appender = data.Appender(path, self.layout, kept_rows, partial(self.watcher.will_lose_lines, name))
        try:
            with appender:
                if appender.rows < kept_rows:
                    raise _lost_rows(path)
                for page in chain([first], pages):
                    appender.layout = self.layout
                    for record in page:
                        appender.write(record)
        finally:
            # Also after an interruption, so that the next run notices an edit.
            if is_intact := appender.is_intact():
                self._wrote(name, appender.rows, appender.digest)
        return is_intact

    def _to_files(self) -> None:
        while True:
            try:
                return self._try_files()
            except _LayoutGrewError:
                continue

    def _try_files(self) -> None:
        unwritten, only_name = dict(self.paths), next(iter(self.paths))

        def file_of(record: OutputRow) -> str:
            return str(record["output_file"]) if len(self.paths) > 1 else only_name

        for name, records in groupby(self._rows_of_one_layout(), key=file_of):
            self._write_file(name, unwritten.pop(name), records)
        for name, path in unwritten.items():
            if self.kept_rows.get(name):
                self.rows[name] = self.kept_rows[name]
            else:
                self._write_file(name, path, iter(()))
        for name, path in self.paths.items():
            if data.output_signature(path) != self.signatures[name]:
                raise changed_meanwhile(path)
        if self.has_one_schema:
            self._give_one_schema()

    def _give_one_schema(self) -> None:
        schema = OneSchema([*self.paths.values()])
        for name, path in self.paths.items():
            if path in schema.differing:
                with self._replacing(name) as when_ready, staged(path, when_ready) as stream:
                    schema.rewrite(path, stream)

    def _write_file(self, name: str, path: str, records: Iterator[OutputRow]) -> None:
        kept_rows = self.kept_rows.get(name, 0)
        with (
            self._replacing(name) as when_ready,
            data.open_output(path, self.layout, self.columns, keep_rows=kept_rows, when_ready=when_ready) as output,
        ):
            if output.rows < kept_rows:
                raise _lost_rows(path)
            for record in records:
                output.write(record)
            self.rows[name] = output.rows

    @contextmanager
    def _replacing(self, name: str) -> Iterator[Callable[[str], None]]:
        """Gives what must be called with the new file's digest, just before that file takes the old one's place."""
        digests = []

        def before_replacing(digest: str) -> None:
            self._refuse_to_write_over_changes(name)
            self.watcher.will_change(name, digest)
            digests.append(digest)

        yield before_replacing
        self._wrote(name, self.rows[name], digests[0])

    def _refuse_to_write_over_changes(self, name: str) -> None:
        """A file that has appeared or changed since the run began may hold the only copy of another run's rows."""
        path = self.paths[name]
        if name in self.signatures and data.output_signature(path) not in (self.signatures[name], None):
            raise changed_meanwhile(path)

    def _wrote(self, name: str, rows: int, digest: str) -> None:
        path = self.paths[name]
        if (signature := data.output_signature(path)) is None:
            raise changed_meanwhile(path)
        self.rows[name], self.signatures[name] = rows, signature
        self.watcher.wrote(name, signature[0], digest)

    def _rows_of_one_layout(self) -> Iterator[OutputRow]:
        layout = self.layout
        for page in self._pages():
            if self.layout != layout:
                raise _LayoutGrewError
            yield from page

    def _pages(self) -> Iterator[list[OutputRow]]:
        """Each widens the layout as it needs."""
        for page in self.pages():
            self.layout = self.layout.widened({key for record in page for key in record})
            yield page


def changed_meanwhile(path: str) -> StateError:
    """The error for an output file that is no longer as the run found or left it."""
    return StateError(
        f"something else changed {path} during the run. No answer was deleted: put the file back as it was and "
        "run the same command again, or add --overwrite to replace it"
    )


def _lost_rows(path: str) -> StateError:
    return StateError(f"{path} has lost rows that are only there. Put it back as it was, or give --restart")
