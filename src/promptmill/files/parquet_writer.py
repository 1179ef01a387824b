"""Parquet with one schema. Our keys have fixed types, and each input column gets one that fits every row."""

import json
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import IO, Any

from promptmill.files import strict_json
from promptmill.files.layout import Layout
from promptmill.files.storage import require

# A shape is None (only nulls so far), the name of an Arrow type, [shape] for a list, or {name: shape}.
Shape = Any

_SHAPES: dict[str, Shape] = {
    "index": "int64",
    "prompt_tokens": "int64",
    "output_tokens": "int64",
    "embedding": ["double"],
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


class ParquetWriter:
    """Rows wait in `spool`, because the last of them may change the type of a column."""

    def __init__(self, stream: IO[bytes], spool: IO[bytes], columns: Sequence[str]) -> None:
        self._arrow = require("pyarrow", "parquet", "Parquet")
        self._parquet = require("pyarrow.parquet", "parquet", "Parquet")
        self._stream, self._spool = stream, spool
        self._inputs: dict[str, Shape] = dict.fromkeys(columns)

    def keep(self, old: IO[bytes], rows: int) -> int:
        file = self._parquet.ParquetFile(old)
        for record in islice((record for batch in file.iter_batches(256) for record in batch.to_pylist()), rows):
            self._add(record)
        return min(rows, int(file.metadata.num_rows))

    def write(self, record: dict[str, Any]) -> None:
        as_json = {key: strict_json.dumps(record[key]) for key in _JSON_KEYS if record.get(key) is not None}
        self._add(record | as_json)

    def finish(self, layout: Layout) -> None:
        shapes = {key: _SHAPES.get(key, "string") for key in layout.keys}
        if "input" in shapes:
            shapes["input"] = self._inputs or "null"
        schema = self._arrow.schema([(key, self._type(shape)) for key, shape in shapes.items()])
        with self._parquet.ParquetWriter(self._stream, schema) as writer:
            for lines in self._row_groups():
                rows = [_fitted(json.loads(line), shapes) for line in lines]
                writer.write_table(self._arrow.Table.from_pylist(rows, schema))

    def _add(self, record: dict[str, Any]) -> None:
        for name, value in (record.get("input") or {}).items():
            self._inputs[name] = _widened(self._inputs.get(name), value)
        self._spool.write(f"{json.dumps(record)}\n".encode())

    def _row_groups(self) -> Iterator[list[bytes]]:
        self._spool.seek(0)
        return iter(lambda: self._spool.readlines(_ROW_GROUP_BYTES), [])

    def _type(self, shape: Shape) -> Any:
        if isinstance(shape, list):
            return self._arrow.list_(self._type(shape[0]))
        if not shape:
            return self._arrow.string()
        if isinstance(shape, dict):
            return self._arrow.struct([(strict_json.as_text(key), self._type(it)) for key, it in shape.items()])
        return self._arrow.type_for_alias("int64" if shape == _WIDE_INT else shape)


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
        fields = value if isinstance(value, dict) else {}
        return {strict_json.as_text(name): _fitted(fields.get(name), inner) for name, inner in shape.items()}
    return [_fitted(item, shape[0]) for item in value] if isinstance(shape, list) else value
