"""A run's output files: which of them are as the run left them, and what must not happen to them."""

import hashlib
import logging
import shutil
import uuid
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from promptmill import data
from promptmill.data import storage
from promptmill.data.write.reading_back import index_of, output_digest, read_output
from promptmill.errors import PromptmillError, StateError, UsageError

from .output_rows import OutputRow
from .spec import RunSpec
from .state import FileNote, State, WrittenRows
from .writing import FileWatcher

log = logging.getLogger("promptmill")


class OutputFiles(FileWatcher):
    """Making one refuses a file that the run did not write, or that has been edited, unless there is `--overwrite`.

    Files are called by their names in `RunSpec.output_paths`.
    """

    def __init__(self, spec: RunSpec, state: State, written: dict[str, WrittenRows]) -> None:
        self._spec, self._state, self.paths = spec, state, spec.output_paths
        self._sources = {name: source for source, name in spec.output_names.items()}
        self.signatures = {name: data.output_signature(path) for name, path in self.paths.items()}
        self.own: dict[str, FileNote] = {}  # the files that are as we left them
        self.digests: dict[str, str] = {}  # of those of them whose every byte we know to be ours
        notes = self._read_notes()
        self._last_notes = {name: each[-1] for name, each in notes.items()}
        for name in filter(self.signatures.get, self.paths):
            self._look_at(name, notes.get(name, []), written.get(name))
        self.lost = [name for name in self.paths.keys() & notes.keys() - self.own.keys() if notes[name][-1].size_bytes]
        self.leftovers = [note for note in self._last_notes.values() if self._is_left_over(note)]

    def rows(self) -> Iterator[OutputRow]:
        """Those of our own files."""
        for name in self.own:
            yield from read_output(self.paths[name])

    def have_answers(self) -> bool:
        """Whether our own files have a row that has not failed."""
        return any(not row.get("error") for row in self.rows())

    def reach_beyond_the_limit(self) -> bool:
        """Whether writing them again under this `--limit` would take rows out of them."""
        limit = self._spec.source.read_options.limit
        return limit is not None and any(index_of(row) >= limit for row in self.rows())

    def written_rows(self, name: str, rows: int) -> WrittenRows:
        """What a later run must know of a finished file. One that is appended to is also known by these first rows."""
        return WrittenRows(rows=rows, digest=self.digests[name] if self._spec.output.order == "finished" else None)

    def name_leftovers(self) -> None:
        """Say which files of the output folder are from inputs that this run does not have."""
        for note in self.leftovers:
            if not (self._spec.output.overwrite and self._may_remove(note)):
                advice = ", and --overwrite removes it" if self._may_remove(note) else ""
                log.warning("%s is from an input that this run does not have. It stays%s.", self._path_of(note), advice)

    def remove_leftovers(self) -> None:
        """Under `--overwrite`, remove those whose input is gone."""
        for note in filter(self._may_remove, self.leftovers if self._spec.output.overwrite else ()):
            path = self._path_of(note)
            with storage.failing_as(PromptmillError, f"cannot remove {path}"):
                storage.remove(path)
            log.info("Removed %s, since its input is gone.", path)

    def forget_other_outputs(self) -> None:
        """After a restart, nothing could make again what this state had written under another -o."""
        self._last_notes = {note.name: note for note in self.leftovers}
        self.tidy_notes()

    def tidy_notes(self) -> None:
        """Leave one note for each file."""
        self._state.replace_file_notes([*(self._last_notes | self.own).values()])

    def will_change(self, name: str, digest: str | None) -> None:
        """As `FileWatcher.will_change`."""
        # If the run dies now, either this note or the one before it describes the file.
        self._state.add_file_notes([*filter(None, [self.own.get(name)]), self._note(name, None, digest)])

    def wrote(self, name: str, size_bytes: int, digest: str) -> None:
        """As `FileWatcher.wrote`."""
        self.own[name], self.digests[name] = self._note(name, size_bytes, digest), digest
        self._state.add_file_notes([self.own[name]])

    def will_lose_lines(self, name: str) -> None:
        """Nothing shows whether someone has edited a file that was still growing, so its lines are set aside."""
        path, folder = self.paths[name], self._state.folder
        if folder and self.digests.get(name) != output_digest(path) and not self._spec.output.overwrite:
            copy = folder / f"replaced-{uuid.uuid4().hex[:8]}.jsonl"
            with self._state.writing():
                shutil.copyfile(path, copy)
            log.warning("%s has lines that this run would not write. The file as it was is now %s.", path, copy)

    def _read_notes(self) -> dict[str, list[FileNote]]:
        """The last two of each file."""
        notes: dict[str, list[FileNote]] = {}
        try:
            for note in self._state.file_notes():
                notes[note.name] = [*notes.get(note.name, [])[-1:], note]
        except StateError:
            if not self._spec.reuse.restart:
                raise
        return notes

    def _look_at(self, name: str, notes: list[FileNote], written: WrittenRows | None) -> None:
        path, signature = self.paths[name], self.signatures[name]
        assert signature
        if notes:
            last, digest = notes[-1], output_digest(path)
            was_changing = last.size_bytes is None
            known = {note.digest for note in (notes if was_changing else [last])}
            if digest in known or (last.digest is None and last.size_bytes == signature[0] and _begins(path, written)):
                # The second case is a file of an earlier release, which noted only its size.
                self.own[name], self.digests[name] = self._note(name, signature[0], digest), digest
                return
            if was_changing and last.digest is None and self._was_appending(path, last, written):
                self.own[name] = last
                return
        if not self._spec.output.overwrite:
            raise UsageError(self._why_it_is_refused(path, notes))

    def _why_it_is_refused(self, path: str, notes: list[FileNote]) -> str:
        if notes and notes[-1].place == self._state.place_of(path):
            return f"{path} has changed since this run wrote it; --overwrite replaces it"
        refusal, folder = f"{path} exists; --overwrite replaces it", self._state.folder
        if not self._last_notes:
            advice = f". If a run wrote it somewhere else, move that run's state to {folder}, which has its answers"
            return refusal + advice if folder else refusal
        digests = {note.digest for note in self._last_notes.values()}
        if output_digest(path) in digests and self._state.cache().has_answers():
            return f"{refusal}. This run wrote it under another name, so its kept answers are then reused"
        return refusal

    def _was_appending(self, path: str, note: FileNote, written: WrittenRows | None) -> bool:
        """Whether it looks like a file that a run was adding to when it was killed."""
        if written and written.digest:
            return _begins(path, written)
        if note.place != self._state.place_of(path):
            return False
        # An earlier release left such a note for any kind of file, if it died just as the file appeared.
        return data.is_url(path) or not path.endswith(".jsonl") or data.Appender.could_have_written(path)

    def _note(self, name: str, size_bytes: int | None, digest: str | None) -> FileNote:
        source = self._sources.get(name)
        place = self._state.place_of(self.paths[name])
        return FileNote(name, size_bytes, place, digest, source and self._state.place_of(source))

    def _is_left_over(self, note: FileNote) -> bool:
        if note.name in self.paths or not self._spec.output_names:
            return False
        path = self._path_of(note)
        return self._state.place_of(path) == note.place and data.output_signature(path) is not None

    def _may_remove(self, note: FileNote) -> bool:
        """Another task may have used this state for other inputs, or have written a file of the same name since."""
        if note.source is None or data.output_signature(self._state.path_at(note.source)):
            return False
        return output_digest(self._path_of(note)) == note.digest

    def _path_of(self, note: FileNote) -> str:
        return f"{str(self._spec.output.output).rstrip('/')}/{note.name}"


def _begins(path: str, written: WrittenRows | None) -> bool:
    """Whether the file begins with the rows that it had when its run last finished, as far as they are known."""
    if not (written and written.digest):
        return True
    digest = hashlib.sha256()
    with Path(path).open("rb") as file:
        for line in islice(file, written.rows):
            digest.update(line)
    return digest.hexdigest()[:32] == written.digest
