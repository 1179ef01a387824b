"""A run's state folder: what it was asked to do, which input it has read, what it has written, and its answers."""

import contextlib
import json
import os
import threading
import uuid
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from pydantic import BaseModel, Field, TypeAdapter

from promptmill import data
from promptmill.broker.storage import database
from promptmill.client.cache.answer_cache import AnswerCache
from promptmill.client.cache.answer_folder import AnswerFolder
from promptmill.client.cache.pruning import PRUNED
from promptmill.durable import replace_file
from promptmill.errors import StateError, UsageError
from promptmill.locks import NO_LOCKS, holding, holding_against_all_hosts

FORMAT = 3
MANIFEST, CONTENTS = "manifest.json", "output-contents.bin"
_CHUNKS, _SIZES, _LOCK = "input-digests.txt", "sizes.txt", "run.lock"

T = TypeVar("T")


def new_run_name() -> str:
    """A name that no other run has."""
    return f"run-{uuid.uuid4().hex[:12]}"


class WrittenRows(BaseModel):
    """The rows that an output file had when its run finished. They may be the only copy."""

    rows: int
    digest: str | None = None


class Manifest(BaseModel):
    """What a run was asked to do, and how far it has come."""

    format: int = FORMAT
    # The pool lists the run under this name. What only this run may reuse is kept under it, in place of a fingerprint.
    name: str = Field(default_factory=new_run_name)
    options: dict[str, Any] | None  # `RunSpec.compared`, or None for a pipeline, which may change in any way
    retry_options: dict[str, Any] | None = None  # the same, of the last retry that had other parameters
    started: bool = False  # until there is an answer there is nothing to lose, so the command may change
    is_update: bool = False  # it also reuses answers that were kept before it began
    is_restart: bool = False  # it takes nothing from a shared cache until it has ended
    lacks_answers: bool = False  # the output may have rows whose answers are gone
    fingerprints: list[str] = []  # of a plain run's answers
    parts: dict[str, str] = {}  # what the latest of those fingerprints stands for
    models: dict[str, list[str]] = {}  # of a pipeline: the fingerprints that each model has had, latest first
    adopted: dict[str, str] = {}  # today's fingerprint for one that release 0.2.0 made from a sampled digest
    written: dict[str, WrittenRows] = {}  # by the file's name, within the output folder if there is one
    written_keys: list[str] = []  # the optional keys that those rows have
    written_failures: int = 0  # how many of those rows have failed
    # An answer to a URL is reused only under the same id, which is new once a run has finished.
    run_id: str = Field(default_factory=lambda: uuid.uuid4().hex)
    # Only a migration sets these three, so that a run ends with the seeds and the keys that it began with.
    seeds_by_position: bool = False
    old_seeds: bool = False
    counts_in_shard: bool = False
    # These two are what an earlier release knew of the model. They count until it has been compared once.
    migrated_at: float | None = None  # when that release last wrote the manifest, in seconds since 1970
    weights: str | None = None  # their sampled digest

    @property
    def written_rows(self) -> int:
        """How many rows the output files had when the run last finished."""
        return sum(written.rows for written in self.written.values())


class Chunk(NamedTuple):
    """Some consecutive rows of the input."""

    rows: int
    digest: str


class FileNote(NamedTuple):
    """An output file as we left it, or as we are about to leave it."""

    name: str
    size_bytes: int | None  # None while we are writing it
    place: str  # its path from the state folder, so that the two can move together
    digest: str | None = None  # None while it is appended to, and from earlier releases
    source: str | None = None  # the place of its input file, if the output is a folder


class State:
    """A run that cannot be resumed has no `folder`, and then nothing is read or written."""

    def __init__(self, folder: Path | None) -> None:
        self.folder = folder
        self._saving = threading.Lock()
        self.answers = self._answer_folder("answers")
        # What a run under --no-cache makes is apart from the rest, so that it can drop that and nothing else.
        self.passing_answers = self._answer_folder("answers-until-finished")
        self.model_notes = self._answer_folder("models")  # which outlast those answers
        self.carried = self._answer_folder("carried-rows")
        self._folders = [*filter(None, (self.answers, self.passing_answers, self.model_notes, self.carried))]

    def _answer_folder(self, name: str) -> AnswerFolder | None:
        return AnswerFolder(self.folder / name) if self.folder else None

    def cache(self, shared: AnswerFolder | None = None, *, no_cache: bool = False) -> AnswerCache:
        """Where a run finds and keeps its answers."""
        if shared and self.answers and shared.path.resolve() == self.answers.path.resolve():
            shared = None
        if no_cache:
            return AnswerCache(self.passing_answers, shared, read_only=self.answers)
        passing = self.passing_answers
        return AnswerCache(self.answers, shared, read_only=passing if passing and passing.path.exists() else None)

    @property
    def was_pruned(self) -> bool:
        """Whether `promptmill cache` has removed answers since `forget_pruning`."""
        return any((each.path / PRUNED).exists() for each in self._folders)

    def forget_pruning(self) -> None:
        """Call this once the manifest says so."""
        for each in self._folders:
            (each.path / PRUNED).unlink(missing_ok=True)

    @contextlib.contextmanager
    def locked(self, outputs: Sequence[str]) -> Iterator[None]:
        """Keep a second run away from the folder and from the first of the output files."""
        with contextlib.ExitStack() as stack:
            if self.folder:
                self._lock_folder(self.folder, stack)
                for each in self._folders:
                    stack.callback(each.close)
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
            if not stack.enter_context(holding_against_all_hosts(folder / _LOCK)):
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
        with self._saving:
            self._replace(MANIFEST, json.dumps(manifest.model_dump(), indent=1).encode())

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

    def file_notes(self) -> list[FileNote]:
        """What was noted of the output files, oldest first."""
        return self.read_log(_SIZES, FileNote)

    def add_file_notes(self, notes: Sequence[FileNote]) -> None:
        """They are on the disk when this returns."""
        self._append(_SIZES, notes)

    def replace_file_notes(self, notes: Sequence[FileNote]) -> None:
        """Note these in place of all that was noted of the output files."""
        self._replace(_SIZES, _lines(notes))

    def place_of(self, path: str) -> str:
        """Where an output file is, as seen from the folder."""
        if data.is_url(path) or not self.folder:
            return path.partition("?")[0]
        return os.path.relpath(Path(path).resolve(), self.folder.resolve())

    def path_at(self, place: str) -> str:
        """The reverse of `place_of`."""
        return place if data.is_url(place) or not self.folder else os.path.normpath(self.folder.resolve() / place)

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
        """Remove every answer that the folder keeps, and what would find rows in the output."""
        if self.folder:
            (self.folder / CONTENTS).unlink(missing_ok=True)
        self.forget_pruning()
        for each in self._folders:
            each.discard()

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
            if error.errno in NO_LOCKS:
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
