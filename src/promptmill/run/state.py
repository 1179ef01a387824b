"""A run's state folder: what it was asked to do, which input it has read, and what it has written.

The rows themselves are in the broker's store, beside these files. Once a run has ended with no failed
row, they are only in its output, and the store is removed.
"""

import contextlib
import fcntl
import os
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import BaseModel, Field, ValidationError

from promptmill.broker import database
from promptmill.broker.store import Store
from promptmill.durable import replace_file
from promptmill.errors import StateError

FORMAT = 1
_MANIFEST, _CHUNKS, _LOCK = "manifest.json", "chunks.txt", "lock"


class Manifest(BaseModel):
    format: int = FORMAT
    job: str = Field(default_factory=lambda: f"run-{uuid.uuid4().hex[:12]}")
    asked: dict[str, Any]  # each option that bears on the outputs, by its name on the command line
    started: bool = False  # until a model has loaded there is nothing to lose, so the command may change
    retries: int = 0
    retried_as: dict[str, Any] | None = None  # `asked`, with the parameters of the last retry
    served_model: str | None = None  # the name that the job knows its model by
    # For each output file: how many of its rows are in no store, and its size in bytes when we left it.
    kept_rows: dict[str, int] = {}
    sizes: dict[str, int | None] = {}


class Chunk(NamedTuple):
    rows: int
    digest: str


class State:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        self._refuse_a_pools()
        with self._writing():
            self.folder.mkdir(parents=True, exist_ok=True)
            lock = (self.folder / _LOCK).open("w")
        with lock:
            try:
                fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except (BlockingIOError, PermissionError):
                raise StateError(f"another run is using {self.folder}") from None
            try:
                yield
            finally:
                if [path.name for path in self.folder.iterdir()] == [_LOCK]:
                    shutil.rmtree(self.folder, ignore_errors=True)

    def _refuse_a_pools(self) -> None:
        if (self.folder / database.FILE).exists() and not (self.folder / _MANIFEST).exists():
            raise StateError(f"{self.folder} holds a pool's jobs, or has lost its {_MANIFEST}: give another --state")

    def load(self) -> Manifest | None:
        path = self.folder / _MANIFEST
        if not path.exists():
            return None
        try:
            version = _Versioned.model_validate_json(path.read_bytes()).format
            if version > FORMAT:
                raise StateError(
                    f"{path} has format {version}, and this release reads up to {FORMAT}: upgrade promptmill"
                )
            return Manifest.model_validate_json(path.read_bytes())
        except (ValidationError, OSError):
            raise self._damaged(f"{_MANIFEST} is not readable") from None

    def save(self, manifest: Manifest) -> None:
        with self._writing():
            replace_file(self.folder / _MANIFEST, manifest.model_dump_json(indent=1).encode())

    def chunks(self) -> list[Chunk]:
        path = self.folder / _CHUNKS
        if not path.exists():
            return []
        whole, newline, torn = path.read_bytes().rpartition(b"\n")
        try:
            chunks = [Chunk(int(rows), digest) for rows, digest in map(str.split, whole.decode().splitlines())]
        except ValueError:
            raise self._damaged(f"{_CHUNKS} is not readable") from None
        if torn:  # its rows were never sent
            os.truncate(path, len(whole + newline))
        return chunks

    def add_chunk(self, chunk: Chunk) -> None:
        """Before its rows are stored, so that the store never holds a row that a resume cannot check."""
        with self._writing(), (self.folder / _CHUNKS).open("a") as file:
            file.write(f"{chunk.rows} {chunk.digest}\n")
            file.flush()
            os.fsync(file.fileno())

    def has_finished_rows(self) -> bool:
        if not (self.folder / database.FILE).exists():
            return False
        with database.open_database(self.folder) as connection:
            return any(record.completed or record.kills for record in Store(connection).records())

    def remove_store(self) -> None:
        for path in self.folder.glob(f"{database.FILE}*"):
            path.unlink()
        for path in [*self.folder.glob("logs/worker-*.log"), *self.folder.glob("logs/broker.log")]:
            path.unlink()
        with contextlib.suppress(OSError):
            (self.folder / "logs").rmdir()

    def clear(self) -> None:
        self.remove_store()
        (self.folder / _CHUNKS).unlink(missing_ok=True)

    def _damaged(self, reason: str) -> StateError:
        return StateError(f"{self.folder} is damaged: {reason}. It was left as it is; --restart starts over")

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise StateError(f"cannot write to the state folder {self.folder}: {error.strerror}") from None


class _Versioned(BaseModel):
    format: int
