"""`diff`: what has changed between two outputs."""

from collections.abc import Iterator
from typing import Any

from promptmill.errors import UsageError
from promptmill.terminal_text import counted, escape_controls, shortened, table

from .changes import as_cell, old_against_new, side_by_side
from .comparison import TOKEN_COUNTS, Comparison
from .finished_rows import progress_of
from .outputs import Output, Place
from .row_forms import Row

_INPUT_CHARS = 200


def diff(old: Place, new: Place, *, id: str | None = None, examples: int = 5) -> "OutputDiff":
    """Compare two outputs row by row, in any formats, finished or not.

    Printing the result gives the text of `promptmill diff`. Rows are joined by their input's cells, and those that are
    left by `index`. `id` names a column to join them by instead. Flat rows go by `index` if neither output has its
    state, since nothing else tells which columns are the input's.
    """
    if type(examples) is not int or examples < 0:
        raise UsageError(f"examples must be a whole number of rows, 0 or more, and not {examples!r}")
    return OutputDiff(Comparison(Output(old), Output(new), id, examples))


class OutputDiff:
    """What `diff` returns."""

    def __init__(self, comparison: Comparison) -> None:
        self._found = comparison

    @property
    def rows(self) -> int:
        """How many rows both outputs have."""
        return self._found.rows

    @property
    def changed(self) -> int:
        """How many of those differ in more than their counts of tokens."""
        return self._found.changed

    @property
    def columns(self) -> dict[str, dict[str, Any]]:
        """For each column that both have, how many rows have `changed`. A column of labels also has `labels`."""
        columns: dict[str, dict[str, Any]] = {}
        for name in self._found.columns:
            changes = self._found.changes[name]
            columns[name] = {"changed": changes.changed}
            if name not in TOKEN_COUNTS and (labels := changes.labels()):
                columns[name]["labels"] = [{"old": old, "new": new, "rows": rows} for old, new, rows in labels]
        return columns

    def to_dict(self) -> dict[str, Any]:
        """Return the object that `promptmill diff --json` prints.

        - `rows`, `changed` and `columns` are these attributes. A column's `labels` lists `old`, `new` and `rows`.
        - `only_in_old` and `only_in_new` say how many `rows`, and which `columns`, the other output lacks.
        - `examples` has the `old` and the `new` form of a few of the rows in which the most columns have changed.
        """
        found = self._found
        old_columns = [name for name in found.old_columns if name not in found.new_columns]
        new_columns = [name for name in found.new_columns if name not in found.old_columns]
        return {
            "rows": self.rows,
            "changed": self.changed,
            "columns": self.columns,
            "only_in_old": {"rows": found.only_in_old, "columns": old_columns},
            "only_in_new": {"rows": found.only_in_new, "columns": new_columns},
            "examples": [{"old": old, "new": new} for old, new in found.examples],
        }

    def __repr__(self) -> str:
        found = self._found
        changed = {name: found.changes[name].changed for name in found.columns}
        counts = [(name, f"{rows:,}", f"{rows / self.rows:.1%}") for name, rows in changed.items()]
        paragraphs = ["\n".join(self._sentences()), table(("COLUMN", "CHANGED", "SHARE"), counts)]
        for name in filter(changed.get, changed):
            # A few mended rows would give a table for each column of the input, ahead of those of the answers.
            if name not in (*TOKEN_COUNTS, *found.inputs) and (labels := found.changes[name].labels()):
                paragraphs.append(old_against_new(name, labels))
        paragraphs += ["\n".join(self._example(old, new)) for old, new in found.examples]
        return escape_controls("\n\n".join(paragraphs))

    def _sentences(self) -> Iterator[str]:
        found, as_object = self._found, self.to_dict()
        yield f"{found.old.path} and {found.new.path} share {counted(self.rows, 'row')}, and {self.changed:,} changed."
        for output, its_own in ((found.old, as_object["only_in_old"]), (found.new, as_object["only_in_new"])):
            if output.unfinished:
                yield progress_of(output)
            if its_own["rows"]:
                yield f"Only {output.path} has {counted(its_own['rows'], 'other row')}."
            if its_own["columns"]:
                yield f"Only {output.path} has these columns: {', '.join(its_own['columns'])}."

    def _example(self, old: Row, new: Row) -> Iterator[str]:
        yield f"[{old['index']}]" if old["index"] == new["index"] else f"[{old['index']}, now {new['index']}]"
        for name in self._found.columns:
            before, after = as_cell(old.get(name)), as_cell(new.get(name))
            if before != after and old.get(name) != new.get(name) and name not in TOKEN_COUNTS:
                yield f"{name}:\n{side_by_side(before, after)}"
            elif before and name in self._found.inputs:
                yield f"{name}: {shortened(before, _INPUT_CHARS)}".replace("\n", "\n  ")
