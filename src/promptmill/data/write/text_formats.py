"""The writers of the text formats. Each takes records whose keys a `Layout` has filled."""

import csv
import io
import json
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import IO, Any, Protocol

from promptmill.data import formulas, strict_json
from promptmill.data.read.text import csv_reader
from promptmill.data.write.layout import Layout


class Writer(Protocol):
    def write(self, record: dict[str, Any]) -> None: ...

    def finish(self, layout: Layout) -> None: ...


class JsonLinesWriter:
    def __init__(self, stream: IO[bytes]) -> None:
        self._stream = stream

    def keep(self, old: IO[bytes], rows: int) -> int:
        count = 0
        for line in islice(filter(bytes.strip, old), rows):
            self._stream.write(line if line.endswith(b"\n") else line + b"\n")
            count += 1
        return count

    def write(self, record: dict[str, Any]) -> None:
        self._stream.write(strict_json.dump_line(record))

    def finish(self, layout: Layout) -> None:
        pass


def written_cells(stream: IO[bytes], delimiter: str) -> Iterator[dict[str, str]]:
    """The rows of a file that `CsvWriter` wrote, with their cells as they stand there."""
    rows = filter(None, csv_reader(io.TextIOWrapper(stream, "utf-8-sig", newline=""), delimiter))
    header: list[str] = next(rows, [])
    return (dict(zip(header, cells, strict=False)) for cells in rows)


class CsvWriter:
    """Rows wait in `spool`, because the last of them may bring a column that the header must have."""

    def __init__(
        self, stream: IO[bytes], spool: IO[bytes], columns: Sequence[str], delimiter: str, layout: Layout
    ) -> None:
        self._stream, self._spool, self._delimiter = stream, spool, delimiter
        # These are the columns that rows may add to: all of a flat row's, and otherwise the input's.
        self._prefix = "" if layout.flat else "input."
        names = layout.flat_columns() if layout.flat else columns
        self._inputs = dict.fromkeys(strict_json.as_text(self._prefix + name) for name in names)

    def keep(self, old: IO[bytes], rows: int) -> int:
        count = 0
        for cells in islice(written_cells(old, self._delimiter), rows):
            self._add(cells)
            count += 1
        return count

    def write(self, record: dict[str, Any]) -> None:
        cells: dict[str, str] = {}
        for key, value in record.items():
            if isinstance(value, dict) and (key == "error" or (key == "input" and self._prefix)):
                cells |= {strict_json.as_text(f"{key}.{name}"): _cell(item) for name, item in value.items()}
            elif value is not None or not self._prefix:
                cells[strict_json.as_text(key)] = _cell(value)
        self._add(cells)

    def finish(self, layout: Layout) -> None:
        spread = {"input": list(self._inputs), "error": ["error.code", "error.message"]}
        header = [name for key in layout.keys for name in spread.get(key, [key])]
        if layout.flat:
            header = [name for name in self._inputs if name not in ("error", *spread["error"])] + spread["error"]
        text = io.TextIOWrapper(self._stream, "utf-8", newline="")
        writer = csv.DictWriter(text, header, delimiter=self._delimiter, extrasaction="ignore")
        writer.writerow({name: formulas.guard(name) for name in header})
        self._spool.seek(0)
        writer.writerows(map(json.loads, self._spool))
        text.detach()

    def _add(self, cells: dict[str, str]) -> None:
        self._inputs |= {name: None for name in cells if name.startswith(self._prefix)}
        self._spool.write(strict_json.dump_line(cells))


def _cell(value: Any) -> str:
    return "" if value is None or value != value else formulas.guard(strict_json.as_text(value))
