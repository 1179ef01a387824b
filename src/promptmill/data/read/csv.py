"""CSV and TSV. Every cell stays the text that was typed."""

import csv
import re
from collections.abc import Collection, Iterator, Sequence
from functools import partial

from promptmill.data import formulas
from promptmill.data.columns import PROMPT_COLUMNS, UNNAMED, fold
from promptmill.data.read import text
from promptmill.data.read.csv_header import NO_DELIMITER, Header, find_header, is_sentence, number_columns
from promptmill.data.read.head import put_back, take_head
from promptmill.data.read.read_options import ReadOptions
from promptmill.data.read.table import Cells, NumberedCells, Table, refused
from promptmill.errors import UsageError

# A program that quotes cells doubles each quote inside one. So it never writes a single quote between two letters.
_BARE_QUOTE = re.compile(r'[^\t\n"]"[^\t\n"]')
_DOUBLED_QUOTE = re.compile(r'(?:^|\t)"[^\t"]*""')

HEAD_LINES = 200
_RESULT_COLUMNS = {"index", "error.code", "error.message"}
_REFUSING_LINES = 100  # these are all read before the model loads, so doubt about them can still refuse the file

_SplitRows = Iterator[tuple[int, list[str] | str]]  # each row's first line number, with its cells or its fault


def read_csv(lines: Iterator[str], delimiters: str, wanted: Collection[str], options: ReadOptions) -> Table:
    """The table in `lines`, whose delimiter is one of `delimiters` and whose header may have a `wanted` name."""
    head = take_head(lines, HEAD_LINES, len)
    if options.no_header:
        header = number_columns(head, delimiters, options.quoting == "none")
    else:
        header = find_header(head, delimiters, wanted, options.quoting == "none")
    if header is None:
        if any(line.strip(delimiters + " \n") for line in lines):
            raise UsageError(f"there is no {'row' if options.no_header else 'header'} in the first {HEAD_LINES} lines")
        return Table("CSV", iter(()))
    width, below = len(header.cells), head[header.last_line :]
    is_guessed = header.delimiter == "\t" and options.quoting is None
    header_line = head[header.last_line - 1] if header.is_in_file else "\n"
    guess = TsvQuoting([header_line, *below], width) if is_guessed else None
    quotes_are_text = guess.quotes_are_text if guess else options.quoting == "none"
    rows = _split(put_back(below, lines), header, guess, quotes_are_text)
    kind = {",": "CSV", "\t": "TSV"}.get(header.delimiter, f"CSV separated by {header.delimiter!r}")
    table = table_under(header, rows, wanted, kind if width > 1 else "CSV of one column", "line")
    if guess and quotes_are_text:
        table.notes.append("its quotes are read as text; if they enclose cells, give --quoting csv")
    return table


def table_under(header: Header, rows: _SplitRows, wanted: Collection[str], kind: str, unit: str) -> Table:
    """The table that has this header and these rows, whether they come from text or from a sheet."""
    names = _column_names(header, wanted, unit)
    records = _records(rows, header, names)
    if _RESULT_COLUMNS.issubset(names):
        records = ((number, _unguarded(cells)) for number, cells in records)
    columns = [name for name in names if not name.startswith(UNNAMED)]
    table = Table(kind, records, unit, columns, has_header=header.is_in_file)
    if len(names) == 1 and not header.is_recognised:
        table.notes.append(f"{names[0]!r} is taken as a header; if it is a prompt, give {_if_no_header(unit)}")
    if header.title_rows:
        table.notes.append(f"the header is on {unit} {header.last_line}, and what is above it is skipped")
    return table


def _if_no_header(unit: str) -> str:
    return "--format text or --no-header" if unit == "line" else "--no-header"


def _column_names(header: Header, wanted: Collection[str], unit: str) -> list[str]:
    if fault := text.fault_in("".join(header.cells)):
        raise UsageError(f"{unit} {header.last_line}: {fault}")
    if len(header.cells) == 1 and not header.is_recognised and is_sentence(header.cells[0]):
        raise UsageError(
            f"{unit} {header.last_line} is {header.cells[0][:60]!r}, which may be a header or a prompt. "
            f"If it is a header, name it with --column; if not, give {_if_no_header(unit)}"
        )
    names: list[str] = []
    for position, cell in enumerate(header.cells):
        name = cell.strip().strip('"') or f"{UNNAMED}{position}"
        if name in names and fold(name) in wanted:
            raise UsageError(f"two columns are named {name!r}; rename one")
        while name in names:
            name += f".{position}"
        names.append(name)
    return names


def _records(rows: _SplitRows, header: Header, names: list[str]) -> Iterator[NumberedCells]:
    width = len(names)
    # In a list of words under `word`, that word may come again.
    header_cells = header.cells if header.is_in_file and (width > 1 or fold(names[0]) in PROMPT_COLUMNS) else None
    unnamed = [name for name in names if name.startswith(UNNAMED)]
    for number, cells in rows:
        if isinstance(cells, str):
            yield number, cells
        elif not cells or cells == header_cells:
            continue  # an empty row, or the header again where `cat` joined two files
        elif len(cells) != width and (fault := _misfit(cells, names, header)):
            yield number, refused(fault, header.delimiter.join(cells))
        else:
            record = dict(zip(names, cells))  # noqa: B905
            for name in unnamed:
                if not record.get(name):
                    record.pop(name, None)
            yield number, record


