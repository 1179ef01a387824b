"""`show`: the rows of an output that have finished, with their sum."""

import os
from collections.abc import Iterator
from itertools import islice
from typing import Any

from promptmill import data
from promptmill.data.read.paths import identity
from promptmill.data.write.batch_answers import as_answer
from promptmill.data.write.readable import readable_row
from promptmill.errors import UsageError
from promptmill.run.folders.progress import FileTotals
from promptmill.run.writing import Writer
from promptmill.terminal_text import counted, escape_controls

from .outputs import Output, Place
from .row_forms import as_record

_SHOWN_ROWS = 20
_TALLIED_ROWS, _TALLIED_FILES = 100_000, 100


def show(
    output: Place, *, limit: int | None = None, failed: bool = False, state: Place | None = None
) -> "FinishedRows":
    """Return the rows of a run's or a `map`'s output that have finished, also while it runs or after it was killed.

    Printing the result gives the text of `promptmill show`. `failed` takes only the rows that have an error, and
    `limit` only the first few. Give `state` if the run had one.
    """
    if limit is not None and (type(limit) is not int or limit < 0):
        raise UsageError(f"limit must be a whole number of rows, 0 or more, and not {limit!r}")
    return FinishedRows(Output(output, state), limit, only_failed=failed)


class FinishedRows:
    """What `show` returns. It iterates as dicts, which are the rows as a JSON Lines output has them.

    The counts are of all the rows that had finished when `show` was called, whatever its `limit` and `failed`.
    """

    def __init__(self, output: Output, limit: int | None, *, only_failed: bool) -> None:
        self._output, self._limit, self._only_failed = output, limit, only_failed

    @property
    def status(self) -> str:
        """One of `running`, `stopped` and `finished`, or `empty` if there is neither a row nor an output file.

        A folder that is filled a file at a time is `unfinished` until it has every file.
        """
        return self._output.status or "empty"

    @property
    def done(self) -> int:
        """How many rows have no error."""
        return (self._large_folder or self._output.tally).rows - self.failed

    @property
    def failed(self) -> int:
        """How many rows have an error."""
        return (self._large_folder or self._output.tally).failed

    @property
    def _large_folder(self) -> FileTotals | None:
        """Its own counts, where reading every row for a tally would take long."""
        totals = self._output.folder and self._output.folder.finished
        return totals if totals and (totals.rows > _TALLIED_ROWS or totals.files > _TALLIED_FILES) else None

    @property
    def causes(self) -> dict[str, int]:
        """How many rows have failed for each cause, with the commonest first."""
        return dict(self._output.tally.causes.most_common())

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return islice(self._output.failed_rows() if self._only_failed else self._output.rows(), self._limit)

    def __repr__(self) -> str:
        return "\n\n".join(self.paragraphs())

    def write(self, path: Place, *, overwrite: bool = False) -> int:
        """Write the rows to a file, in the format that its name calls for. Returns how many there were."""
        path, output = os.fspath(path), self._output
        if identity(path) in map(identity, [output.path, *output.files]):
            raise UsageError(f"{path} is the output that is being shown; give -o another name")
        if data.is_output_folder(path):
            raise UsageError(f"{path} is a folder; give -o a file's name")
        data.check_output(path, [])
        if not overwrite and data.output_signature(path):
            raise UsageError(f"{path} exists; --overwrite replaces it")
        layout = output.layout
        writer = Writer(lambda: ([as_record(row, layout)] for row in self), {"": path}, layout)
        writer.write()
        return writer.rows.get("", 0)

    def paragraphs(self) -> Iterator[str]:
        """Yield the text of `promptmill show`: the summary, and then each row, or the first 20 without a `limit`."""
        yield self.summary
        output, limit = self._output, _SHOWN_ROWS if self._limit is None else self._limit
        for row in islice(self, limit):
            yield readable_row(as_answer(row), (output.flat_inputs or ()) if output.layout.flat else None)
        rows = self.failed if self._only_failed else self.done + self.failed
        if rows > limit > 0:
            yield f"That is {limit:,} of {counted(rows, 'row')}. --limit shows more."

    @property
    def summary(self) -> str:
        """The text that leads: the counts, the failures by cause, and the spread of the answers."""
        counts = f"{counted(self.done, 'row')} done, {self.failed:,} failed."
        return f"{progress_of(self._output)}\n{counts if self._large_folder else self._output.tally.in_words()}"


def progress_of(output: Output) -> str:
    """A sentence on how far the output's run has come."""
    path, note = escape_controls(output.path), output.unfinished
    if folder := output.folder:
        causes = [f"Not readable: {escape_controls(cause)}" for cause in folder.unreadable]
        return "\n".join([f"{path} has {folder.finished.files:,} of {counted(folder.files, 'file')}.", *causes])
    if note is None:
        if output.files:
            return f"{path} is written."
        if output.was_written:
            return f"{path} was written, and has been moved or removed. The same command writes it again."
        return f"{path} is not written, and its state lists no row yet."
    progress = f"{note.input_rows_finished:,} of the {counted(note.input_rows_read, 'input row')} that it has read"
    if output.status == "running":
        return f"The run of {path} goes on, and has finished {progress}."
    return f"The run of {path} has stopped after {progress}. The same command resumes it."
