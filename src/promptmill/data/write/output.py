"""Opening the place where a job's records go, with the writer for its format."""

import os
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO, Any, TextIO

from promptmill.data import compression, storage
from promptmill.data.read.parquet import open_parquet
from promptmill.data.write.layout import Layout
from promptmill.data.write.parquet import FlatParquetWriter, ParquetWriter
from promptmill.data.write.paths import is_device, output_format
from promptmill.data.write.readable import TerminalWriter
from promptmill.data.write.reading_back import digest_of_stream
from promptmill.data.write.text_formats import CsvWriter, JsonLinesWriter, Writer
from promptmill.durable import replacing
from promptmill.errors import PromptmillError

# A draft's name is fixed, so that what a killed run leaves is replaced by the next run.
_DRAFT = "partial"


class OutputFile:
    """Takes a job's records. `rows` counts them, with any that were kept from the old file."""

    def __init__(self, name: str, layout: Layout, writer: Writer, flush: Callable[[], None] | None) -> None:
        self.rows = 0
        self._name, self.layout, self._writer, self._flush = name, layout, writer, flush

    def write(self, record: dict[str, Any]) -> None:
        try:
            self._writer.write(self.layout.fill(record))
            if self._flush:
                self._flush()
        except OSError:
            with storage.failing_as(PromptmillError, f"cannot write {self._name}"):
                raise
        self.rows += 1


@contextmanager
def open_output(
    path: str | None,
    layout: Layout,
    columns: Sequence[str] = (),
    *,
    keep_rows: int = 0,
    stdout: TextIO | None = None,
    readable: bool = False,
    when_ready: Callable[[str], None] | None = None,
    draft_name: str = _DRAFT,
) -> Iterator[OutputFile]:
    """Write `path` whole, or after an exception not at all. `None` is `stdout`, or else `sys.stdout`.

    `columns` come first among the input's columns in CSV and Parquet; others are added as rows bring them.
    The new file starts with the first `keep_rows` rows of the one that it replaces.
    `when_ready` gets the new file's digest, just before the file takes its place.
    Processes that may write the same file at once each need a `draft_name` of their own.
    Standard output gets text for a person if it is a terminal or `readable` is set, and otherwise JSON Lines.
    """
    if path is None:
        stdout = stdout or sys.stdout
        is_read = readable or (stdout.isatty() and not layout.openai_batch)
        shown = TerminalWriter(stdout, layout) if is_read else JsonLinesWriter(stdout.buffer)
        yield OutputFile("standard output", layout, shown, stdout.flush)
        return
    stack = ExitStack()
    try:
        with storage.failing_as(PromptmillError, f"cannot write {path}"):
            writer = _file_writer(
                path, stack.enter_context(staged(path, when_ready, draft_name)), layout, columns, stack
            )
            output = OutputFile(path, layout, writer, None)
        if keep_rows:
            is_parquet = isinstance(writer, ParquetWriter)
            with (
                storage.failing_as(PromptmillError, f"cannot carry over the rows of {path}"),
                storage.open_stored(path) if is_parquet else storage.open_bytes(path) as old,
            ):
                output.rows = writer.keep(old, keep_rows)
        yield output
        with storage.failing_as(PromptmillError, f"cannot write {path}"):
            writer.finish(output.layout)
            stack.close()
    except BaseException as error:
        # On a full disk, closing fails too, and must not hide the first error.
        with suppress(OSError):
            stack.__exit__(type(error), error, error.__traceback__)
        raise


def to_arrow(records: Iterable[dict[str, Any]], layout: Layout) -> Any:
    """An Arrow table of flat rows, with the types that they would have in a Parquet file."""
    with tempfile.TemporaryFile() as file, tempfile.TemporaryFile() as spool:
        writer = FlatParquetWriter(file, spool, layout)
        for record in records:
            writer.write(layout.fill(record))
        writer.finish(layout)
        return open_parquet(file).read()


def _file_writer(
    path: str, stream: IO[bytes], layout: Layout, columns: Sequence[str], stack: ExitStack
) -> JsonLinesWriter | CsvWriter | ParquetWriter:
    if compression.is_named_compressed(path):
        stream = stack.enter_context(compression.packing(stream, path))
    format = output_format(path)
    if format == "jsonl":
        return JsonLinesWriter(stream)
    # Beside the output, since a cluster's /tmp is often small or held in memory.
    folder = None if storage.is_url(path) or is_device(path) else Path(path).resolve().parent
    spool = stack.enter_context(tempfile.TemporaryFile(dir=folder))  # noqa: SIM115
    if format == "parquet":
        return FlatParquetWriter(stream, spool, layout) if layout.flat else ParquetWriter(stream, spool, columns)
    return CsvWriter(stream, spool, columns, "\t" if format == "tsv" else ",", layout)


@contextmanager
def staged(path: str, when_ready: Callable[[str], None] | None, draft_name: str = _DRAFT) -> Iterator[IO[bytes]]:
    """A stream whose bytes become `path` if the block ends without an exception."""

    def announce(draft: IO[bytes]) -> None:
        draft.flush()
        if when_ready:
            draft.seek(0)
            when_ready(digest_of_stream(draft))

    if storage.is_url(path):
        store, inner = storage.filesystem(path)
        with tempfile.NamedTemporaryFile() as copy:
            yield copy
            announce(copy)
            store.put_file(copy.name, inner)
    elif is_device(path):
        with Path(path).open("wb") as device:
            yield device
    else:
        target = Path(path).resolve()
        target.parent.mkdir(parents=True, exist_ok=True)
        with replacing(target, draft_name) as stream:
            if target.exists():
                os.fchmod(stream.fileno(), target.stat().st_mode)
            yield stream
            announce(stream)
