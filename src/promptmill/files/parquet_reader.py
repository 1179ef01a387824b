"""Parquet, a few rows at a time. Dates, decimals and the like become text."""

from collections.abc import Iterator
from typing import IO, Any

from promptmill.errors import UsageError
from promptmill.files.records import NumberedCells, Table
from promptmill.files.storage import require

_BATCH_BYTES = 2**20
_BATCH_ROWS = 64  # few enough that large rows after small ones are no great surprise


def read_parquet(stream: IO[bytes], *, skip_null_rows: bool) -> Table:
    """The file's rows. One that is all nulls is a row too, so that the output lines up with the input."""
    file = open_parquet(stream)
    schema = file.schema_arrow
    if len(set(schema.names)) < len(schema.names):
        raise UsageError("two columns have the same name; rename one")
    binary = frozenset(field.name for field in schema if any("binary" in leaf for leaf in _leaves(field.type)))
    records = _records(file, skip_null_rows)
    return Table("Parquet", records, "row", columns=schema.names, binary_columns=binary, pads_with_null=True)


def open_parquet(stream: IO[bytes]) -> Any:
    """A `ParquetFile` that reads a page at a time, and not a whole row group."""
    parquet = require("pyarrow.parquet", "parquet", "Parquet")
    return parquet.ParquetFile(stream, buffer_size=2**20, pre_buffer=False)


def small_batches(file: Any) -> Iterator[Any]:
    """A file's record batches, each sized by the one before. Its metadata hides how large repeated values are."""
    for batch in file.iter_batches(1, use_threads=False):
        fitting = _BATCH_BYTES * batch.num_rows // max(1, batch.get_total_buffer_size())
        file.reader.set_batch_size(max(1, min(fitting, 2 * batch.num_rows, _BATCH_ROWS)))
        yield batch


def _records(file: Any, skip_null_rows: bool) -> Iterator[NumberedCells]:
    number, names = 0, file.schema_arrow.names
    for batch in small_batches(file):
        for values in zip(*map(_values, batch.columns), strict=True):
            number += 1
            if not skip_null_rows or values.count(None) < len(names):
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
