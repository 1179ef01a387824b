"""Giving one schema to Parquet files that were written apart, so that they load as one data set.

No writer knows the other files' rows, which may have more columns or need a wider type. So each notes the shapes of its
own columns in its footer. Once all are written, the few that lack the common schema are written again.
"""

import json
from collections.abc import Sequence
from functools import reduce
from typing import IO, Any

from promptmill.data import storage
from promptmill.data.plain import plain
from promptmill.data.read.parquet import open_parquet, small_batches
from promptmill.data.write.column_shapes import SHAPES_KEY, Shape, arrow_type, fitted, merged
from promptmill.errors import PromptmillError

_ROW_GROUP_BYTES = 16 * 2**20


class OneSchema:
    """`differing` are those of these outputs that lack the common schema. Finding them reads only the footers."""

    def __init__(self, paths: Sequence[str]) -> None:
        self._arrow = storage.require("pyarrow", "parquet", "Parquet")
        paths_by_form: dict[tuple[Any, bytes], list[str]] = {}
        for path in sorted(paths):
            with storage.failing_as(PromptmillError, f"cannot read {path}"), storage.open_stored(path) as stream:
                file = open_parquet(stream)
                form = self._arrow.struct(file.schema_arrow), file.metadata.metadata[SHAPES_KEY]
            paths_by_form.setdefault(form, []).append(path)
        self._shapes = reduce(merged, (json.loads(shapes) for _, shapes in paths_by_form), {"error": None})
        self._shapes["error"] = self._shapes.pop("error")  # It is the last column of every output.
        self._kind = self._common_type([kind for kind, _ in paths_by_form], self._shapes)
        self.differing = {path for (kind, _), alike in paths_by_form.items() if kind != self._kind for path in alike}

    def rewrite(self, path: str, stream: IO[bytes]) -> None:
        """Write the rows of this file to `stream`, with the common schema."""
        parquet = storage.require("pyarrow.parquet", "parquet", "Parquet")
        with (
            storage.failing_as(PromptmillError, f"cannot write {path}"),
            storage.open_stored(path) as old,
            parquet.ParquetWriter(stream, self._arrow.schema(self._kind)) as writer,
        ):
            file = open_parquet(old)
            own_shapes = json.loads(file.metadata.metadata[SHAPES_KEY])
            group, size_bytes = [], 0
            for batch in small_batches(file):
                rows = self._converted(batch.to_struct_array(), own_shapes, self._shapes, self._kind)
                group.append(self._arrow.RecordBatch.from_struct_array(rows))
                size_bytes += rows.nbytes
                if size_bytes >= _ROW_GROUP_BYTES:
                    writer.write_table(self._arrow.Table.from_batches(group))
                    group, size_bytes = [], 0
            if group:
                writer.write_table(self._arrow.Table.from_batches(group))
            writer.add_key_value_metadata({SHAPES_KEY: json.dumps(self._shapes)})

    def _common_type(self, kinds: list[Any], shape: Shape) -> Any:
        """A type on which the files agree stays, since it may be one that an Arrow input gave."""
        if len(set(kinds)) == 1:
            return kinds[0]
        if not (shape and isinstance(shape, dict)):
            return arrow_type(shape)
        fields = [field for kind in kinds if self._arrow.types.is_struct(kind) for field in kind]
        return self._arrow.struct(
            (name, self._common_type([field.type for field in fields if field.name == name], inner))
            for name, inner in shape.items()
        )

    def _converted(self, array: Any, own_shape: Shape, shape: Shape, kind: Any) -> Any:
        if array.type == kind:
            return array
        if array.null_count == len(array):
            return self._arrow.nulls(len(array), kind)
        if not (self._arrow.types.is_struct(array.type) and self._arrow.types.is_struct(kind)):
            values = (_as_it_was(value, own_shape) for value in array.to_pylist(maps_as_pydicts="lossy"))
            return self._arrow.array([fitted(value, shape) for value in values], kind)
        children = [
            self._converted(array.field(field.name), own_shape[field.name], shape[field.name], field.type)
            if field.name in (own_shape or {})
            else self._arrow.nulls(len(array), field.type)
            for field in kind
        ]
        return self._arrow.StructArray.from_arrays(children, fields=list(kind), mask=array.is_null())


def _as_it_was(value: Any, shape: Shape) -> Any:
    """A cell as it was before it was fitted to this shape, as far as that can be told."""
    if value is None:
        return None
    if shape == {}:
        return {}
    if isinstance(shape, dict):
        return {name: _as_it_was(item, shape.get(name)) for name, item in value.items() if item is not None}
    return [_as_it_was(item, shape[0]) for item in value] if isinstance(shape, list) else plain(value)
