"""How one column differs between two outputs, and how that is shown."""

import os
import textwrap
from collections import Counter
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import Any

from promptmill.data.strict_json import as_text
from promptmill.terminal_text import escape_controls, table

Cell = str | None  # Values are compared as text, since a CSV file has nothing else.

_MOST_LABELS, _LABEL_CHARS, _SHOWN_LABELS = 100, 40, 8
_EMPTY, _OTHERS = "(empty)", "(others)"
_SIDE_CHARS, _SIDE_LINES, _CONTEXT_CHARS = 52, 8, 80


def as_cell(value: Any) -> Cell:
    """As a CSV file has it."""
    return None if value is None else as_text(value) or None


@dataclass
class ColumnChanges:
    """Of the rows that both outputs have."""

    changed: int = 0
    _moves: Counter[tuple[Cell, Cell]] = field(default_factory=Counter)
    _labels: set[Cell] = field(default_factory=set)

    def add(self, old_value: Any, new_value: Any) -> bool:
        """Compare one row's values. Returns whether they differ."""
        old = as_cell(old_value)
        new = old if new_value == old_value else as_cell(new_value)
        self.changed += old != new
        self._moves[self._label(old), self._label(new)] += 1
        return old != new

    def labels(self) -> list[tuple[Cell, Cell, int]] | None:
        """How many rows have each old and new value, or None unless a few values make up most of the column."""
        counts: Counter[Cell] = Counter()
        for (old, new), rows in self._moves.items():
            counts[old] += rows
            counts[new] += rows
        common = [label for label, _ in counts.most_common() if label != _OTHERS][:_SHOWN_LABELS]
        in_common = sum(counts[label] for label in common if label is not None)
        if in_common <= (counts.total() - counts[None]) / 2 or len(counts) > max(2, counts.total() / 2):
            return None
        moves: Counter[tuple[Cell, Cell]] = Counter()
        for (old, new), rows in self._moves.items():
            moves[old if old in common else _OTHERS, new if new in common else _OTHERS] += rows
        return [(old, new, rows) for (old, new), rows in moves.most_common()]

    def _label(self, cell: Cell) -> Cell:
        if len(self._labels) < _MOST_LABELS and len(cell or "") <= _LABEL_CHARS:
            self._labels.add(cell)
        return cell if cell in self._labels else _OTHERS


def old_against_new(name: str, labels: list[tuple[Cell, Cell, int]]) -> str:
    """A table with a line for each old label, and a column for each new one."""
    rows = {(old, new): f"{count:,}" for old, new, count in labels}
    order = sorted({label for pair in rows for label in pair}, key=lambda label: (label == _OTHERS, label or ""))
    olds, news = ([label for label in order if any(pair[side] == label for pair in rows)] for side in (0, 1))
    lines = [[old or _EMPTY, *(rows.get((old, new), 0) for new in news)] for old in olds]
    return table([f"{name}: old \\ new", *(new or _EMPTY for new in news)], lines)


def side_by_side(old: Cell, new: Cell) -> str:
    """Long texts begin shortly before their first difference."""
    same = os.path.commonprefix([old or "", new or ""])  # noqa: RUF071, since these are texts
    start = max(0, len(same) - _CONTEXT_CHARS)
    sides = zip_longest(_lines(old, start), _lines(new, start), fillvalue="")
    return "\n".join(f"  {left:<{_SIDE_CHARS}} | {right}".rstrip() for left, right in sides)


def _lines(cell: Cell, start: int) -> list[str]:
    shown = _EMPTY if cell is None else "..." * bool(start) + cell[start : start + 2 * _SIDE_CHARS * _SIDE_LINES]
    paragraphs = escape_controls(shown.expandtabs(4)).split("\n")
    lines = [line for paragraph in paragraphs for line in textwrap.wrap(paragraph, _SIDE_CHARS) or [""]]
    return lines if len(lines) <= _SIDE_LINES else [*lines[:_SIDE_LINES], "..."]
