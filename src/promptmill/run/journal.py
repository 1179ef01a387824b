"""The rows that a run has finished, in its state folder, where `show` reads them without waiting for the run.

The run appends each row to one file, and its place there to an index. A small note, which is replaced whole, names the
two and says how many rows they have. Once the output is written, a note with the output's tally replaces all three.
None of this is a record: the next try makes the rows again from the kept answers.
No lock is needed, so this also works over NFS.
"""

import fcntl
import json
import struct
import threading
import time
import uuid
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, Literal, TypeVar

from pydantic import BaseModel

from promptmill import data
from promptmill.errors import StateError

from .tally import Tally

UNFINISHED_NOTE, OUTPUT_NOTE = "finished-rows.json", "output-tally.json"
_FILES = "finished-rows-*"
# The index has these for each row: its position, whether it has failed, its offset and its size.
ENTRY = struct.Struct("<q?qq")
_POLL_S = 0.1
# On a slow disk, the next note waits many times as long as the last one took.
_PAUSE_A_NOTE, _LONGEST_PAUSE_S = 20, 1.0


class OutputNote(BaseModel):
    """Of a finished output."""

    signatures: list[tuple[int, ...]]  # of its files, sorted. The note holds only for as long as they do.
    flat_inputs: list[str] | None  # the columns of flat rows that came from the input
    tally: Tally | None


class UnfinishedNote(BaseModel):
    """Of a run that has not written its output."""

    files: str  # the name of the rows and of the index, without its suffix
    output: str  # its place, as seen from the state folder
    rows: int = 0
    kept_rows: dict[str, int] = {}  # by the output file's name: the first rows, which are only there
    input_rows_read: int = 0
    input_rows_finished: int = 0
    flags: list[str] = []
    flat: dict[Literal["inputs", "results"], tuple[str, ...]] | None = None
    is_returned: bool = False
    tally: Tally | None = None  # with the kept rows; None if theirs is not known

    @property
    def layout(self) -> data.Layout:
        """That of the output, as far as it is known."""
        flat = self.flat and data.Flat(self.flat["inputs"], self.flat["results"], self.is_returned)
        return data.Layout(flat=flat or None).widened(self.flags)


Note = TypeVar("Note", OutputNote, UnfinishedNote)


def read_note(path: Path, kind: type[Note]) -> Note | None:
    """None if there is none. Raises a ValueError if it is damaged."""
    try:
        return kind.model_validate(json.loads(path.read_bytes()))
    except (FileNotFoundError, NotADirectoryError):
        return None


def read_output_note(folder: Path, paths: Iterable[str]) -> OutputNote | None:
    """The note, if it is about these files as they are now. Whoever gets none can read the files."""
    with suppress(ValueError, OSError):
        note = read_note(folder / OUTPUT_NOTE, OutputNote)
        if note and note.signatures == _signatures(paths):
            return note
    return None


def flat_inputs(layout: data.Layout) -> list[str] | None:
    """The columns of flat rows that hold the input's cells, by their names in the output."""
    if layout.flat is None:
        return None
    return [name for name, origin in layout.flat_columns().items() if origin is not None]


