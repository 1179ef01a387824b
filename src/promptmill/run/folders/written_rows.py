"""The rows of finished output files, as the result of `map` reads them."""

from collections.abc import Iterator
from itertools import islice

from promptmill import data
from promptmill.data.write.reading_back import index_of, read_output

from ..output_rows import OutputRow
from .progress import FileTotals

_PAGE_ROWS = 512


class WrittenRows:
    """A `RowSource`. The files are read only if the rows are asked for.

    Each input that could not be read is one failed row at the end, which no file has.
    """

    def __init__(self, paths: list[str], totals: FileTotals, faults: list[str]) -> None:
        self._paths, self._faults = paths, faults
        self.rows, self.failed, self.dropped = totals.rows + len(faults), totals.failed + len(faults), totals.dropped
        self.layout = data.Layout(flat=data.Flat(is_returned=True))

    def in_input_order(self, *, only_failed: bool = False) -> Iterator[list[OutputRow]]:
        """As `RowSource.in_input_order`."""
        for path in self._paths:
            records = (_as_record(row) for row in read_output(path) if row.get("error") or not only_failed)
            while page := list(islice(records, _PAGE_ROWS)):
                yield page
        yield [{"index": None, "error": {"code": "invalid_request", "message": fault}} for fault in self._faults]


def _as_record(row: OutputRow) -> OutputRow:
    columns = {name: value for name, value in row.items() if name not in ("index", "error")}
    return {"index": index_of(row), "input": columns, "error": row.get("error")}
