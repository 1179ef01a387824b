"""From Arrow's columns to Python's values, for Parquet files and for tables in memory."""

from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

from promptmill.data.cells import parsed
from promptmill.data.read.table import BatchStart, Cells, NumberedCells, Table
from promptmill.errors import UsageError

_JSON = "extension<arrow.json>"
_PLAIN = ("string", "large_string", "int", "uint", "float", "double", "bool", "null")
# What Python raises for a date past the year 9999, for nanoseconds, for an unknown time zone or for a list as a key.
_BEYOND_PYTHON = (OverflowError, ValueError, KeyError, TypeError)


def table_of(kind: str, schema: Any, batches: Iterable[Any], *, typed: bool) -> Table:
    """Dates, decimals and the like become text, unless the table is to be `typed`."""
    if len(set(schema.names)) < len(schema.names):
        raise UsageError("two columns have the same name; rename one")
    binary = frozenset(field.name for field in schema if any("binary" in leaf for leaf in _leaves(field.type)))
    records = _records(batches, typed)
    types = {field.name: field.type for field in schema}
    table = Table(kind, records, "row", schema.names, frozenset() if typed else binary, True, arrow_types=types)
    for field in schema:
        if field.type.num_fields and _JSON in _leaves(field.type):
            table.json_parts[field.name] = partial(_with_json_parsed, field.type)
    return table


def _with_json_parsed(kind: Any, value: Any) -> Any:
    """Such as a message whose `content` is JSON, since it is text in some rows and a list in others."""
    if isinstance(value, list) and kind.num_fields == 1:
        return [_with_json_parsed(kind.field(0).type, item) for item in value]
    if isinstance(value, dict) and str(kind).startswith("struct"):
        return {name: _with_json_parsed(kind.field(name).type, item) for name, item in value.items()}
    return parsed(value) if str(kind) == _JSON else value


def _records(batches: Iterable[Any], typed: bool) -> Iterator[NumberedCells]:
    number = 0
    for batch in batches:
        for place, cells in enumerate(rows_of(batch, typed=typed)):
            number += 1
            yield number, cells if place else BatchStart(cells, batch)


def rows_of(batch: Any, *, typed: bool = False) -> Iterator[Cells]:
    """A batch's rows, as those of a file are read."""
    names, columns = batch.schema.names, [_values(column, typed) for column in batch.columns]
    return (dict(zip(names, values)) for values in zip(*columns, strict=True))  # noqa: B905


def _leaves(kind: Any) -> list[str]:
    """The names of the simple types that an Arrow type is made of."""
    if kind.num_fields:
        return [leaf for at in range(kind.num_fields) for leaf in _leaves(kind.field(at).type)]
    return [str(kind)]


def _values(column: Any, typed: bool) -> list[Any]:
    name = str(column.type)
    # Python's own types cannot hold nanoseconds.
    if typed and name.startswith("timestamp[ns"):
        import pyarrow

        column = column.cast(pyarrow.timestamp("us", column.type.tz), safe=False)
    is_map = "map<" in name
    try:
        is_text = name.startswith(("time", "date")) and not (typed and name.startswith(("timestamp", "date")))
        as_read = column.cast("string") if is_text else column
        values: list[Any] = as_read.to_pylist(maps_as_pydicts="lossy") if is_map else as_read.to_pylist()
    except _BEYOND_PYTHON:
        values = [_value(cell) for cell in column]
    if typed or (not is_map and all(leaf.startswith(_PLAIN) for leaf in _leaves(column.type))):
        return values
    return [_like_json(value) for value in values]


def _value(cell: Any) -> Any:
    """One cell, in which only the parts that Python cannot hold become Arrow's text for them."""
    kind = str(cell.type)
    if not cell.is_valid:
        return None
    if kind.startswith("struct"):
        return {name: _value(cell[name]) for name in cell}
    if kind.startswith("map"):
        pairs = [(_value(pair[0]), _value(pair[1])) for pair in cell.values]
        return {str(key) if isinstance(key, list | dict) else key: item for key, item in pairs}
    if hasattr(cell, "values"):
        return [_value(item) for item in cell.values]
    try:
        return cell.as_py()
    except _BEYOND_PYTHON:
        if kind.startswith(("dictionary", "extension")):
            return _value(cell.value)
        return cell.cast("string").as_py()


def _like_json(value: Any) -> Any:
    if isinstance(value, dict):
        return {str(key): _like_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_like_json(item) for item in value]
    return value if value is None or isinstance(value, str | int | float | bytes) else str(value)