def is_being_written(index: IO[bytes]) -> bool:
    """A run locks its index before any note names it, so asking never keeps a run from its lock."""
    try:
        fcntl.flock(index, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    return False


class Journal:
    """The writer's side. No reader sees a row before `publish`, so a try that is refused changes nothing."""

    def __init__(self, folder: Path, output: str, paths: dict[str, str], kept_rows: dict[str, int]) -> None:
        self._folder, self._paths = folder, paths
        self._note = UnfinishedNote(files=_FILES.replace("*", uuid.uuid4().hex[:8]), output=output, kept_rows=kept_rows)
        self._note.tally = self._tally_of_kept_rows() if kept_rows else Tally()
        self.rows_file = (folder / f"{self._note.files}.rows").open("w+b", 0)  # The store writes and closes it.
        self._index = (folder / f"{self._note.files}.index").open("wb")
        fcntl.flock(self._index, fcntl.LOCK_EX)
        self._changing, self._closed = threading.Lock(), threading.Event()
        self._publisher: threading.Thread | None = None
        self._published: tuple[int, int, int] | None = None

    def add(self, entries: Sequence[tuple[int, bool, int, int]], records: Sequence[dict[str, Any]]) -> None:
        """Call this once the records are in `rows_file`."""
        with self._changing:
            if self._index.closed:
                return
            self._index.write(b"".join(ENTRY.pack(*entry) for entry in entries))
            self._index.flush()
            self._note.rows += len(entries)
            if self._note.tally:
                self._note.tally.add(records)

    def publish(self, look: Callable[[], tuple[data.Layout, int, int]]) -> None:
        """Keep the note up to date until `close`. `look` adds any rows that wait, and says how far the run is."""
        self._publisher = threading.Thread(target=self._keep_publishing, args=[look], name="promptmill-journal")
        self._publisher.daemon = True
        self._publisher.start()

    def finish(self, layout: data.Layout, *, keeps_tally: bool) -> None:
        """The output is written, and has all these rows."""
        self.close()
        tally = self._note.tally if keeps_tally else None
        note = OutputNote(signatures=_signatures(self._paths.values()), flat_inputs=flat_inputs(layout), tally=tally)
        with suppress(OSError):
            _replace(self._folder / OUTPUT_NOTE, json.dumps(note.model_dump()))
        discard_journals(self._folder)

    def close(self) -> None:
        """What was published stays, for a look at a run that has stopped."""
        self._closed.set()
        if self._publisher:
            self._publisher.join()
        with self._changing, suppress(OSError):
            self._index.close()
        if self._published is None:
            for path in self._folder.glob(f"{self._note.files}.*"):
                path.unlink()

    def _tally_of_kept_rows(self) -> Tally | None:
        note = read_output_note(self._folder, self._paths.values())
        is_of_them = note and note.tally and note.tally.rows == sum(self._note.kept_rows.values())
        return note.tally if note and is_of_them else None

    def _keep_publishing(self, look: Callable[[], tuple[data.Layout, int, int]]) -> None:
        is_last, pause_s = False, 0.0
        while not is_last:
            is_last = self._closed.wait(max(_POLL_S, pause_s))
            # A full disk also reaches the run itself, which says so.
            with suppress(OSError, StateError):
                progress, started = look(), time.monotonic()
                self._write_note(*progress)
                pause_s = min(_PAUSE_A_NOTE * (time.monotonic() - started), _LONGEST_PAUSE_S)

    def _write_note(self, layout: data.Layout, rows_read: int, rows_finished: int) -> None:
        note, flat = self._note, layout.flat
        with self._changing:
            progress = note.rows, rows_read, rows_finished
            if not note.rows or progress == self._published:
                return
            note.input_rows_read, note.input_rows_finished, note.flags = rows_read, rows_finished, layout.flags
            if flat:
                note.flat, note.is_returned = {"inputs": flat.inputs, "results": flat.results}, flat.is_returned
            text = json.dumps(note.model_dump())
        _replace(self._folder / UNFINISHED_NOTE, text)
        if self._published is None:
            for path in self._folder.glob(_FILES):
                if path.stem != note.files:
                    path.unlink()
        self._published = progress


def discard_journals(folder: Path) -> None:
    """The note goes first, so that it never names a file that is gone."""
    for path in [folder / UNFINISHED_NOTE, *folder.glob(_FILES)]:
        path.unlink(missing_ok=True)


def _signatures(paths: Iterable[str]) -> list[tuple[int, ...]]:
    return sorted(data.output_signature(path) or () for path in paths)


def _replace(path: Path, text: str) -> None:
    """This does not wait for the disk, which the answers need."""
    draft = path.with_name(f".{path.name}.partial")
    try:
        draft.write_text(text)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
