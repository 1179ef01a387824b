"""Parquet with one schema. Our keys have fixed types, and each input column gets one that fits every row."""

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import IO, Any

from promptmill.files import strict_json
from promptmill.files.layout import Layout
from promptmill.files.parquet_reader import open_parquet, small_batches
from promptmill.files.storage import require

# A shape is None (only nulls so far), the name of an Arrow type, [shape] for a list, or {name: shape}.
Shape = Any

_SHAPES: dict[str, Shape] = {
    "index": "int64",
    "prompt_tokens": "int64",
    "output_tokens": "int64",
    "probs": ["double"],
    "score": "double",
    "error": {"code": "string", "message": "string"},
}
# These have no fixed shape, so they are JSON text.
_JSON_KEYS = ("tool_calls", "parsed", "logprobs", "prompt_logprobs", "completions", "response")
_WIDE_INT = "long"  # an int64 that a double would round
_MAX_FIELDS = 256
_MAX_DEPTH = 12
_ROW_GROUP_BYTES = 16 * 2**20

# An empty cell takes as much memory as a full one, so a row group is also bounded in cells. Yet it must not be
# small, since about 1 kB for each of its columns is held until the file ends. So the cells of a wide table wait as
# two-byte indices into a dictionary. The file has their plain types.
_ROW_GROUP_CELLS = 2**25
_ROW_GROUP_ROWS = 2**15 - 1
_WIDE_COLUMNS = 256


class ParquetWriter:
    """Rows wait in `spool`, because the last of them may change the type of a column."""

    def __init__(self, stream: IO[bytes], spool: IO[bytes], columns: Sequence[str]) -> None:
        self._arrow = require("pyarrow", "parquet", "Parquet")
        self._parquet = require("pyarrow.parquet", "parquet", "Parquet")
        self._stream, self._spool = stream, spool
        self._inputs: dict[str, Shape] = dict.fromkeys(columns)

    def keep(self, old: IO[bytes], rows: int) -> int:
        file = open_parquet(old)
        for record in islice((record for batch in small_batches(file) for record in batch.to_pylist()), rows):
            self._add(record)
        return min(rows, int(file.metadata.num_rows))

    def write(self, record: dict[str, Any]) -> None:
        as_json = {key: strict_json.dumps(record[key]) for key in _JSON_KEYS if record.get(key) is not None}
        self._add(record | as_json)

    def finish(self, layout: Layout) -> None:
        shapes = {key: _SHAPES.get(key, "string") for key in layout.keys}
        if "input" in shapes:
            shapes["input"] = self._inputs or "null"
        if "embedding" in shapes:
            shapes["embedding"] = [layout.embedding_type]
        width = _width(shapes)
        is_wide, most_rows = width > _WIDE_COLUMNS, min(_ROW_GROUP_ROWS, 1 + _ROW_GROUP_CELLS // width)
        schema = self._arrow.schema(list(self._type(shapes, is_wide)))
        self._spool.seek(0)
        with self._parquet.ParquetWriter(self._stream, schema, store_schema=not is_wide) as writer:
            while rows := dict(enumerate(self._row_group(most_rows))):
                columns = self._fields(rows, len(rows), shapes, schema)
                writer.write_table(self._arrow.Table.from_arrays(columns, schema=schema))
                del columns, rows  # or two row groups would be held at once

    def _add(self, record: dict[str, Any]) -> None:
        if cells := record.get("input"):
            for name, value in cells.items():
                self._inputs[name] = _widened(self._inputs.get(name), value)
            record = record | {"input": {name: value for name, value in cells.items() if value is not None}}
        self._spool.write(f"{json.dumps(record)}\n".encode())

    def _row_group(self, most_rows: int) -> Iterator[dict[str, Any]]:
        size_bytes = 0
        for line in islice(self._spool, most_rows):
            yield json.loads(line)
            size_bytes += len(line)
            if size_bytes >= _ROW_GROUP_BYTES:
                return

    def _fields(self, objects: dict[int, Any], rows: int, shape: dict[str, Shape], fields: Iterable[Any]) -> list[Any]:
        """An array for each field of `objects`, which are by row. Only one at a time is spread over all the rows."""
        values: defaultdict[str, dict[int, Any]] = defaultdict(dict)
        for row, members in objects.items():
            for name, value in members.items():
                if value is not None:
                    values[name][row] = value
        return [
            self._array(values.pop(name, {}), rows, inner, field.type)
            for (name, inner), field in zip(shape.items(), fields, strict=True)
        ]

    def _array(self, values: dict[int, Any], rows: int, shape: Shape, kind: Any) -> Any:
        if shape and isinstance(shape, dict):
            is_null = self._arrow.array([row not in values for row in range(rows)])
            children = self._fields(values, rows, shape, kind)
            return self._arrow.StructArray.from_arrays(children, fields=list(kind), mask=is_null)
        cells: list[Any] = [None] * rows
        for row, value in values.items():
            cells[row] = _fitted(value, shape)
        if self._arrow.types.is_dictionary(kind):
            return self._arrow.array(cells, kind.value_type).dictionary_encode().cast(kind)
        return self._arrow.array(cells, kind)

    def _type(self, shape: Shape, as_dictionary: bool = False) -> Any:
        if isinstance(shape, list):
            return self._arrow.list_(self._type(shape[0]))
        if shape and isinstance(shape, dict):
            fields = [(strict_json.as_text(name), self._type(inner, as_dictionary)) for name, inner in shape.items()]
            return self._arrow.struct(fields)
        plain = self._arrow.type_for_alias("int64" if shape == _WIDE_INT else shape or "string")
        return self._arrow.dictionary(self._arrow.int16(), plain) if as_dictionary else plain


def _width(shape: Shape) -> int:
    """How many columns it has in the file."""
    if isinstance(shape, list):
        return _width(shape[0])
    return sum(map(_width, shape.values())) if shape and isinstance(shape, dict) else 1


def _widened(shape: Shape, value: Any, depth: int = 0) -> Shape:
    """The shape that holds `value` and all that `shape` held. Text holds anything."""
    if value is None or shape == "string":
        return shape
    if depth > _MAX_DEPTH:
        return "string"
    if isinstance(value, dict) and isinstance(shape, dict | None):
        fields = shape or {}
        for name, item in value.items():
            fields[name] = _widened(fields.get(name), item, depth + 1)
        return fields if len(fields) <= _MAX_FIELDS else "string"
    if isinstance(value, list) and isinstance(shape, list | None):
        inner = shape[0] if shape else None
        for item in value:
            inner = _widened(inner, item, depth + 1)
        return [inner]
    own = _simple_type(value)
    if shape is None or shape == own:
        return own
    for wider in ("double", _WIDE_INT):
        if (shape, own) in (("int64", wider), (wider, "int64")):
            return wider
    return "string"


def _simple_type(value: Any) -> str:
    if type(value) is int and -(2**63) <= value < 2**63:
        return "int64" if abs(value) <= 2**53 else _WIDE_INT
    return {bool: "bool", float: "double"}.get(type(value), "string")


def _fitted(value: Any, shape: Shape) -> Any:
    if value is None or shape == "null":
        return None
    if shape == "string" or not shape:  # Parquet has no struct without fields, so `{}` is text too
        return strict_json.as_text(value)
    if isinstance(shape, dict):
        return {strict_json.as_text(name): _fitted(item, shape[name]) for name, item in value.items()}
    return [_fitted(item, shape[0]) for item in value] if isinstance(shape, list) else value
