"""The rows that an output has so far: in its files, or in the journal of a run that has not written them."""

import logging
import os
import weakref
from collections.abc import Iterator
from functools import cached_property
from itertools import chain, islice
from pathlib import Path
from typing import IO, Literal

import numpy as np

from promptmill import data
from promptmill.data import storage
from promptmill.data.plain import unpack_plain
from promptmill.data.write.batch_answers import as_answer
from promptmill.data.write.paths import output_format
from promptmill.data.write.reading_back import index_of, read_output
from promptmill.errors import StateError, UsageError
from promptmill.run import journal
from promptmill.run.folders.progress import progress_of_folder
from promptmill.run.spec import OutputSpec
from promptmill.run.state import FORMAT, MANIFEST, State
from promptmill.run.tally import Tally

from .row_forms import Row, as_record, layout_of, restored

log = logging.getLogger("promptmill")

Status = Literal["running", "stopped", "unfinished", "finished"]
Place = str | os.PathLike[str]

_SUFFIXES = (".jsonl", ".csv", ".tsv", ".parquet", ".pq")
_ENTRY = np.dtype([("position", "<i8"), ("failed", "?"), ("offset", "<i8"), ("size", "<i8")])
_TALLIED_ROWS = 512


class Output:
    """Rows that finish after it is made are not among its own."""

    def __init__(self, path: Place, state: Place | None = None) -> None:
        self.path = os.fspath(path)
        self.state = State(OutputSpec(output=self.path, state=Path(state) if state else None).state_folder)
        folder = self.state.folder
        if state and not Path(state).is_dir():
            raise UsageError(f"there is no folder {state}")
        if not data.is_url(self.path) and Path(self.path, MANIFEST).exists():
            raise UsageError(f"{self.path} is a run's state: name its output, and give this folder as --state")
        # The journal is looked for first, since a run removes it only after it has written the files.
        self._journal = _open_journal(self.state, self.path)
        self.files = _files_of(self.path)
        self._note = journal.read_output_note(folder, self.files) if folder and self.files else None
        names = (file.removeprefix(f"{self.path.rstrip('/')}/") for file in self.files)
        self.folder = progress_of_folder(self.path, names) if data.is_output_folder(self.path) else None
        if self.folder:
            self._journal = None  # It is that of a trial which stopped before the tasks began.
        self.was_written = False  # as the state remembers it, whether or not the files are still there
        self._check_the_state(has_rows=bool(self._journal or self.files or self.folder))

    def _check_the_state(self, *, has_rows: bool) -> None:
        folder = self.state.folder
        if not (has_rows or (folder and folder.is_dir())):
            raise UsageError(f"there is no output {self.path}, and no run has begun it")
        try:
            manifest = self.state.read_manifest()
        except StateError as error:
            if not has_rows:
                raise
            log.warning("%s. The rows can still be read.", error.message)
            return
        if manifest and manifest["format"] < FORMAT and not has_rows:
            raise UsageError(f"an earlier release began {self.path}. Its rows can be shown once the run is resumed")
        self.was_written = bool(manifest and manifest.get("written"))

    @property
    def unfinished(self) -> journal.UnfinishedNote | None:
        """How far the run has come, if it has rows that it has not written."""
        return self._journal.note if self._journal else None

    @property
    def status(self) -> Status | None:
        """None if there is neither a row nor a file."""
        if self._journal:
            return "running" if self._journal.is_being_written else "stopped"
        if self.folder and self.folder.finished.files < self.folder.files:
            return "unfinished"  # No task can tell whether the others are running.
        return "finished" if self.files else None

    @cached_property
    def layout(self) -> data.Layout:
        """That of the rows."""
        return layout_of(next(self.rows(), {}))

    @cached_property
    def flat_inputs(self) -> list[str] | None:
        """The columns that came from the input, if the rows are flat and the state still knows."""
        if self.unfinished:
            return journal.flat_inputs(self.unfinished.layout)
        return self._note.flat_inputs if self._note else None

    @cached_property
    def tally(self) -> Tally:
        """The run's own, or else one for which every row is read."""
        if self._known_tally:
            return self._known_tally
        tally, records = Tally(), (as_record(as_answer(row), self.layout, self.flat_inputs) for row in self.rows())
        while some := list(islice(records, _TALLIED_ROWS)):
            tally.add(some)
        return tally

    def rows(self) -> Iterator[Row]:
        """In the files' order, and then in the input's."""
        return chain(self._written_rows(), self._journal.rows() if self._journal else ())

    def failed_rows(self) -> Iterator[Row]:
        """No more is read than it takes to find them."""
        written = (row for row in self._written_rows(only_for_errors=True) if as_answer(row).get("error"))
        rows = chain(written, self._journal.rows(only_failed=True) if self._journal else ())
        return islice(rows, self._known_tally.failed if self._known_tally else None)

    @property
    def _known_tally(self) -> Tally | None:
        note = self.unfinished or self._note
        return note.tally if note else None

    def _written_rows(self, *, only_for_errors: bool = False) -> Iterator[Row]:
        if not self.unfinished:
            return chain.from_iterable(_rows_in(file, only_for_errors=only_for_errors) for file in self.files)
        is_folder = data.is_output_folder(self.path)
        return chain.from_iterable(
            islice(_rows_in(f"{self.path.rstrip('/')}/{name}" if is_folder else self.path), rows)
            for name, rows in self.unfinished.kept_rows.items()
        )


