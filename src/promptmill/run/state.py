"""A run's state folder: what it was asked to do, which input it has read, what it has written, and its answers."""

import contextlib
import errno
import json
import os
import uuid
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from pydantic import BaseModel, Field, TypeAdapter

from promptmill import data
from promptmill.broker.storage import database
from promptmill.client.cache.answer_folder import AnswerFolder
from promptmill.durable import replace_file
from promptmill.errors import StateError, UsageError
from promptmill.locks import holding

FORMAT = 3
MANIFEST = "manifest.json"
_CHUNKS, _SIZES, _LOCK = "input-digests.txt", "sizes.txt", "run.lock"

T = TypeVar("T")


class WrittenRows(BaseModel):
    """The rows that an output file had when its run finished. They may be the only copy."""

    rows: int
    digest: str | None = None


class Manifest(BaseModel):
    """What a run was asked to do, and how far it has come."""

    format: int = FORMAT
    # The pool lists the run under this name. What only this run may reuse is kept under it, in place of a fingerprint.
    name: str = Field(default_factory=lambda: f"run-{uuid.uuid4().hex[:12]}")
    options: dict[str, Any] | None  # `RunSpec.compared`, or None for a pipeline, which may change in any way
    retry_options: dict[str, Any] | None = None  # the same, of the last retry that had other parameters
    started: bool = False  # until there is an answer there is nothing to lose, so the command may change
    is_update: bool = False  # it also reuses answers that were kept before it began
    weights: str | None = None  # the digest of those that made its answers
    fingerprints: list[str] = []  # of its answers
    written: dict[str, WrittenRows] = {}  # by the file's name, within the output folder if there is one
    written_keys: list[str] = []  # the optional keys that those rows have
    # An answer to a URL is reused only under the same id, which is new once a run has finished.
    run_id: str = Field(default_factory=lambda: uuid.uuid4().hex)
    # Only a migration sets these three, so that a run ends with the seeds and the keys that it began with.
    seeds_by_position: bool = False
    old_seeds: bool = False
    counts_in_shard: bool = False
    migrated_at: float | None = None  # when an earlier release last wrote the manifest, in seconds since 1970

    @property
    def written_rows(self) -> int:
        """How many rows the output files had when the run last finished."""
        return sum(written.rows for written in self.written.values())


class Chunk(NamedTuple):
    """Some consecutive rows of the input."""

    rows: int
    digest: str


class Size(NamedTuple):
    """Of an output file, as we left it."""

    key: str
    size_bytes: int | None  # None while we are writing it
    place: str  # its path from the state folder, so that the two can move together


