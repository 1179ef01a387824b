"""A folder of kept answers, which several processes on several machines may use at once.

Each writer has a file of its own, and reads all of them. A later writer of the same user on the same machine takes over
a file that is free, so there are only as many as have ever written at the same time.
"""

import logging
import os
import socket
import sqlite3
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

from filelock import BaseFileLock

from promptmill.errors import StateError
from promptmill.locks import try_lock
from promptmill.scratch_db import disk_advice

from .answer_file import AnswerFile, CacheEntry

log = logging.getLogger("promptmill")

_PATTERN = "answers-*.db"
_LIST_EVERY_S = 1.0


class AnswerFolder:
    """Any thread may use it. Nothing is written, not even the folder, until there is an answer to keep."""

    def __init__(self, path: Path) -> None:
        self.path = path.absolute()
        self._lock = threading.Lock()
        self._readers: dict[Path, AnswerFile] = {}
        self._listed_at: float | None = None
        self._writer: tuple[AnswerFile, BaseFileLock] | None = None
        self._damaged: set[Path] = set()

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
            self._listed_at, paths = time.monotonic(), sorted(self.path.glob(_PATTERN))
            for path in self._readers.keys() - paths:
                self._readers.pop(path).close()
            for path in [path for path in paths if path not in self._readers]:
                with self.tolerating_damage(path):
                    if (reader := AnswerFile(path)).is_set_up():
                        self._readers[path] = reader
        return iter([*self._readers.values()])

    def find(self, keys: Sequence[bytes]) -> list[CacheEntry]:
        """Every answer that has one of these keys, oldest first."""
        found = []
        with self._lock:
            for file in self.files():
                found += self._find_in(file, keys)
        return [kept for _, kept in sorted(found)]

    def has_model_answers(self) -> bool:
        """Whether the folder holds an answer under a model's fingerprint, whose parts have a bar between them."""
        for file in self.files():
            with self.tolerating_damage(file.path):
                if any("|" in fingerprint for _, fingerprint, _ in file.sizes()):
                    return True
        return False

    def add(self, answers: Sequence[CacheEntry]) -> None:
        """They are on the disk when this returns."""
        try:
            with self._lock:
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
        except (OSError, sqlite3.Error) as error:
            reason = error.strerror if isinstance(error, OSError) else error
            raise StateError(f"cannot keep answers in {self.path}: {reason}{disk_advice(error)}") from None

    @contextmanager
    def tolerating_damage(self, path: Path) -> Iterator[None]:
        """A file that cannot be read only makes its answers be asked for again."""
        try:
            yield
        except sqlite3.DatabaseError as error:
            self._note_damage(path, error)

    def _find_in(self, file: AnswerFile, keys: Sequence[bytes]) -> list[tuple[float, CacheEntry]]:
        with self.tolerating_damage(file.path):
            return file.find(keys)
        # One bad page must not cost the answers that were looked up together with it.
        return [found for key in keys for found in self._find_in(file, [key])] if len(keys) > 1 else []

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
