"""Rows that a program has: a frame, an Arrow table, a mapping of columns, or any iterable of dicts or strings."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from contextlib import contextmanager, nullcontext
from typing import Any

from promptmill.data.cells import MAX_DEPTH
from promptmill.data.columns import UNNAMED_LABELS
from promptmill.data.plain import is_missing
from promptmill.data.read.arrow_values import table_of
from promptmill.data.read.source import Source
from promptmill.data.read.table import NumberedCells, Table
from promptmill.data.storage import require
from promptmill.errors import UsageError

_BATCH_ROWS = 256
_WANTED = "give a path, a table, or an iterable of dicts or strings"


class _MemorySource(Source):
    def __init__(self, open_table: Callable[[], Table], can_reopen: bool) -> None:
        super().__init__("the input", lambda: nullcontext(open_table()), can_reopen)
        self.is_in_memory = can_reopen

    @contextmanager
    def named_errors(self) -> Iterator[None]:
        """What the program's own iterator raises reaches the program as it is."""
        yield


def source_of(rows: Any, *, typed: bool) -> Source:
    """An iterator is read only once. `typed` is as for `table_of`."""
    # A column, such as a Series, has Arrow's interface too, but is a list of strings.
    if hasattr(rows, "__arrow_c_stream__") and (hasattr(type(rows), "columns") or hasattr(type(rows), "schema")):
        return _MemorySource(lambda: _arrow_table(rows, typed), hasattr(type(rows), "columns"))
    if _is_unformatted_dataset(rows):
        return _MemorySource(lambda: _dataset_table(rows, typed), True)
    if isinstance(rows, Mapping):
        columns = _checked_columns(rows)
        return _MemorySource(lambda: _table(_across(columns), typed), True)
    if isinstance(rows, bytes) or not isinstance(rows, Iterable):
        raise UsageError(f"input: {_WANTED}, not {type(rows).__name__}")
    return _MemorySource(lambda: _table(rows, typed), isinstance(rows, Sized) and not isinstance(rows, Iterator))


def labels_of(rows: Any) -> Any:
    """The index of a pandas frame or series, and otherwise None."""
    return rows.index if hasattr(type(rows), "iloc") else None


def _arrow_table(given: Any, typed: bool) -> Table:
    arrow = require("pyarrow", "parquet", f"A {type(given).__name__}")
    labels = labels_of(given)
    mixed: dict[str, Iterable[Any]] = {}
    try:
        if labels is None:
            reader = arrow.RecordBatchReader.from_stream(given)
        else:
            given, mixed = _without_mixed_columns(given, arrow)
            reader = arrow.Table.from_pandas(given, preserve_index=_are_data(labels)).to_reader()
    except (ValueError, TypeError, OverflowError, arrow.ArrowException) as error:
        raise UsageError(f"input: Arrow cannot hold this table ({error}); give its rows as a list of dicts") from None
    unnamed = [name for name in reader.schema.names if name.startswith(UNNAMED_LABELS)]
    names = [name for name in reader.schema.names if labels is not None or name not in unnamed]
    schema = arrow.schema([field for field in reader.schema if field.name in names])
    parts = (batch.slice(start, _BATCH_ROWS) for batch in reader for start in range(0, batch.num_rows, _BATCH_ROWS))
    table = table_of("a table", schema, (part.select(names) for part in parts), typed=typed)
    is_range = type(labels).__name__ == "RangeIndex" and _are_data(labels)
    table.label_columns = frozenset(names[-1:] if is_range else unnamed)
    if mixed:
        table.records = _with_columns(table.records, mixed)
        table.arrow_types = {name: kind for name, kind in table.arrow_types.items() if name not in mixed}
    return table


def _without_mixed_columns(frame: Any, arrow: Any) -> tuple[Any, dict[str, Iterable[Any]]]:
    """The frame with nulls in each column that has no one type, such as numbers among texts, and those columns."""
    emptied, mixed = frame.copy(deep=False), {}
    for place, (name, column) in enumerate(frame.items()):
        try:
            if column.dtype == object:
                arrow.array(column, from_pandas=True)
        except (ValueError, TypeError, OverflowError, arrow.ArrowException):
            mixed[str(name)] = column.where(column.notna(), None)
            emptied.isetitem(place, None)
    return emptied, mixed


