"""Comparing two outputs, row by row and column by column."""

import heapq
import random
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

from promptmill import data
from promptmill.data.plain import pack_plain
from promptmill.data.write.batch_answers import as_answer
from promptmill.errors import UsageError
from promptmill.repeats import digest_of

from .changes import ColumnChanges, as_cell
from .outputs import Output
from .pairs import Pairs
from .row_forms import Row

TOKEN_COUNTS = ("prompt_tokens", "output_tokens")  # They change with any edit, so alone they change no row.


class Comparison:
    """Making one reads both outputs."""

    def __init__(self, old: Output, new: Output, id: str | None, most_examples: int) -> None:
        self.old, self.new, self._most_examples = old, new, most_examples
        self._is_flat = bool(old.layout.flat or new.layout.flat)
        self.rows = self.changed = 0
        self.changes: defaultdict[str, ColumnChanges] = defaultdict(ColumnChanges)
        self.old_columns: dict[str, None] = {}
        self.new_columns: dict[str, None] = {}
        self._most_changed: list[tuple[int, float, int, Row, Row]] = []
        self._chance = random.Random(0)

        old_first, new_first = self._first_row(old), self._first_row(new)
        shared = [name for name in old_first if name in new_first]
        inputs = {*self._inputs_of(old), *self._inputs_of(new)}
        self.inputs = [name for name in shared if name in inputs]
        self._joined_by = [_column_called(id, shared)] if id else self.inputs or ["index"]
        pairs = Pairs(self._rows_of(old), self._rows_of(new), self._key_of, by_index=not id)
        for old_row, new_row in pairs:
            self.old_columns |= dict.fromkeys(old_row)
            self.new_columns |= dict.fromkeys(new_row)
            self._compare(old_row, new_row)
        self.only_in_old, self.only_in_new = (rows - self.rows for rows in pairs.rows.values())
        self.examples = sorted((each[3:] for each in self._most_changed), key=lambda pair: pair[0]["index"])
        self._refuse_unrelated_outputs(has_id=bool(id))

    @property
    def columns(self) -> list[str]:
        """Those that both outputs have."""
        return [name for name in self.old_columns if name in self.new_columns and name != "index"]

    def _compare(self, old: Row, new: Row) -> None:
        self.rows += 1
        changed_columns = 0
        for name in (old | new).keys() - {"index"}:
            if self.changes[name].add(old.get(name), new.get(name)) and name not in TOKEN_COUNTS:
                changed_columns += name in self.old_columns and name in self.new_columns
        if changed_columns:
            self.changed += 1
            # A new label says more than new probabilities alone, and the first rows of a file are seldom typical.
            heapq.heappush(self._most_changed, (changed_columns, self._chance.random(), self.rows, old, new))
            if len(self._most_changed) > self._most_examples:
                heapq.heappop(self._most_changed)

    def _key_of(self, row: Row) -> bytes:
        return digest_of(pack_plain([as_cell(row.get(name)) for name in self._joined_by]))

    def _rows_of(self, output: Output) -> Iterator[Row]:
        """With a column for each cell of the input and each field of a parsed answer, named as the other's are."""
        for row in map(as_answer, output.rows()):
            if not output.layout.flat:
                row = _as_flat(row) if self._is_flat else _spread(row)
            # An error's message has the row's place in the input, which may have moved.
            yield row | {"error": row["error"]["code"] if row.get("error") else None}

    def _first_row(self, output: Output) -> Row:
        if first := next(self._rows_of(output), None):
            return first
        raise UsageError(f"{output.path} has no finished rows to compare")

    def _inputs_of(self, output: Output) -> list[str]:
        if output.layout.flat:
            return output.flat_inputs or []
        names = list(as_answer(next(output.rows())).get("input") or ())
        flat_row = self._first_row(output)
        return [f"input.{name}" if f"input.{name}" in flat_row else name for name in names]

    def _refuse_unrelated_outputs(self, *, has_id: bool) -> None:
        both = f"{self.old.path} and {self.new.path} have no rows in common"
        if not self.rows:
            raise UsageError(f"{both}: none has the same {', '.join(self._joined_by)}")
        if self.inputs and not has_id and all(self.changes[name].changed == self.rows for name in self.inputs):
            raise UsageError(f"{both}: their inputs differ in every cell. --id index joins them by position")


def _column_called(id: str, columns: list[str]) -> str:
    for name in (f"input.{id}", id) if id != "index" else (id,):
        if name in columns:
            return name
    raise UsageError(f"--id names {id!r}, and the columns that both outputs have are: {', '.join(columns)}")


def _spread(row: Row) -> Row:
    spread: Row = {}
    for key, value in row.items():
        if key in ("input", "parsed") and isinstance(value, dict):
            spread |= {f"{key}.{name}": each for name, each in value.items()}
        elif value is not None or key not in ("input", "parsed"):
            spread[key] = value
    return spread


def _as_flat(row: Row) -> Row:
    fields = tuple(row["parsed"]) if isinstance(row.get("parsed"), dict) else ()
    layout = replace(data.Layout().widened(row), flat=data.Flat(results=fields))
    return layout.fill(row | {"input": row.get("input") or {}})
