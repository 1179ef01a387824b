"""Parquet, a few rows at a time. Dates, decimals and the like become text."""

from collections.abc import Iterator
from typing import IO, Any

from promptmill.errors import UsageError
from promptmill.files.storage import require
from promptmill.files.table import NumberedCells, Table

_BATCH_ROWS = 256


def read_parquet(stream: IO[bytes]) -> Table:
    parquet = require("pyarrow.parquet", "parquet", "Parquet")
    file = parquet.ParquetFile(stream, buffer_size=2**20, pre_buffer=False)
    schema = file.schema_arrow
    if len(set(schema.names)) < len(schema.names):
        raise UsageError("two columns have the same name; rename one")
    binary = frozenset(field.name for field in schema if any("binary" in leaf for leaf in _leaves(field.type)))
    return Table("Parquet", _records(file), "row", columns=schema.names, binary_columns=binary, pads_with_null=True)


def _records(file: Any) -> Iterator[NumberedCells]:
    number = 0
    for batch in file.iter_batches(_BATCH_ROWS, use_threads=False):
        names = batch.schema.names
        for values in zip(*map(_values, batch.columns), strict=True):
            number += 1
            if values.count(None) < len(names):
                yield number, dict(zip(names, values))  # noqa: B905


def _leaves(kind: Any) -> list[str]:
    """The names of the simple types that an Arrow type is made of."""
    if kind.num_fields:
        return [leaf for at in range(kind.num_fields) for leaf in _leaves(kind.field(at).type)]
    return [str(kind)]


def _values(column: Any) -> list[Any]:
    if str(column.type).startswith(("time", "date")):
        column = column.cast("string")  # Python's own types cannot hold nanoseconds
    is_map = "map<" in str(column.type)
    values: list[Any] = column.to_pylist(maps_as_pydicts="lossy") if is_map else column.to_pylist()
    plain = ("string", "large_string", "int", "uint", "float", "double", "bool", "null")
    if not is_map and all(leaf.startswith(plain) for leaf in _leaves(column.type)):
        return values
    return [_like_json(value) for value in values]


def _like_json(value: Any) -> Any:
    if isinstance(value, dict):
        return {str(key): _like_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_like_json(item) for item in value]
    return value if value is None or isinstance(value, str | int | float | bytes) else str(value)
