"""A column, or a place within one such as `a.b[0]`, as templates and the column options name it."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from promptmill.data.cells import parsed
from promptmill.data.columns import find, matching
from promptmill.data.read.table import Cells
from promptmill.errors import UsageError

_STEP = re.compile(r"""\[(-?\d{1,9})\]|\.([^.\[\]]+)|\[["']?([^\[\]"']+)["']?\]""")


@dataclass(frozen=True)
class ColumnPath:
    """`name` is the whole of it, and `steps` lead from the cell of `column` to the value."""

    name: str
    column: str
    steps: tuple[int | str, ...] = ()

    def of(self, cells: Cells) -> Any:
        """The row's value, or None if it has none there."""
        value = cells.get(self.column)
        for step in self.steps:
            value = parsed(value)
            if isinstance(value, dict):
                value = value.get(str(step))
            elif isinstance(value, list) and isinstance(step, int) and -len(value) <= step < len(value):
                value = value[step]
            else:
                value = None
        return value


def root_of(typed: str) -> str:
    """What may be the column's name, before the columns are known."""
    return re.split(r"[.\[]", typed, maxsplit=1)[0]


def path_in(typed: str, columns: Sequence[str]) -> ColumnPath | None:
    """The path that starts with the exact name of one of the columns, if any does."""
    # The longest name first, since a column's own name may have a dot: `input.prompt` in a CSV of results.
    for column in sorted(columns, key=len, reverse=True):
        rest = typed[len(column) :]
        if column and typed.startswith(column) and not _STEP.sub("", rest):
            steps = tuple(int(index) if index else name or key for index, name, key in _STEP.findall(rest))
            return ColumnPath(typed, column, steps)
    return None


def find_path(typed: str, columns: Sequence[str], option: str, head: Sequence[Cells] = ()) -> ColumnPath:
    """What `option` means by `typed`. A place that none of the rows in `head` has is taken for a mistake."""
    root, path = root_of(typed), None
    if not matching(typed, columns):
        path = path_in(typed, columns)
        if path is None and len(found := matching(root, columns)) == 1:
            path = path_in(found[0] + typed.removeprefix(root), columns)
    if path is None:
        column = find(typed, columns, option)
        return ColumnPath(column, column)
    if head and all(path.of(cells) is None for cells in head):
        first = repr(head[0].get(path.column))[:200]
        raise UsageError(f"{option} {typed} is in none of the first rows. In the first, {path.column!r} is {first}")
    return path
