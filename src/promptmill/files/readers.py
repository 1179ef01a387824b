"""Opening one input file with the reader for its format."""

import io
import re
import shutil
import tempfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager

from promptmill.errors import UsageError
from promptmill.files import storage
from promptmill.files.csv_header import DELIMITERS, looks_like_table
from promptmill.files.csv_reader import read_csv
from promptmill.files.json_reader import looks_like_json, read_json, read_json_lines
from promptmill.files.legacy import legacy_encoding
from promptmill.files.options import ReadOptions
from promptmill.files.parquet_reader import read_parquet
from promptmill.files.records import Table
from promptmill.files.text import BOM, detect_encoding, read_lines, read_text, without_fence

FORMAT_OF_EXTENSION = {
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".json": "json",
    ".csv": "csv",
    ".tsv": "tsv",
    ".parquet": "parquet",
    ".pq": "parquet",
    ".txt": "text",
}

_OTHER_FILES = {
    rb"PK\x03\x04|\xd0\xcf\x11\xe0": "a workbook or a zip archive; save the sheet as CSV, or unpack it",
    rb"\x28\xb5\x2f\xfd|BZh\d1AY|\xfd7zXZ": "compressed, and not with gzip; unpack it, or pipe it to '-'",
    rb"(?s).{257}ustar[ \x00]": "a tar archive; unpack it",
    rb"ARROW1|\xff\xff\xff\xff": "an Arrow file; save it as Parquet",
    rb"%PDF-|\x89PNG|\xff\xd8\xff|\x80[\x04\x05]\x95|SQLite format": "not a text or Parquet file",
    rb"version https://git-lfs": "a Git LFS pointer; fetch the data with git lfs pull",
    rb"(?i)\s*<!doctype html": "a web page; give the address of the raw file, or use --format text",
}


@contextmanager
def open_table(name: str, options: ReadOptions, wanted: Collection[str]) -> Iterator[Table]:
    """`wanted` are the folded column names by which a header can be recognised."""
    with storage.open_bytes(name) as stream:
        head = stream.peek()
        format = options.format or FORMAT_OF_EXTENSION.get(storage.extension(name))
        for signature, what in _OTHER_FILES.items():
            if options.format is None and re.match(signature, head):
                raise UsageError(f"this is {what}")
        if format != "parquet" and not head.startswith(b"PAR1\x15"):
            yield _text_table(stream, format, options, wanted)
        elif storage.can_reopen(name) and not storage.is_web(name) and not storage.is_gzip(name):
            with storage.open_stored(name) as stored:
                yield read_parquet(stored, options)
        else:
            # Parquet is read from its end, which a pipe or a download cannot give first.
            with tempfile.TemporaryFile() as copy:
                shutil.copyfileobj(stream, copy)
                yield read_parquet(copy, options)


def _text_table(stream: io.BufferedReader, format: str | None, options: ReadOptions, wanted: Collection[str]) -> Table:
    head = stream.peek()
    detect = legacy_encoding if options.legacy else detect_encoding
    if options.format is None and format in (None, "text"):
        sample = head.decode(options.encoding or detect(head, is_json=False), "replace")
        format = _guess_format(re.sub("\r\n?", "\n", sample.lstrip(BOM)), options, wanted)
    is_json = format in ("json", "jsonl")
    encoding = options.encoding or detect(head, is_json)
    lines = read_lines(stream, encoding)
    if format != "text" and head.startswith(b"```"):
        lines = without_fence(lines)
    if is_json:
        table = read_json_lines(lines) if options.format == "jsonl" else read_json(lines, wanted)
    elif format == "text":
        table = read_text(lines)
    else:
        delimiters = "\t,;|" if format == "tsv" else DELIMITERS
        table = read_csv(lines, options.delimiter or delimiters, wanted, options)
    if options.encoding is None and encoding != "utf-8":
        table.notes.append(f"not UTF-8, so read as {encoding}; if that is wrong, give --encoding")
    return table


def _guess_format(head: str, options: ReadOptions, wanted: Collection[str]) -> str:
    if looks_like_json(head):
        return "json"
    return "csv" if options.delimiter or looks_like_table(head, wanted) else "text"