def _with_columns(records: Iterator[NumberedCells], columns: dict[str, Iterable[Any]]) -> Iterator[NumberedCells]:
    for (number, cells), others in zip(records, _across(columns), strict=True):
        assert isinstance(cells, dict)
        cells.update(_without_numpy(others))
        yield number, cells


def _are_data(labels: Any) -> bool:
    """Whole numbers with no name are only what a sort or a filter has left of a frame's first order."""
    return any(name is not None for name in labels.names) or labels.inferred_type not in ("integer", "empty")


def _is_unformatted_dataset(rows: Any) -> bool:
    """Whether it is a set of `datasets` that gives the rows of its Arrow table, with no transform."""
    if not (hasattr(type(rows), "with_format") and isinstance(rows, Sized) and not isinstance(rows, Mapping)):
        return False
    format = getattr(rows, "format", {})
    return format.get("type") is None and format.get("columns") == getattr(rows, "column_names", ())


def _dataset_table(dataset: Any, typed: bool) -> Table:
    """The cells are as the set decodes them. But where no function wants an image, its stored bytes are sent."""
    parts = dataset.with_format("arrow").iter(_BATCH_ROWS)
    batches = (batch for part in parts for batch in part.combine_chunks().to_batches())
    table = table_of("rows", dataset.data.schema, batches, typed=typed)
    stored, decoded = table.records, iter(dataset.remove_columns(list(table.binary_columns)))

    def records() -> Iterator[NumberedCells]:
        for number, cells in stored:
            assert isinstance(cells, dict)
            cells.update(next(decoded, {}))
            yield number, cells

    table.records = records()
    table.json_parts = {name: parse for name, parse in table.json_parts.items() if name in table.binary_columns}
    return table


def _checked_columns(given: Mapping[Any, Any]) -> Mapping[Any, Any]:
    if any(hasattr(type(each), "column_names") for each in given.values()):
        raise UsageError(f"input: this holds several tables; give one of {', '.join(map(repr, given))}")
    are_lists = all(isinstance(each, Sized) and not isinstance(each, str | bytes | Mapping) for each in given.values())
    if not are_lists or len({len(each) for each in given.values()}) > 1:
        raise UsageError("input: a dict must hold columns of one length. For a single row, give a list with it")
    return given


def _across(columns: Mapping[Any, Any]) -> Iterator[dict[Any, Any]]:
    return (dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True))


def _table(rows: Iterable[Any], typed: bool) -> Table:
    records = (_numbered(number, row, typed) for number, row in enumerate(rows, 1))
    return Table("rows", records, "row", pads_with_null=hasattr(type(rows), "column_names"))


def _numbered(number: int, row: Any, typed: bool) -> NumberedCells:
    row = row.as_py() if hasattr(row, "as_py") else row
    if isinstance(row, str):
        return number, {"prompt": str(row)}
    if isinstance(row, Mapping):
        return number, {str(name): value if typed else _without_numpy(value) for name, value in row.items()}
    if row is None or is_missing(row) or (isinstance(row, float) and math.isnan(row)):
        return number, "the value is missing"
    return number, f"a row is a dict or a string, not {type(row).__name__}"


def _without_numpy(value: Any, depth: int = 0) -> Any:
    """The rows of a frame have NumPy's arrays and numbers, and pandas' nulls, where a file has plain values."""
    if type(value) is str or depth > MAX_DEPTH:
        return value
    if isinstance(value, dict):
        return {key: _without_numpy(item, depth + 1) for key, item in value.items()}
    if isinstance(value, list):
        return [_without_numpy(item, depth + 1) for item in value]
    if hasattr(value, "tolist") and not isinstance(value, type):
        return _without_numpy(value.tolist(), depth + 1)
    return None if is_missing(value) else value
