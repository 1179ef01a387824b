"""Opening one input file with the reader for its format."""

import io
import re
import shutil
import tempfile
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from typing import IO

from promptmill.data import storage
from promptmill.data.read.csv import read_csv
from promptmill.data.read.csv_header import DELIMITERS, looks_like_table
from promptmill.data.read.damage import DamagedFileError
from promptmill.data.read.excel import ARCHIVE, is_workbook, read_excel
from promptmill.data.read.json import looks_like_json, read_json, read_json_lines, starts_a_document
from promptmill.data.read.parquet import read_parquet
from promptmill.data.read.read_options import ReadOptions
from promptmill.data.read.table import Table
from promptmill.data.read.text import BOM, detect_encoding, read_lines, read_text
from promptmill.errors import UsageError

FORMAT_OF_EXTENSION = {
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".json": "json",
    ".csv": "csv",
    ".tsv": "tsv",
    ".parquet": "parquet",
    ".pq": "parquet",
    ".txt": "text",
    **dict.fromkeys((".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"), "excel"),
}

_OTHER_FILES = {
    ARCHIVE: "a zip archive or an Office file; unpack it or, if it is a workbook, give --format excel",
    rb"BZh\d1AY|\xfd7zXZ": "compressed, and not with gzip or zstd; unpack it, or pipe it to '-'",
    rb"(?s).{257}ustar[ \x00]": "a tar archive; unpack it",
    rb"ARROW1|\xff\xff\xff\xff": "an Arrow file; save it as Parquet",
    rb"%PDF-|\x89PNG|\xff\xd8\xff|\x80[\x04\x05]\x95|SQLite format": "not a text or Parquet file",
    rb"version https://git-lfs": "a Git LFS pointer; fetch the data with git lfs pull",
    rb"(?i)\s*<!doctype html": "a web page; give the address of the raw file, or use --format text",
}
_MARKUP = rb"(?:\xef\xbb\xbf|\xff\xfe)?[\s\x00]*<"  # in UTF-8 or UTF-16


@contextmanager
def open_table(name: str, options: ReadOptions, wanted: Collection[str]) -> Iterator[Table]:
    """`wanted` are the folded column names by which a header can be recognised."""
    with storage.open_bytes(name) as stream, ExitStack() as stack:
        head = stream.peek()
        format = options.format or _format_of(name, head)
        if format == "excel":
            table = read_excel(stack.enter_context(_seekable(name, stream)), wanted, options)
        elif format == "parquet" or head.startswith(b"PAR1\x15"):
            table = read_parquet(stack.enter_context(_seekable(name, stream)), options)
        else:
            table = _text_table(stream, format, options, wanted)
        if options.sheet is not None and format != "excel":
            table.notes.append("--sheet does not apply, since it is no workbook")
        if options.no_header and table.has_header is None:
            table.notes.append("--no-header does not apply, since it has no header to begin with")
        yield table


def _format_of(name: str, head: bytes) -> str | None:
    """None where only its text can tell. A kind of file that cannot be read is refused."""
    format = FORMAT_OF_EXTENSION.get(storage.extension(name))
    if is_workbook(head, is_named_so=format == "excel"):
        return "excel"
    if format == "excel" and re.match(_MARKUP, head):
        raise UsageError("this is HTML or XML under a workbook's name; open it, and save it as .xlsx or as CSV")
    for signature, what in _OTHER_FILES.items():
        if re.match(signature, head):
            raise DamagedFileError(f"this is {what}")
    # Text under a workbook's name is a table, whatever its columns are called.
    return "csv" if format == "excel" else format


@contextmanager
def _seekable(name: str, stream: io.BufferedReader) -> Iterator[IO[bytes]]:
    """Parquet and workbooks are read from their end, which a pipe or a download cannot give first."""
    if storage.can_reopen(name) and not storage.is_web(name) and not storage.is_compressed(name):
        with storage.open_stored(name) as stored:
            yield stored
    else:
        with tempfile.TemporaryFile() as copy:
            shutil.copyfileobj(stream, copy)
            copy.seek(0)
            yield copy


def _text_table(stream: io.BufferedReader, format: str | None, options: ReadOptions, wanted: Collection[str]) -> Table:
    head = stream.peek()
    is_guessed = options.format is None and format in (None, "text")
    is_json = looks_like_json(head.decode(errors="replace").lstrip(BOM)) if is_guessed else format in ("json", "jsonl")
    encoding = options.encoding or detect_encoding(head, is_json)
    sample = re.sub("\r\n?", "\n", head.decode(encoding, "replace").lstrip(BOM))
    if is_guessed:
        format = _guess_format(sample, options, wanted)
    lines = read_lines(stream, encoding)
    if format != "text" and head.startswith(b"```"):
        raise UsageError("it starts with a Markdown fence (```); remove that line, and the one at the end")
    if format == "jsonl" and options.format is None and starts_a_document(sample, wanted):
        raise UsageError("this is one JSON document, and not JSON Lines; give --format json, or name it .json")
    if format in ("json", "jsonl"):
        table = read_json_lines(lines) if format == "jsonl" else read_json(lines, wanted)
    elif format == "text":
        table = read_text(lines)
    else:
        delimiters = "\t,;|" if format == "tsv" else DELIMITERS
        # With no header to show otherwise, the commas in a TSV file of one column are text.
        delimiters = "\t" if format == "tsv" and options.no_header else delimiters
        table = read_csv(lines, options.delimiter or delimiters, wanted, options)
    if options.encoding is None and encoding != "utf-8":
        table.notes.append(f"not UTF-8, so read as {encoding}; if that is wrong, give --encoding")
    return table


def _guess_format(head: str, options: ReadOptions, wanted: Collection[str]) -> str:
    if looks_like_json(head):
        return "json"
    return "csv" if options.delimiter or options.no_header or looks_like_table(head, wanted) else "text"