class State:
    """A run that cannot be resumed has no `folder`, and then nothing is read or written."""

    def __init__(self, folder: Path | None) -> None:
        self.folder = folder
        self.answers = AnswerFolder(folder / "answers") if folder else None

    @contextlib.contextmanager
    def locked(self, outputs: Sequence[str]) -> Iterator[None]:
        """Keep a second run away from the folder and from the first of the output files."""
        with contextlib.ExitStack() as stack:
            if self.folder:
                self._lock_folder(self.folder, stack)
                stack.callback(self.answers.close if self.answers else lambda: None)
            if outputs and not (data.is_url(outputs[0]) or data.is_device(outputs[0])):
                _lock_output(outputs[0], stack)
            yield

    def _lock_folder(self, folder: Path, stack: contextlib.ExitStack) -> None:
        owners = {database.FILE: "a pool's jobs", **{name: f"someone else's {name}" for name in (_CHUNKS, _SIZES)}}
        for name, what in owners.items():
            if (folder / name).exists() and not (folder / MANIFEST).exists():
                raise StateError(f"{folder} holds {what}, or has lost its {MANIFEST}: give another --state")
        with self.writing():
            folder.mkdir(parents=True, exist_ok=True)
            stack.callback(_remove_if_empty, folder)
            if not stack.enter_context(holding(folder / _LOCK)):
                raise StateError(f"another run is using {folder}")

    def read_manifest(self) -> dict[str, Any] | None:
        """The manifest as it is stored, in this format or an earlier one."""
        if not (self.folder and (path := self.folder / MANIFEST).exists()):
            return None
        try:
            stored: dict[str, Any] = json.loads(path.read_bytes())
            version = _Versioned.model_validate(stored).format
        except (ValueError, OSError):
            raise self.damaged(f"{MANIFEST} is not readable") from None
        if version > FORMAT:
            raise StateError(f"{path} has format {version}, and this release reads up to {FORMAT}: upgrade promptmill")
        return stored

    def load(self) -> Manifest | None:
        """The manifest, if there is one."""
        try:
            return Manifest.model_validate(stored) if (stored := self.read_manifest()) else None
        except ValueError:
            raise self.damaged(f"{MANIFEST} is not readable") from None

    def save(self, manifest: Manifest) -> None:
        """The manifest is on the disk when this returns."""
        self._replace(MANIFEST, json.dumps(manifest.model_dump(), indent=1).encode())

    def begin(self, manifest: Manifest, own_outputs: Sequence[Size]) -> None:
        """Forget the earlier run, but for its answers and for the output files that this one will replace."""
        self.save(manifest)
        self.replace_chunks([])
        self._replace(_SIZES, _lines(own_outputs))

    def chunks(self) -> list[Chunk]:
        """The digests of the input, as far as it has been read."""
        return self.read_log(_CHUNKS, Chunk)

    def add_chunks(self, chunks: Sequence[Chunk]) -> None:
        """Note more of the input."""
        self._append(_CHUNKS, chunks)

    def replace_chunks(self, chunks: Sequence[Chunk]) -> None:
        """Note these in place of all that was noted of the input."""
        self._replace(_CHUNKS, _lines(chunks))

    def refuse_missing_chunks(self, listed_rows: int, written_rows: int) -> None:
        """Without a digest for each row that the output has, rows would repeat or drop out."""
        raise self.damaged(f"{_CHUNKS} is missing or cut short, and lists {listed_rows:,} of its {written_rows:,} rows")

    def sizes(self) -> dict[str, Size]:
        """The last that was noted of each output file."""
        return {size.key: size for size in self.read_log(_SIZES, Size)}

    def note_size(self, key: str, path: str, size_bytes: int | None) -> None:
        """Note an output file's size, or None just before it changes."""
        self._append(_SIZES, [Size(key, size_bytes, self.place_of(path))])

    def place_of(self, path: str) -> str:
        """Where an output file is, as seen from the folder."""
        if data.is_url(path) or not self.folder:
            return path.partition("?")[0]
        return os.path.relpath(Path(path).resolve(), self.folder.resolve())

    @property
    def logs(self) -> Path | None:
        """The folder for the logs of the run's own pool."""
        return self.folder and self.folder / "logs"

    def remove_logs(self) -> None:
        """The folder may hold a user's own logs too, and those stay."""
        if self.logs:
            for path in [*self.logs.glob("worker-*.log"), *self.logs.glob("broker.log")]:
                path.unlink()
            _remove_if_empty(self.logs)

    def discard_answers(self) -> None:
        """Remove every answer that the folder keeps."""
        if self.answers:
            self.answers.discard()

    def read_log(self, name: str, kind: type[T]) -> list[T]:
        """The entries of one of the folder's files that has a JSON list on each line."""
        if not (self.folder and (path := self.folder / name).exists()):
            return []
        whole = path.read_bytes().rpartition(b"\n")[0]  # what a torn last line announced never happened
        try:
            return TypeAdapter(list[kind]).validate_python([*map(json.loads, whole.splitlines())])  # type: ignore[valid-type]
        except ValueError:
            raise self.damaged(f"{name} is not readable") from None

    def damaged(self, reason: str) -> StateError:
        """The error to raise for a folder that cannot be trusted."""
        return StateError(f"{self.folder} is damaged: {reason}. It was left as it is; --restart starts over")

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        """Turn a failure to lock or write into a StateError."""
        try:
            yield
        except OSError as error:
            if error.errno in (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP):
                reason = f"the file system of {self.folder} cannot lock files: give --state a folder on a local disk"
                raise StateError(reason) from None
            raise StateError(f"cannot write to the state folder {self.folder}: {error.strerror}") from None

    def _replace(self, name: str, content: bytes) -> None:
        if self.folder and (content or (self.folder / name).exists()):
            with self.writing():
                replace_file(self.folder / name, content)

    def _append(self, name: str, entries: Sequence[tuple[Any, ...]]) -> None:
        if not (self.folder and entries):
            return
        with self.writing(), (self.folder / name).open("a+b") as file:
            if (size := file.tell()) and os.pread(file.fileno(), 1, size - 1) != b"\n":
                file.truncate((self.folder / name).read_bytes().rfind(b"\n") + 1)
            file.write(_lines(entries))
            file.flush()
            os.fsync(file.fileno())


class _Versioned(BaseModel):
    format: int


def _lock_output(path: str, stack: contextlib.ExitStack) -> None:
    """Array jobs may share an output folder, so the lock is not the folder's.

    Whatever gets past it, such as a run that writes to object storage or to a file system without locks, is stopped by
    the writer before it replaces a file.
    """
    output = Path(path).resolve()
    with contextlib.suppress(OSError):
        output.parent.mkdir(parents=True, exist_ok=True)
        if not stack.enter_context(holding(output.with_name(f".{output.name}.lock"))):
            raise UsageError(f"another run is writing {path}: give each run an -o of its own")


def _remove_if_empty(folder: Path) -> None:
    with contextlib.suppress(OSError):
        folder.rmdir()


def _lines(entries: Sequence[tuple[Any, ...]]) -> bytes:
    return "".join(f"{json.dumps(entry)}\n" for entry in entries).encode()
