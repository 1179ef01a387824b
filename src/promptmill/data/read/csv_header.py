"""Finding a table's delimiter and its header, which may stand below a title."""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from promptmill.data.columns import fold
from promptmill.data.read.text import csv_reader

DELIMITERS = ",;\t|"
# A table of one column has nothing to separate, so a comma in it is text. No line has this character.
NO_DELIMITER = "\udcfd"
_MAX_TITLE_ROWS = 12

_Rows = list[tuple[int, list[str]]]  # each row that is not empty, with the count of lines up to its end


@dataclass(frozen=True)
class Header:
    delimiter: str
    cells: list[str]
    last_line: int
    title_rows: int
    is_recognised: bool  # it has one of the names that were looked for
    share_fitting: float  # of the rows below it, those that have as many cells
    is_in_file: bool = True  # False where the columns are only numbered
    is_padded: bool = False  # a space follows each delimiter


def find_header(
    lines: Sequence[str], delimiters: str, wanted: Collection[str], quotes_are_text: bool = False
) -> Header | None:
    """The reading of `lines` that looks most like a table. `wanted` are folded names likely in a header."""
    _, readings = _readings(lines, delimiters, quotes_are_text)
    headers = [header_among(rows, mark, wanted) for mark, rows in readings.items()]
    return max(
        headers, key=lambda header: (header.is_recognised, len(header.cells) > 1, header.share_fitting), default=None
    )


def number_columns(lines: Sequence[str], delimiters: str, quotes_are_text: bool) -> Header | None:
    """For a table that has no header, by the delimiter that gives most of `lines` the same number of cells."""
    skipped, readings = _readings(lines, delimiters, quotes_are_text)

    def fit(mark: str) -> tuple[bool, int, int, bool]:
        rows = readings[mark]
        width, count = _usual_width(rows)
        # Where two fit as well, the one that spaces follow, or else the comma, is more likely punctuation.
        spaced = sum(cell.startswith(" ") for _, cells in rows for cell in cells[1:])
        return width > 1 and 2 * count > len(rows), count, -spaced, mark != ","

    if not readings:
        return None
    mark = max(readings, key=fit)
    rows = readings[mark]
    header = numbered_header(mark, _usual_width(rows)[0], skipped)
    return replace(header, is_padded=all(_is_padded(cells) for _, cells in rows))


def numbered_header(delimiter: str, width: int, last_line: int = 0) -> Header:
    """Stands in for the header of a table that has none. Its columns are `1`, `2` and so on."""
    return Header(delimiter, [str(number + 1) for number in range(width)], last_line, 0, True, 1.0, is_in_file=False)


def looks_like_table(head: str, wanted: Collection[str]) -> bool:
    """Whether a file that could be a prompt on each line starts with column names instead."""
    header = find_header([f"{line}\n" for line in head.split("\n")[:50]], DELIMITERS, wanted)
    if header is None or len(header.cells) == 1:
        return header is not None and not header.title_rows and fold(header.cells[0]) == "prompt"
    if header.is_recognised:
        return header.share_fitting > 0.5 and not any(map(is_sentence, header.cells))
    return header.share_fitting == 1 and all(cell.isidentifier() for cell in header.cells)


def is_sentence(cell: str) -> bool:
    return len(cell.split()) > 3 or cell.rstrip().endswith(tuple(".?!:\u3002\uff1f"))


def header_among(rows: _Rows, delimiter: str, wanted: Collection[str]) -> Header:
    """The one of a table's first rows that is most likely its header."""
    position = _header_position(rows, wanted)
    last_line, cells = rows[position]
    fits = [len(row) == len(cells) for _, row in rows[position + 1 :]]
    share = sum(fits) / max(len(fits), 1)
    return Header(delimiter, cells, last_line, position, _names_one(cells, wanted), share, is_padded=_is_padded(cells))


def _is_padded(cells: list[str]) -> bool:
    return len(cells) > 1 and all(cell.startswith(" ") for cell in cells[1:])


def _readings(lines: Sequence[str], delimiters: str, quotes_are_text: bool) -> tuple[int, dict[str, _Rows]]:
    """How many lines at the top are no part of the table, and the rows under each delimiter that gives any."""
    if hint := lines and re.fullmatch(r'"?sep=(.)"?\s*', lines[0]):  # Excel's way to name the delimiter
        lines, delimiters = ["\n", *lines[1:]], hint[1] if len(delimiters) > 1 else delimiters
    readings = {}
    for mark in delimiters:
        reader = csv_reader(lines, mark, quotes_are_text=quotes_are_text)
        if rows := [(reader.line_num, cells) for cells in reader if "".join(cells).strip()]:
            readings[mark] = rows
    return (1 if hint else 0), readings


def _usual_width(rows: _Rows) -> tuple[int, int]:
    """The commonest number of cells, and how many rows have it."""
    return Counter(len(cells) for _, cells in rows).most_common(1)[0]


def _header_position(rows: _Rows, wanted: Collection[str]) -> int:
    width, _ = _usual_width(rows[len(rows) // 2 :])
    top = rows[:_MAX_TITLE_ROWS]
    # The first cell always counts, since pandas leaves it empty above its index.
    filled = [1 + sum(bool(cell.strip()) for cell in cells[1:]) for _, cells in top]
    first_full = next((at for at, count in enumerate(filled) if count > max(1, width // 2)), None)
    named = [at for at, (_, cells) in enumerate(top) if _names_one(cells, wanted)]
    has_full_header = first_full in named and not any(" " in cell for cell in top[first_full or 0][1])
    for at in named:
        if len(top[at][1]) == 1 and has_full_header:
            continue  # a title that happens to be a column's name
        # Further down, "text" is more likely a value than a name, unless what is above it stands apart.
        is_near_top = at <= first_full if first_full is not None else at <= 1 or " " in top[0][1][0]
        if is_near_top or _stands_apart(top, at):
            return at
    return first_full or 0


def _stands_apart(rows: _Rows, at: int) -> bool:
    (above_line, _), (line, cells) = rows[at - 1 : at + 1]
    is_wider = all(len(above) < len(cells) for _, above in rows[:at])
    follows_gap = line - above_line > 1 + "".join(cells).count("\n")
    return (is_wider or follows_gap) and not any(is_sentence(cell) or cell.isdigit() for cell in cells)


def _names_one(cells: list[str], wanted: Collection[str]) -> bool:
    return any(fold(cell.strip(' "')) in wanted for cell in cells if len(cell) < 200)
