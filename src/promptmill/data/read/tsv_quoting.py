"""Whether the quotes in a TSV file enclose cells, as pandas and Excel write them, or are text, as in a dump."""

import re
from collections.abc import Sequence

# A program that quotes cells doubles each quote inside one. So it never writes a single quote between two letters.
_BARE_QUOTE = re.compile(r'[^\t\n"]"[^\t\n"]')
_DOUBLED_QUOTE = re.compile(r'(?:^|\t)"[^\t"]*""')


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