class _OpenJournal:
    """Its files stay readable when the run removes them."""

    def __init__(self, state: State, note: journal.UnfinishedNote, index: IO[bytes], rows: IO[bytes]) -> None:
        self._state, self.note, self._rows = state, note, rows
        self.is_being_written = journal.is_being_written(index)
        entries = index.read(note.rows * _ENTRY.itemsize)
        if len(entries) < note.rows * _ENTRY.itemsize:
            raise _damaged(state)
        self._entries = np.frombuffer(entries, _ENTRY)

    def rows(self, *, only_failed: bool = False) -> Iterator[Row]:
        entries, layout = self._entries, self.note.layout
        if only_failed and not layout.openai_batch:
            entries = entries[entries["failed"]]
        for number in np.argsort(entries["position"], kind="stable"):
            _, _, offset, size = entries[number].item()
            try:
                row = layout.fill(unpack_plain(os.pread(self._rows.fileno(), size, offset)))
            except (OSError, ValueError, LookupError, TypeError, AttributeError, MemoryError):
                raise _damaged(self._state) from None
            if not only_failed or as_answer(row)["error"]:
                yield row


def _open_journal(state: State, output: str) -> _OpenJournal | None:
    folder, missing = state.folder, None
    try:
        while folder and (note := journal.read_note(folder / journal.UNFINISHED_NOTE, journal.UnfinishedNote)):
            if note.output != state.place_of(output):
                return None
            if note.files == missing:
                raise _damaged(state)
            try:
                with (folder / f"{note.files}.index").open("rb") as index:
                    rows = (folder / f"{note.files}.rows").open("rb")
                    weakref.finalize(note, rows.close)
                    return _OpenJournal(state, note, index, rows)
            except FileNotFoundError:
                missing = note.files  # The run may have just finished, or the next one begun.
    except ValueError:
        raise _damaged(state) from None
    except OSError as error:
        raise StateError(f"cannot read {folder}: {error.strerror}") from None
    return None


def _damaged(state: State) -> StateError:
    return StateError(
        f"{state.folder} is damaged: its list of finished rows is not readable. The answers are kept apart from it, "
        "and the command that began the run makes it again"
    )


def _files_of(output: str) -> list[str]:
    if not data.is_output_folder(output):
        return [output] if data.output_signature(output) else []
    with storage.failing_as(UsageError, f"cannot read {output}"):
        if data.is_url(output):
            store, inner = storage.filesystem(output)
            names = [path.removeprefix(inner).lstrip("/") for path in store.find(inner)]
        else:
            names = [str(path.relative_to(output)) for path in Path(output).rglob("*") if path.is_file()]
    ours = [name for name in names if storage.extension(name) in _SUFFIXES and not _is_hidden_or_state(name)]
    return [f"{output.rstrip('/')}/{name}" for name in sorted(ours)]


def _is_hidden_or_state(name: str) -> bool:
    return any(part.startswith(".") or part.endswith(".state") for part in Path(name).parts)


def _rows_in(path: str, *, only_for_errors: bool = False) -> Iterator[Row]:
    is_json, layout = output_format(path) == "jsonl", None
    for number, row in enumerate(read_output(path, only_for_errors=only_for_errors), 1):
        if not _is_an_output_row(row):
            reason = f"its row {number:,} has no `index`, or an `error` of another kind"
            raise UsageError(f"{path} is not an output of promptmill: {reason}")
        layout = layout or layout_of(row)
        yield row if is_json else restored(row, layout)


def _is_an_output_row(row: Row) -> bool:
    try:
        index_of(row)
        return not row.get("error") or row["error"].keys() >= {"code", "message"}
    except (ValueError, LookupError, TypeError, AttributeError):
        return False
