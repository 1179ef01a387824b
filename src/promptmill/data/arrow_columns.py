"""The columns of an Arrow input, on their way to a Parquet output with their types and values unchanged.

Python's values cannot hold all of Arrow's, and a row leaves its binary cells behind. So a column that is more than text
or a number is copied aside as it is read, and the writer takes each row's cell from that copy.
"""

import io
import tempfile
import weakref
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import IO, Any

from promptmill.data import storage
from promptmill.errors import PromptmillError

# Python holds these exactly, so a cast gives them back.
_SIMPLE = frozenset(
    {"string", "large_string", "string_view", "bool", "float", "double", "int8", "int16", "int32", "int64"}
)


class ArrowColumns:
    """`order` has all of the input's columns that go to the output, and `types` those that keep a type.

    `hidden` are the ones that rows leave out. The batches of a table that `is_in_memory` are held and not copied.
    """

    def __init__(
        self,
        order: Sequence[str],
        types: Mapping[str, Any],
        hidden: Collection[str],
        shard: tuple[int, int] | None,
        *,
        is_in_memory: bool,
    ) -> None:
        import pyarrow

        self._arrow, self._is_in_memory = pyarrow, is_in_memory
        self.types = {name: types[name] for name in order if name in types and _parquet_holds(types[name])}
        self.hidden = [name for name in self.types if name in hidden]
        self.order = [name for name in order if name in self.types or name not in hidden]
        self.copied = pyarrow.schema([(name, kind) for name, kind in self.types.items() if str(kind) not in _SIMPLE])
        self._shard, self._shards = shard or (0, 1)
        self._rows_seen = 0
        self.first_index = 0  # what the output calls the input's first row
        self._held: list[Any] = []
        self._file: IO[bytes] | None = None
        # The batch that was last asked for, the number of its first row within the shard, and the batches after it.
        self._batch: Any = None
        self._start = 0
        self._later: Iterator[Any] = iter(())

    def add(self, position: int, batch: Any) -> None:
        """Copy a batch whose first row has this position in the input, unless an earlier reading has."""
        if position < self._rows_seen or not self.copied.names:
            return
        if position > self._rows_seen:
            self._append(self._nulls(position - self._rows_seen))
        self._append([batch.column(name) for name in self.copied.names])

    def locate(self, position: int) -> tuple[Any, int]:
        """The batch that has this row's cells, and the row's place in it. It is quick if the positions rise."""
        if position - self.first_index >= self._rows_seen:
            return self._arrow.record_batch(self._nulls(1), schema=self.copied), 0
        number = (position - self.first_index) // self._shards
        if self._batch is None or number < self._start:
            self._later, self._start = self._batches(), 0
            self._batch = next(self._later)
        while number >= self._start + self._batch.num_rows:
            self._start += self._batch.num_rows
            self._batch = next(self._later)
        return self._batch, number - self._start

    def _nulls(self, rows: int) -> list[Any]:
        """The cells of the rows that stand for damaged files, which come in no batch."""
        return [self._arrow.nulls(rows, field.type) for field in self.copied]

    def _append(self, columns: list[Any]) -> None:
        batch, position = self._arrow.record_batch(columns, schema=self.copied), self._rows_seen
        self._rows_seen += batch.num_rows
        if self._shards > 1:
            own = range((self._shard - position) % self._shards, batch.num_rows, self._shards)
            batch = self._arrow.concat_batches([batch.slice(0, 0), *(batch.slice(row, 1) for row in own)])
        if self._is_in_memory:
            self._held.append(batch)
            return
        with storage.failing_as(PromptmillError, "cannot copy the input's columns to the temporary folder"):
            if self._file is None:
                self._file = tempfile.TemporaryFile()  # noqa: SIM115
                weakref.finalize(self, self._file.close)
                self._writer = self._arrow.ipc.new_stream(self._file, self.copied)
            self._writer.write_batch(batch)

    def _batches(self) -> Iterator[Any]:
        if self._file is None:
            return iter(self._held)
        self._file.seek(0)
        batches: Iterator[Any] = iter(self._arrow.ipc.open_stream(self._file))
        return batches


class TakenCells:
    """The copied cells of some output rows, which make one row group."""

    def __init__(self, columns: ArrowColumns) -> None:
        import pyarrow

        self._arrow, self._columns = pyarrow, columns
        self._parts: list[Any] = []
        self._batch: Any = None
        self._runs: list[list[int]] = []  # of rows in that batch, each a start and a length
        self._hidden_bytes_a_row = 0
        self.hidden_bytes = 0  # about how much the cells take that the rows themselves lack

    def add(self, position: int) -> None:
        """Take the cells of the input's row at this position."""
        batch, row = self._columns.locate(position)
        if batch is not self._batch:
            self._leave_batch()
            self._batch = batch
            self._hidden_bytes_a_row = batch.select(self._columns.hidden).nbytes // batch.num_rows
        if self._runs and sum(self._runs[-1]) == row:
            self._runs[-1][1] += 1
        else:
            self._runs.append([row, 1])
        self.hidden_bytes += self._hidden_bytes_a_row

    def column(self, name: str) -> Any:
        """An array with a cell for each row that was added."""
        self._leave_batch()
        return self._arrow.concat_arrays([part.column(name) for part in self._parts])

    def _leave_batch(self) -> None:
        """This copies the rows, so that a few of them do not hold on to their whole batch."""
        if self._runs:
            self._parts.append(self._arrow.concat_batches([self._batch.slice(*run) for run in self._runs]))
            self._runs = []


def _parquet_holds(kind: Any) -> bool:
    """It has no unions or intervals, for example. Such a column is written as if it had come from JSON."""
    import pyarrow.parquet

    if str(kind) in _SIMPLE:
        return True
    try:
        pyarrow.parquet.write_table(pyarrow.table({"column": pyarrow.nulls(1, kind)}), io.BytesIO())
    except pyarrow.ArrowException:
        return False
    return True
