"""Text for a terminal, where a user's text must stay text."""

import re
from collections.abc import Iterable, Sequence

_CONTROLS = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def escape_controls(text: str) -> str:
    """The text can then neither move the cursor nor set a colour. Its lines stay lines."""
    return _CONTROLS.sub(lambda found: ascii(found[0])[1:-1], text)


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Aligned columns, with one line for each row."""
    lines = [[_cell(value) for value in row] for row in (header, *rows)]
    widths = [max(len(line[column]) for line in lines) for column in range(len(header))]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def counted(count: int, noun: str) -> str:
    """Such as "1 row" or "1,000 rows"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def shortened(text: str, most_chars: int) -> str:
    """The start of a long text, with its length."""
    return text if len(text) <= most_chars else f"{text[:most_chars]}... ({len(text):,} characters)"


def _cell(value: object) -> str:
    return "-" if value is None else escape_controls(str(value)).replace("\n", "\\n")