def _misfit(cells: list[str], names: list[str], header: Header) -> str | None:
    counts = f"the {'header' if header.is_in_file else 'table'} has {len(names)} cells and this row has {len(cells)}"
    if "".join(cells[len(names) :]).strip():
        return f"{counts}; put quotes around a cell that holds the delimiter"
    return None if all(name.startswith(UNNAMED) for name in names[len(cells) :]) else counts


def _split(lines: Iterator[str], header: Header, guess: "TsvQuoting | None", quotes_are_text: bool) -> _SplitRows:
    # In a table of one column, pandas and the csv module write an empty cell as "", so that it is no blank line.
    empty_cell = ('""\n', '""') if len(header.cells) == 1 else ()
    taken: list[str] = []  # the lines of the row that is being read
    again: list[str] = []  # lines to read before any more of `lines`, the next one last

    def next_lines() -> Iterator[str]:
        while line := again.pop() if again else next(lines, ""):
            taken.append(line)
            yield line

    new_reader = partial(
        text.csv_reader,
        delimiter=header.delimiter if len(header.cells) > 1 else NO_DELIMITER,
        quotes_are_text=quotes_are_text,
        skipinitialspace=header.is_padded and not quotes_are_text,
        strict=True,
    )
    number = header.last_line + 1
    while True:
        try:
            for cells in new_reader(next_lines()):
                if len(taken) > 1 and guess and guess.may_be_rows(taken):
                    first_row: list[str] | str = _unclear_quote(number, len(taken), header)
                    break
                whole = "".join(taken)
                cells = cells if whole in empty_cell else _unless_blank(cells)
                fault = None if whole.isascii() else text.fault_in(whole)
                yield number, refused(fault, whole) if fault else cells
                number += len(taken)
                taken.clear()
            else:
                return
        except csv.Error:
            first_row = _literal_tsv_row(taken[0], header) or 'a quote is not closed, or not doubled as ""'
        # An open quote has swallowed the rows after it. They are read again, so that this one fails alone.
        yield number, refused(first_row, taken[0]) if isinstance(first_row, str) else first_row
        number += 1
        again += reversed(taken[1:])
        taken.clear()


def _unless_blank(cells: list[str]) -> list[str]:
    return cells if cells and (cells[0].strip() or "".join(cells).strip()) else []


def _unclear_quote(number: int, line_count: int, header: Header) -> str:
    """The fault of a row whose quote may or may not join the next lines to it. Near the top, it refuses the file."""
    fault = (
        f"a quote joins the lines up to {number + line_count - 1} into one row, but each also looks like a row. "
        "If quotes are text in this file, give --quoting none; if they enclose cells, give --quoting csv"
    )
    if number - header.last_line <= _REFUSING_LINES:
        raise UsageError(f"line {number}: {fault}")
    return fault


def _literal_tsv_row(line: str, header: Header) -> list[str] | str | None:
    """Most programs that write TSV quote nothing, so a cell may well begin with a quotation."""
    cells: list[str] = next(text.csv_reader([line], "\t", quotes_are_text=True))
    if header.delimiter != "\t" or len(cells) != len(header.cells) or line.count('"') % 2:
        return None
    return text.fault_in(line) or cells


def _unguarded(cells: Cells | str) -> Cells | str:
    return cells if isinstance(cells, str) else {name: formulas.unguard(cell) for name, cell in cells.items()}


class TsvQuoting:
    """What the first lines of a table of `width` columns show about its quotes. The header is the first of them."""

    def __init__(self, head: Sequence[str], width: int) -> None:
        self._width = width
        self._has_quoted_header = head[0].startswith('"')
        quotes_cells = '"' in head[0] or any(map(_DOUBLED_QUOTE.search, head))
        self._has_bare_quotes = not quotes_cells and any(map(_BARE_QUOTE.search, head))
        # With one column every line looks like a row, so that says nothing.
        self.quotes_are_text = self._has_bare_quotes and width > 1 and all(map(self._is_row, filter(str.strip, head)))

    def may_be_rows(self, lines: Sequence[str]) -> bool:
        """Whether lines that a pair of quotes joins into one row could as well be a row each."""
        if self._has_quoted_header or self._width == 1:
            return self._has_bare_quotes
        rest = [line for line in lines[1:] if line.strip()]
        return lines[0].count("\t") == self._width - 1 and 2 * sum(map(self._is_row, rest)) > len(rest)

    def _is_row(self, line: str) -> bool:
        # A line that starts with a tab is more likely indented code within a cell.
        return line.count("\t") == self._width - 1 and not line.startswith("\t")
