"""What `map` returns."""

import importlib.util
from collections.abc import Iterator
from itertools import chain, islice
from typing import Any

from promptmill import data
from promptmill.data.columns import UNNAMED_LABELS
from promptmill.data.storage import require
from promptmill.data.write.readable import readable_row
from promptmill.errors import UsageError

from .row_store import RowSource

_SHOWN_ROWS, _SHOWN_CHARS = 3, 300


class MapResult:
    """The rows that `map` returns, which iterate as dicts in input order.

    Each has `index`, the input's columns, the results and `error`. They are read from the disk each time. The result
    has a `len()`, and can be the input of another `map` or of `polars.DataFrame`.

    Its attribute `dropped` is how many of the input's rows gave no row. `reused` is how many answers had been kept, and
    were not asked for again.
    """

    def __init__(self, store: RowSource, reused: int, labels: Any = None, *, is_sample: bool = False) -> None:
        self._is_sample = is_sample
        self._store, self._layout, self._labels = store, store.layout, labels
        self.dropped = store.dropped
        """How many of the input's rows gave no row."""
        self.reused = reused
        """How many answers had been kept, and were not asked for again."""

    def __iter__(self) -> Iterator[dict[str, Any]]:
        # A generator keeps the result alive, and with it the files that have its rows.
        yield from map(self._layout.fill, chain.from_iterable(self._store.in_input_order()))

    def __len__(self) -> int:
        return self._store.rows

    def __repr__(self) -> str:
        counts = f"{len(self):,} rows, {self._store.failed:,} failed, {self.dropped:,} dropped"
        head = f"MapResult({counts}, {self.reused:,} answers reused)"
        if self._is_sample:
            flat = self._layout.flat
            assert flat
            return "\n\n".join([head, *(readable_row(row, {*flat.inputs} - {*flat.results}) for row in self)])
        shown = [repr(row) for row in islice(self, _SHOWN_ROWS)]
        lines = [text if len(text) <= _SHOWN_CHARS else f"{text[:_SHOWN_CHARS]}..." for text in shown]
        return "\n  ".join([head, *lines, *["..."] * (len(self) > _SHOWN_ROWS)])

    @property
    def failed(self) -> list[dict[str, Any]]:
        """The rows that have an `error`, which is a dict with `code` and `message`."""
        return [self._layout.fill(record) for page in self._store.in_input_order(only_failed=True) for record in page]

    def to_arrow(self) -> Any:
        """Return the rows as a `pyarrow.Table`, with the types of a Parquet output. It needs the `parquet` extra."""
        return data.to_arrow(chain.from_iterable(self._store.in_input_order()), self._layout)

    def to_pandas(self) -> Any:
        """Return the rows as a `pandas.DataFrame`. It needs pandas and the `parquet` extra.

        If the input was a frame or a series, each row has the label of its input row, so columns can be assigned back.
        """
        require("pyarrow", "parquet", "to_pandas")
        if not importlib.util.find_spec("pandas"):
            raise UsageError("to_pandas needs pandas: pip install pandas")
        frame = self.to_arrow().to_pandas()
        if self._labels is None:
            return frame
        labels = self._labels.take(frame["index"])
        # pandas refuses to group or merge by a name that both a column and the labels have.
        frame.index = labels.set_names([None if name in frame else name for name in labels.names])
        return frame.drop(columns=[name for name in frame if name.startswith(UNNAMED_LABELS)])

    def _labels_of_rows(self) -> Any:
        """For a `map` that has this result as its input."""
        return None if self._labels is None else self._labels.take([row["index"] for row in self])

    def __arrow_c_stream__(self, requested_schema: object = None) -> object:
        """Arrow's interface, by which polars, DuckDB and others take the result."""
        return self.to_arrow().__arrow_c_stream__(requested_schema)
