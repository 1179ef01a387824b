"""What every reader gives: numbered records, each a dict of columns or the reason why it is not one."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

Cells = dict[str, Any]
NumberedCells = tuple[int, Cells | str]


class RefusedLine(str):
    """The reason why a line is no record, where the line itself can be shown."""

    __slots__ = ("text",)
    text: str


def refused(reason: str, text: str) -> RefusedLine:
    """The reason, with the line's text."""
    line = RefusedLine(reason)
    line.text = text
    return line


class BatchStart(dict[str, Any]):
    """The cells of the first row in one of Arrow's batches, which bring that batch along."""

    def __init__(self, cells: Cells, batch: Any) -> None:
        super().__init__(cells)
        self.batch = batch


@dataclass
class Table:
    """One open input file."""

    kind: str  # the format, as the user reads it
    records: Iterator[NumberedCells]
    unit: str = "line"  # what a record's number counts
    columns: list[str] = field(default_factory=list)  # where the file declares them
    binary_columns: frozenset[str] = frozenset()
    pads_with_null: bool = False  # an object has every key that any object of its column has
    notes: list[str] = field(default_factory=list)
    arrow_types: dict[str, Any] = field(default_factory=dict)
    label_columns: frozenset[str] = frozenset()  # those that only repeat a frame's labels
    # For each column that has Arrow's JSON type somewhere inside, what parses those parts of a cell.
    json_parts: dict[str, Callable[[Any], Any]] = field(default_factory=dict)
    has_header: bool | None = None  # None in a format that never has one
