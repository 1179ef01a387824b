"""One sheet of a workbook, which gives the rows that the same table gives in CSV."""

import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import IO, Any

from promptmill.data.columns import listed, matching
from promptmill.data.read.csv import HEAD_LINES, table_under
from promptmill.data.read.csv_header import header_among, numbered_header
from promptmill.data.read.damage import DamagedFileError
from promptmill.data.read.head import put_back, take_head
from promptmill.data.read.read_options import ReadOptions
from promptmill.data.read.table import Table
from promptmill.data.storage import require
from promptmill.errors import UsageError

# A workbook is a zip archive or, as .xls or with a password, an OLE file.
ARCHIVE = rb"PK\x03\x04|\xd0\xcf\x11\xe0"


def is_workbook(head: bytes, *, is_named_so: bool) -> bool:
    """Whether a file that starts with `head` is one. Many programs save plain text under the name `.xls`."""
    return re.match(ARCHIVE, head) is not None and (is_named_so or b"xl/workbook." in head or b"xl/worksheets/" in head)


def read_excel(stream: IO[bytes], wanted: Collection[str], options: ReadOptions) -> Table:
    """The table on the sheet that `options` name, or on the only one that has anything."""
    calamine = require("python_calamine", "excel", "A workbook")
    with _refusing_faults(calamine), calamine.CalamineWorkbook.from_filelike(stream) as book:
        sheet = _only_sheet(book, calamine) if options.sheet is None else _named_sheet(book, str(options.sheet))
    kind, rows = f"the sheet {sheet.name!r}", _rows(sheet, calamine)
    if not (head := take_head(rows, HEAD_LINES, None)):
        return Table(kind, iter(()), "row")
    header = numbered_header("", len(head[0][1])) if options.no_header else header_among(head, "", wanted)
    below = put_back((row for row in head if row[0] > header.last_line), rows)
    return table_under(header, below, wanted, kind, "row")


@contextmanager
def _refusing_faults(calamine: Any) -> Iterator[None]:
    try:
        yield
    except calamine.PasswordError:
        raise UsageError("the workbook has a password; save a copy without one") from None
    except BaseException as error:
        # The library panics on some cells, such as a date that is out of range. That class cannot be imported.
        if not (isinstance(error, calamine.CalamineError) or type(error).__name__ == "PanicException"):
            raise
        advice = "save it again, or save the sheet as CSV"
        raise DamagedFileError(f"the workbook cannot be read ({error}); {advice}") from None


def _named_sheet(book: Any, name: str) -> Any:
    names = book.sheet_names
    found = matching(name, names) or [each for number, each in enumerate(names, 1) if str(number) == name]
    if len(found) != 1:
        raise UsageError(f"--sheet needs a sheet {name!r}, but the sheets are {listed(names)}")
    return book.get_sheet_by_name(found[0])


def _only_sheet(book: Any, calamine: Any) -> Any:
    shown = (calamine.SheetTypeEnum.WorkSheet, calamine.SheetVisibleEnum.Visible)
    names = [each.name for each in book.sheets_metadata if (each.typ, each.visible) == shown]
    filled = take_head((sheet for sheet in map(book.get_sheet_by_name, names) if sheet.start), 2, None)
    if len(filled) > 1:
        raise UsageError(f"the workbook has the sheets {listed(names)}; choose one with --sheet NAME")
    return filled[0] if filled else book.get_sheet_by_index(0)


def _rows(sheet: Any, calamine: Any) -> Iterator[tuple[int, list[str]]]:
    """Those that are not empty, with the numbers that a spreadsheet shows beside them."""
    with _refusing_faults(calamine):
        for number, values in enumerate(sheet.iter_rows() if sheet.start else (), 1):
            # The library leaves out the empty columns on the left, which CSV has.
            cells = [""] * (sheet.end[1] + 1 - len(values)) + [_text(value) for value in values]
            if any(map(str.strip, cells)):
                yield number, cells


def _text(value: Any) -> str:
    if isinstance(value, str):
        return value.replace("\r\n", "\n").replace("\r", "\n")
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, float):
        # Every number is stored as a float, of which a spreadsheet shows 15 digits.
        return str(int(value)) if value.is_integer() and abs(value) <= 2**53 else f"{value:.15g}"
    return str(value)
