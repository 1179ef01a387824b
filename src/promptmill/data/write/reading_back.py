"""Reading an output file that we wrote. Unlike an input, it needs no guesses."""

import hashlib
import json
from collections.abc import Iterator
from typing import IO, Any

from promptmill.data import formulas, storage
from promptmill.data.read.arrow_values import rows_of
from promptmill.data.read.parquet import open_parquet, small_batches
from promptmill.data.write.paths import output_format
from promptmill.data.write.text_formats import written_cells
from promptmill.errors import UsageError


def digest_of_stream(stream: IO[bytes]) -> str:
    """The digest by which an output file is known."""
    digest = hashlib.sha256()
    while block := stream.read(2**20):
        digest.update(block)
    return digest.hexdigest()[:32]


def output_digest(path: str) -> str:
    """Of the file's bytes as they are stored."""
    with storage.failing_as(UsageError, f"cannot read {path}"), storage.open_stored(path) as stream:
        return digest_of_stream(stream)


def read_output(path: str, *, only_for_errors: bool = False) -> Iterator[dict[str, Any]]:
    """The file's rows. In CSV, each cell but `error` is text, or None if it is empty.

    With `only_for_errors`, rows that have no error are left out where that saves parsing them.
    """
    format = output_format(path)
    with storage.failing_as(UsageError, f"cannot read {path}"):
        if format == "parquet":
            with storage.open_stored(path) as stream:
                for batch in small_batches(open_parquet(stream)):
                    yield from rows_of(batch, typed=True)
            return
        with storage.open_bytes(path) as stream:
            if format == "jsonl":
                yield from _json_rows(stream, only_for_errors)
            else:
                yield from _csv_rows(stream, "\t" if format == "tsv" else ",")


def index_of(row: dict[str, Any]) -> int:
    """The position in the input from which an output row came. An OpenAI batch line has it in its id."""
    return int(row["index"] if "index" in row else row["id"].removeprefix("batch_req_"))


def _json_rows(stream: IO[bytes], only_for_errors: bool) -> Iterator[dict[str, Any]]:
    for number, line in enumerate(stream, 1):
        # An OpenAI batch line that was refused has a status in place of an error.
        if only_for_errors and line.endswith(b'"error": null}\n') and line.startswith(b'{"index"'):
            continue
        try:
            yield json.loads(line)
        except ValueError:
            # A run that was killed while it appended may have left half a line.
            if line.endswith(b"\n") and line.strip():
                raise ValueError(f"line {number:,} is not JSON") from None


def _csv_rows(stream: IO[bytes], delimiter: str) -> Iterator[dict[str, Any]]:
    for cells in written_cells(stream, delimiter):
        row: dict[str, Any] = {formulas.unguard(name): formulas.unguard(cell) or None for name, cell in cells.items()}
        error = {"code": row.pop("error.code", None), "message": row.pop("error.message", None)}
        yield row | {"error": error if error["code"] else None}
