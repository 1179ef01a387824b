"""From Arrow's columns to Python's values, for Parquet files and for tables in memory."""

from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

from promptmill.data.cells import parsed
from promptmill.data.read.table import NumberedCells, Table
from promptmill.errors import UsageError

_JSON = "extension<arrow.json>"
_PLAIN = ("string", "large_string", "int", "uint", "float", "double", "bool", "null")
# A column of these becomes a wider type, or text, when it is read. Arrow can cast that back.
_RESTORABLE = ("int", "uint", "float", "double", "bool", "timestamp", "date", "decimal")


def table_of(kind: str, schema: Any, batches: Iterable[Any], *, typed: bool) -> Table:
    """Dates, decimals and the like become text, unless the table is to be `typed`."""
    if len(set(schema.names)) < len(schema.names):
        raise UsageError("two columns have the same name; rename one")
    binary = frozenset(field.name for field in schema if any("binary" in leaf for leaf in _leaves(field.type)))
    records = _records(schema.names, batches, typed)
    types = {field.name: field.type for field in schema if _is_restorable(field.type)}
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


def _records(names: list[str], batches: Iterable[Any], typed: bool) -> Iterator[NumberedCells]:
    number = 0
    for batch in batches:
        for values in zip(*(_values(column, typed) for column in batch.columns), strict=True):
            number += 1
            yield number, dict(zip(names, values))  # noqa: B905


def _is_restorable(kind: Any) -> bool:
    is_list = str(kind).startswith(("list<", "large_list<", "fixed_size_list<"))
    return str(kind.value_type).startswith(("int", "float")) if is_list else str(kind).startswith(_RESTORABLE)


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
    elif name.startswith(("time", "date")) and not (typed and name.startswith(("timestamp", "date"))):
        column = column.cast("string")
    is_map = "map<" in name
    values: list[Any] = column.to_pylist(maps_as_pydicts="lossy") if is_map else column.to_pylist()
    if typed or (not is_map and all(leaf.startswith(_PLAIN) for leaf in _leaves(column.type))):
        return values
    return [_like_json(value) for value in values]


def _like_json(value: Any) -> Any:
    if isinstance(value, dict):
        return {str(key): _like_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_like_json(item) for item in value]
    return value if value is None or isinstance(value, str | int | float | bytes) else str(value)
