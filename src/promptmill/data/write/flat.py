"""Flat rows, which have the input's columns and the results side by side, between `index` and `error`."""

from collections.abc import Collection, Mapping
from typing import Any

from promptmill.data.read.table import Cells

_ALWAYS = ("index", "error")


def flat_row(record: Mapping[str, Any], inputs: Cells, results: Cells) -> Cells:
    """For an answer's own columns. An input column that has one of their names is kept as `input.NAME`."""
    inputs = _renamed(inputs, results.keys() | _ALWAYS, "input.")
    return {"index": record["index"], **inputs, **results, "error": record.get("error")}


def returned_row(record: Mapping[str, Any], inputs: Cells, returned: Cells) -> Cells:
    """For what a function has returned, which replaces the input's columns of the same names."""
    cells = _renamed(inputs, _ALWAYS, "input.") | _renamed(returned, _ALWAYS, "result.")
    return {"index": record["index"], **cells, "error": record.get("error")}


def with_fields(results: Cells, fields: Collection[str]) -> Cells:
    """The results with a column for each field of the parsed answer, in place of `parsed`."""
    parsed = results.pop("parsed")
    values = {name: parsed.get(name) if isinstance(parsed, dict) else None for name in fields}
    return results | _renamed(values, results.keys() | _ALWAYS, "parsed.")


def _renamed(cells: Cells, taken: Collection[str], prefix: str) -> Cells:
    if cells.keys().isdisjoint(taken):
        return cells
    renamed = {}
    for name, value in cells.items():
        free = name
        while free in taken or (free != name and free in cells):
            free = prefix + free
        renamed[free] = value
    return renamed
