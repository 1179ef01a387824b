"""Parquet with one schema. Our keys have fixed types, and each input column gets one that fits every row."""

import json
import pickle
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import IO, Any

from promptmill.data import strict_json
from promptmill.data.arrow_columns import ArrowColumns, TakenCells
from promptmill.data.read.arrow_values import rows_of
from promptmill.data.read.parquet import open_parquet, small_batches
from promptmill.data.storage import require
from promptmill.data.write.column_shapes import (
    SHAPES_KEY,
    InputColumn,
    Shape,
    arrow_type,
    fitted,
    noted,
    widened,
    width_of,
)
from promptmill.data.write.layout import Layout

_SHAPES: dict[str, Shape] = {
    "index": "int64",
    "prompt_tokens": "int64",
    "output_tokens": "int64",
    "embedding": ["float32"],
    "probs": ["double"],
    "coverage": "double",
    "score": "double",
    "scores": ["double"],
    "ranks": ["int64"],
    "error": {"code": "string", "message": "string"},
}
# These have no fixed shape, so they are JSON text.
_JSON_KEYS = ("tool_calls", "parsed", "logprobs", "prompt_logprobs", "completions", "response")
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
        self._stream, self._spool, self._spooled = stream, spool, 0
        self._inputs: dict[str, Shape] = dict.fromkeys(columns)
        self._choices: Shape = None  # that of `probs`, where they are by choice
        self._columns: ArrowColumns | None = None
        self._taken: TakenCells | None = None  # for the row group that is being written

    def keep(self, old: IO[bytes], rows: int) -> int:
        file = open_parquet(old)
        for record in islice((record for batch in small_batches(file) for record in rows_of(batch)), rows):
            self._add(record)
        return min(rows, int(file.metadata.num_rows))

    def write(self, record: dict[str, Any]) -> None:
        as_json = {key: strict_json.dumps(record[key]) for key in _JSON_KEYS if record.get(key) is not None}
        self._add(record | as_json)

    def finish(self, layout: Layout) -> None:
        shapes = {key: _SHAPES.get(key, "string") for key in layout.keys}
        self._columns = layout.arrow_columns
        if "input" in shapes:
            names = dict.fromkeys([*(self._columns.order if self._columns else ()), *self._inputs])
            shapes["input"] = {name: self._shape_of(name, self._inputs.get(name)) for name in names} or "null"
        if layout.choice:
            shapes["probs"] = self._choices
        self._write_all(shapes)

    def _shape_of(self, input_name: str | None, shape: Shape) -> Shape:
        if input_name is None or not self._columns or input_name not in self._columns.types:
            return shape
        # No row has shown the cells of a hidden column, and only text is sure to hold them.
        cells = "string" if input_name in self._columns.hidden else shape
        return InputColumn(input_name, self._columns.types[input_name], cells)

    def _write_all(self, shapes: dict[str, Shape]) -> None:
        width = width_of(shapes)
        # An Arrow input has no empty cells to save on, and its types need the schema to be stored.
        is_wide = width > _WIDE_COLUMNS and not self._columns
        most_rows = min(_ROW_GROUP_ROWS, 1 + _ROW_GROUP_CELLS // width)
        schema = self._arrow.schema(arrow_type(shapes, as_dictionary=is_wide))
        self._spool.seek(0)
        with self._parquet.ParquetWriter(self._stream, schema, store_schema=not is_wide) as writer:
            while rows := dict(enumerate(self._row_group(most_rows))):
                columns = self._fields(rows, len(rows), shapes, schema)
                writer.write_table(self._arrow.Table.from_arrays(columns, schema=schema))
                del columns, rows  # or two row groups would be held at once
            writer.add_key_value_metadata({SHAPES_KEY: json.dumps(noted(shapes))})

    def _add(self, record: dict[str, Any]) -> None:
        if record.get("choice") is not None:
            self._choices = widened(self._choices, record["probs"])
        if cells := record.get("input"):
            for name, value in cells.items():
                self._inputs[name] = widened(self._inputs.get(name), value)
            record = record | {"input": {name: value for name, value in cells.items() if value is not None}}
        if record.get("embedding") is not None:
            import numpy

            # As a list, it would take several times as long to come back from the spool, once the run is over.
            record = record | {"embedding": numpy.array(record["embedding"], "float32")}
        self._spool_row(record)

    def _spool_row(self, record: dict[str, Any]) -> None:
        """Pickled, to keep dates and bytes. Nothing but this writer has the file."""
        pickle.dump(record, self._spool)
        self._spooled += 1

    def _row_group(self, most_rows: int) -> Iterator[dict[str, Any]]:
        start = self._spool.tell()
        taken = self._taken = TakenCells(self._columns) if self._columns and self._columns.copied.names else None
        for _ in range(min(most_rows, self._spooled)):
            self._spooled -= 1
            record = pickle.load(self._spool)
            if taken and "index" in record:
                taken.add(record["index"])
            yield record
            if self._spool.tell() - start + (taken.hidden_bytes if taken else 0) >= _ROW_GROUP_BYTES:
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
        if isinstance(shape, InputColumn):
            if self._taken and self._columns and shape.name in self._columns.copied.names:
                return self._taken.column(shape.name)
            return self._array(values, rows, shape.shape, arrow_type(shape.shape)).cast(kind)
        if shape and isinstance(shape, dict):
            is_null = self._arrow.array([row not in values for row in range(rows)])
            children = self._fields(values, rows, shape, kind)
            return self._arrow.StructArray.from_arrays(children, fields=list(kind), mask=is_null)
        cells: list[Any] = [None] * rows
        for row, value in values.items():
            cells[row] = fitted(value, shape)
        if self._arrow.types.is_dictionary(kind):
            return self._arrow.array(cells, kind.value_type).dictionary_encode().cast(kind)
        return self._arrow.array(cells, kind)


class FlatParquetWriter(ParquetWriter):
    """Every column gets the type that fits its values, or the one that it had in an Arrow input."""

    def __init__(self, stream: IO[bytes], spool: IO[bytes], layout: Layout) -> None:
        super().__init__(stream, spool, list(layout.flat_columns()))

    def write(self, record: dict[str, Any]) -> None:
        self._add(record)

    def finish(self, layout: Layout) -> None:
        assert layout.flat
        ours = ("index", "error") if layout.flat.is_returned else layout.keys
        shapes = self._inputs | {
            key: _SHAPES[key] for key in ours if key in _SHAPES and not (key == "probs" and layout.choice)
        }
        if columns := layout.arrow_columns:
            self._columns = columns
            kept = [name for name in columns.order if name in layout.flat.inputs or name in columns.hidden]
            sources = layout.flat_columns(list(dict.fromkeys([*kept, *layout.flat.inputs])))
            shapes = {name: self._shape_of(sources.get(name), shapes.get(name)) for name in sources | shapes}
        shapes["error"] = shapes.pop("error")
        self._write_all(shapes)

    def _add(self, record: dict[str, Any]) -> None:
        for name, value in record.items():
            self._inputs[name] = widened(self._inputs.get(name), value)
        self._spool_row({name: value for name, value in record.items() if value is not None})
