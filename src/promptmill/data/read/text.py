"""Bytes to lines of text, and the reader for a prompt on each line."""

import codecs
import csv
import io
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from promptmill.data.read.table import NumberedCells, Table
from promptmill.data.storage import HEAD_BYTES
from promptmill.errors import UsageError

MAX_CHARS = 128 * 2**20  # of a line, a cell, or a JSON document
BOM = "\ufeff"

# No decoder yields a lone surrogate, so these can mark a line as bad while the lines around it go on.
UNDECODABLE = "\udcff"
TOO_LONG = "\udcfe\n"
codecs.register_error("promptmill.mark", lambda error: (UNDECODABLE, error.end))

_UNICODE = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32"]


def detect_encoding(head: bytes, is_json: bool) -> str:
    """The encoding of a file that starts with `head`. Where none fits it is UTF-8, and the bad lines fail."""
    from charset_normalizer import from_bytes

    # JSON is Unicode by its standard, so one bad byte in it does not make it Windows-1252.
    candidates = _UNICODE if is_json or _is_mostly_utf8(head) else [*_UNICODE, "cp1252"]
    # A charset that the text declares belongs to some prompt's HTML, and not to the file.
    matches = from_bytes(_whole_characters(head), cp_isolation=candidates, preemptive_behaviour=False)
    # The library ranks Windows-1252 above UTF-8 for a text such as "5 €", although both fit.
    fitting = [match.encoding for match in matches]
    return "utf-8" if not fitting or "utf_8" in fitting else codecs.lookup(fitting[0]).name


def _is_mostly_utf8(head: bytes) -> bool:
    """Windows-1252 seldom spells a character of UTF-8 by chance, and reading those as it would garble good rows."""
    beyond_ascii = re.findall(r"[^\x00-\x7f]", head.decode("utf-8", "promptmill.mark"))
    return 2 * beyond_ascii.count(UNDECODABLE) <= len(beyond_ascii)


def _whole_characters(head: bytes) -> bytes:
    """A long file's head may end inside a character. In each candidate, one ends after two aligned ASCII bytes."""
    if len(head) != HEAD_BYTES:
        return head
    return head[: next((end for end in range(HEAD_BYTES, 0, -4) if head[end - 2 : end].isascii()), HEAD_BYTES)]


def read_small_file(path: Path) -> str:
    """A template or a schema, as whichever editor saved it."""
    try:
        data = path.read_bytes()
        return io.TextIOWrapper(io.BytesIO(data), detect_encoding(data, path.suffix == ".json")).read().lstrip(BOM)
    except (OSError, UnicodeError) as error:
        raise UsageError(f"cannot read {path}: {getattr(error, 'strerror', error)}") from None


def read_lines(stream: io.BufferedReader, encoding: str) -> Iterator[str]:
    """Lines that end in LF, whether the file has LF, CRLF or CR. No other character ends a line."""
    readline = io.TextIOWrapper(stream, encoding, errors="promptmill.mark").readline
    while line := readline(MAX_CHARS):
        if len(line) == MAX_CHARS and line[-1] != "\n":
            while line and line[-1] != "\n":
                line = readline(2**20)
            line = TOO_LONG
        # Files joined by `cat` have a byte-order mark at each seam.
        yield line if line.isascii() else line.lstrip(BOM) or "\n"


def csv_reader(lines: Iterable[str], delimiter: str, *, quotes_are_text: bool = False, **options: Any) -> Any:
    """Python's own, which parses all of our CSV. By default it refuses a cell of over 128 kB."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_CHARS))
    quoting: Any = csv.QUOTE_NONE if quotes_are_text else csv.QUOTE_MINIMAL
    return csv.reader(lines, delimiter=delimiter, quoting=quoting, **options)


def fault_in(line: str) -> str | None:
    """Why a line from `read_lines` cannot be used. An ASCII line always can."""
    if TOO_LONG in line:
        return f"the line is longer than {MAX_CHARS:,} characters"
    if UNDECODABLE in line:
        return "some bytes are not text in the file's encoding; name the right one with --encoding"
    return None


def read_text(lines: Iterable[str]) -> Table:
    def records() -> Iterator[NumberedCells]:
        for number, line in enumerate(lines, 1):
            if "\0" in line:
                yield number, "the line has NUL bytes; if it is text, name its encoding with --encoding"
            elif line.strip():
                yield number, fault_in(line) or {"prompt": line.removesuffix("\n")}

    return Table("text with a prompt on each line", records())
