"""A folder of kept answers, which several processes on several machines may use at once.

Each writer has a file of its own, and reads all of them. A later writer of the same user on the same machine takes over
a file that is free. In a cluster each container has a host name of its own, so where the files have become many, those
that nobody is writing are merged.
"""

import logging
import os
import socket
import sqlite3
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from itertools import count
from operator import attrgetter
from pathlib import Path

from filelock import BaseFileLock

from promptmill.errors import StateError
from promptmill.locks import holding, try_lock
from promptmill.protocol import limits
from promptmill.protocol.rows import FAILED
from promptmill.scratch_db import disk_advice

from .answer_file import AnswerFile, CacheEntry

log = logging.getLogger("promptmill")

_PATTERN = "answers-*.db"
_LIST_EVERY_S = 1.0
_OPEN_FILES = 64  # A process usually may have 1,024 open in all. A folder that has more files than this is merged.
_FILES_LEFT_ALONE = 8  # the largest, which would cost the most to merge


class AnswerFolder:
    """Any thread may use it. Nothing is written, not even the folder, until there is an answer to keep."""

    def __init__(self, path: Path) -> None:
        self.path = path.absolute()
        self._lock = threading.Lock()
        self._readers: dict[Path, AnswerFile] = {}
        self._listed_at: float | None = None
        self._writer: tuple[AnswerFile, BaseFileLock] | None = None
        self._damaged: set[Path] = set()
        self._has_merged = False

    def close(self) -> None:
        """Lets go of its files. It opens them again if it is used again."""
        with self._lock:
            self._close_writer()
            for reader in self._readers.values():
                reader.close()
            self._readers, self._listed_at = {}, None

    def discard(self) -> None:
        """Remove every answer. It is for a folder that nobody else uses."""
        self.close()
        for path in self.path.glob("answers-*"):
            path.unlink()
        with suppress(OSError):
            self.path.rmdir()

    def refresh(self) -> None:
        """The next look finds the files of writers that have only just begun."""
        self._listed_at = None

    def files(self) -> Iterator[AnswerFile]:
        """Return the folder's files that can be read."""
        if self._listed_at is None or time.monotonic() - self._listed_at > _LIST_EVERY_S:
            paths = set(self.path.glob(_PATTERN))
            for path in self._readers.keys() - paths:
                self._readers.pop(path).close()
            open_files = sum(reader.stays_open for reader in self._readers.values())
            for path in sorted(paths - self._readers.keys()):
                reader = AnswerFile(path, stays_open=False)
                with self.tolerating_damage(path):
                    if reader.is_set_up():
                        self._readers[path], reader.stays_open = reader, open_files < _OPEN_FILES
                        open_files += 1
            self._listed_at = time.monotonic()
        return iter([*self._readers.values()])

    def find(self, keys: Sequence[bytes], *, as_prefixes: bool = False) -> list[CacheEntry]:
        """As `AnswerFile.find`, oldest first."""
        with self._lock:
            self._merge_if_crowded()
            while True:
                found = [entry for file in self.files() for entry in self._find_in(file, keys, as_prefixes)]
                # If a file has gone meanwhile, its answers may now be in one that was looked at before it.
                if self._listed_at is not None:
                    return sorted(found, key=attrgetter("kept_at"))

    def has_model_answers(self) -> bool:
        """Whether the folder holds an answer of any model."""
        return self._any_file(AnswerFile.has_model_answers)

    def has_old_keys(self) -> bool:
        """Whether the folder holds anything that release 0.2 has kept."""
        return self._any_file(AnswerFile.has_old_keys)

    def add(self, answers: Sequence[CacheEntry]) -> None:
        """They are on the disk when this returns."""
        try:
            with self._lock:
                self._add(answers)
        except (OSError, sqlite3.Error) as error:
            reason = error.strerror if isinstance(error, OSError) else error
            raise StateError(f"cannot keep answers in {self.path}: {reason}{disk_advice(error)}") from None

    @contextmanager
    def tolerating_damage(self, path: Path) -> Iterator[None]:
        """A file that cannot be read only makes its answers be asked for again."""
        try:
            yield
        except sqlite3.DatabaseError as error:
            if path.exists():
                self._note_damage(path, error)
            else:
                self.refresh()

    def _any_file(self, has: Callable[[AnswerFile], bool]) -> bool:
        with self._lock:
            self._merge_if_crowded()
            for file in self.files():
                with self.tolerating_damage(file.path):
                    if has(file):
                        return True
        return False

    def _find_in(self, file: AnswerFile, keys: Sequence[bytes], as_prefixes: bool) -> list[CacheEntry]:
        with self.tolerating_damage(file.path):
            return file.find(keys, as_prefixes=as_prefixes)
        # One bad page must not cost the answers that were looked up together with it.
        is_worth_it = len(keys) > 1 and file.path in self._damaged
        return [found for key in keys for found in self._find_in(file, [key], as_prefixes)] if is_worth_it else []

    def _add(self, answers: Sequence[CacheEntry]) -> None:
        while answers:
            file = self._own_file()
            try:
                file.set_up()
                file.add(answers)
                return
            except sqlite3.DatabaseError as error:
                if error.sqlite_errorcode & 0xFF not in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB):
                    raise
                # What can still be read of it is of use, so it stays, and another file takes the new answers.
                self._note_damage(file.path, error)
                self._close_writer()

    def _merge_if_crowded(self) -> None:
        """Each lookup asks every file. A folder that cannot be merged, say a read-only one, is only slower."""
        if self._has_merged:
            return
        self._has_merged = True
        paths = [*self.path.glob(_PATTERN)]
        if len(paths) <= _OPEN_FILES:
            return
        with suppress(OSError, sqlite3.Error), holding(self.path / "merge.lock") as is_our_turn:
            if is_our_turn:
                self._own_file()
                # Another user's answers stay in that user's files, whose permissions may differ from ours.
                ours = [path for path in paths if path.stat().st_uid == os.getuid()]
                small = sorted(ours, key=lambda path: path.stat().st_size)[:-_FILES_LEFT_ALONE]
                for start in range(0, len(small), _OPEN_FILES):
                    self._merge(small[start : start + _OPEN_FILES])
        self.refresh()

    def _merge(self, paths: list[Path]) -> None:
        """Move the answers of those files that are free into this writer's. A kill at any point loses none."""
        copied = []

        def entries(locks: ExitStack) -> Iterator[CacheEntry]:
            for path in paths:
                if locks.enter_context(holding(path.with_suffix(".lock"))):
                    file = AnswerFile(path, stays_open=False)
                    with self.tolerating_damage(path):
                        yield from file.entries() if file.is_set_up() else ()
                        copied.append(path)

        with ExitStack() as locks:
            for batch in limits.batches(entries(locks), lambda entry: len(entry.body)):
                own = self._own_file()
                own.set_up()
                # Of two answers with one key and one fingerprint, the one that is added last stays.
                both = [*batch, *own.find([entry.key for entry in batch])]
                own.add(sorted(both, key=lambda entry: (entry.outcome != FAILED, entry.kept_at)))
            for path in copied:
                path.unlink()

    def _own_file(self) -> AnswerFile:
        if self._writer and not self._writer[0].path.exists():  # someone has emptied the folder
            self._close_writer()
        if self._writer is None:
            self.path.mkdir(parents=True, exist_ok=True)
            for number in count():
                path = self.path / f"answers-{socket.gethostname()}-{os.getuid()}-{number}.db"
                if path not in self._damaged and (lock := try_lock(path.with_suffix(".lock"))):
                    self._writer = AnswerFile(path), lock
                    break
        assert self._writer
        if self._writer[0].path not in self._readers:
            self.refresh()
        return self._writer[0]

    def _close_writer(self) -> None:
        if writer := self._writer:
            self._writer = None
            writer[0].close()
            writer[1].release()

    def _note_damage(self, path: Path, error: Exception) -> None:
        if path not in self._damaged:
            self._damaged.add(path)
            log.warning("%s cannot be read in full (%s). What is lost from it will be asked for again.", path, error)
