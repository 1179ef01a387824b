"""Rows that a program has: a frame, an Arrow table, a mapping of columns, or any iterable of dicts or strings."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from contextlib import contextmanager, nullcontext
from typing import Any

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

    @contextmanager
    def named_errors(self) -> Iterator[None]:
        """What the program's own iterator raises reaches the program as it is."""
        yield


def source_of(rows: Any, *, typed: bool) -> Source:
    """An iterator is read only once. `typed` is as for `table_of`."""
    # A column, such as a Series, has Arrow's interface too, but is a list of strings.
    if hasattr(rows, "__arrow_c_stream__") and (hasattr(type(rows), "columns") or hasattr(type(rows), "schema")):
        return _MemorySource(lambda: _arrow_table(rows, typed), hasattr(type(rows), "columns"))
    if isinstance(rows, Mapping):
        columns = _checked_columns(rows)
        return _MemorySource(lambda: _table(_across(columns)), True)
    if isinstance(rows, bytes) or not isinstance(rows, Iterable):
        raise UsageError(f"input: {_WANTED}, not {type(rows).__name__}")
    return _MemorySource(lambda: _table(rows), isinstance(rows, Sized) and not isinstance(rows, Iterator))


def _arrow_table(given: Any, typed: bool) -> Table:
    arrow = require("pyarrow", "parquet", f"A {type(given).__name__}")
    try:
        reader = arrow.RecordBatchReader.from_stream(given)
    except (ValueError, TypeError, OverflowError, arrow.ArrowException) as error:
        raise UsageError(f"input: Arrow cannot hold this table ({error}); give its rows as a list of dicts") from None
    # pandas adds its row labels as a column once a frame has been filtered or sorted.
    names = [name for name in reader.schema.names if not name.startswith("__index_level_")]
    schema = arrow.schema([field for field in reader.schema if field.name in names])
    parts = (batch.slice(start, _BATCH_ROWS) for batch in reader for start in range(0, batch.num_rows, _BATCH_ROWS))
    return table_of("a table", schema, (part.select(names) for part in parts), typed=typed)


def _checked_columns(given: Mapping[Any, Any]) -> Mapping[Any, Any]:
    if any(hasattr(type(each), "column_names") for each in given.values()):
        raise UsageError(f"input: this holds several tables; give one of {', '.join(map(repr, given))}")
    are_lists = all(isinstance(each, Sized) and not isinstance(each, str | bytes | Mapping) for each in given.values())
    if not are_lists or len({len(each) for each in given.values()}) > 1:
        raise UsageError("input: a dict must hold columns of one length. For a single row, give a list with it")
    return given


def _across(columns: Mapping[Any, Any]) -> Iterator[dict[Any, Any]]:
    return (dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True))


def _table(rows: Iterable[Any]) -> Table:
    return Table("rows", (_numbered(number, row) for number, row in enumerate(rows, 1)), "row")


def _numbered(number: int, row: Any) -> NumberedCells:
    row = row.as_py() if hasattr(row, "as_py") else row
    if isinstance(row, str):
        return number, {"prompt": str(row)}
    if isinstance(row, Mapping):
        return number, {str(name): value for name, value in row.items()}
    return number, f"a row is a dict or a string, not {type(row).__name__}"
