"""Parquet, a few rows at a time."""

from collections.abc import Iterator
from typing import IO, Any

from promptmill.data.read.arrow_values import table_of
from promptmill.data.read.read_options import ReadOptions
from promptmill.data.read.table import Table
from promptmill.data.storage import require

_BATCH_BYTES = 2**20
_BATCH_ROWS = 64  # few enough that large rows after small ones are no great surprise


def read_parquet(stream: IO[bytes], options: ReadOptions) -> Table:
    """The file's rows. One that is all nulls is a row too, so that the output lines up with the input."""
    file = open_parquet(stream)
    return table_of("Parquet", file.schema_arrow, small_batches(file), typed=options.typed)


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
