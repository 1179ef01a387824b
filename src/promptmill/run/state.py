"""A run's state folder: what it was asked to do, which input it has read, and what it has written.

The rows themselves are in the broker's store, beside these files. Once a run has ended with no failed
row, they are only in its output, and the store is removed. Their answers stay in `answers/`, for `--update`.
"""

import contextlib
import errno
import json
import os
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from pydantic import BaseModel, Field, TypeAdapter

from promptmill import data
from promptmill.broker.storage import database
from promptmill.client.blocking_core import BlockingCore
from promptmill.client.cache.answer_folder import AnswerFolder
from promptmill.durable import replace_file
from promptmill.errors import StateError
from promptmill.launch.launcher import Launch

from .locks import lock_file

FORMAT = 1
PIPELINE = {"--fn": True}  # its `asked`, since a pipeline may change in any way
_MANIFEST, _CHUNKS, _SIZES, _LOCK = "manifest.json", "chunks.txt", "sizes.txt", "lock"

T = TypeVar("T")


def new_job_name() -> str:
    return f"run-{uuid.uuid4().hex[:12]}"


class KeptRows(BaseModel):
    """The first rows of an output file, which are in no store."""

    rows: int
    digest: str | None = None


class Manifest(BaseModel):
    format: int = FORMAT
    job: str = Field(default_factory=new_job_name)
    replaces: str | None = None  # the job of a run that was given up, which a shared pool may still have
    # `Plan.options`: each option that bears on the outputs, by its name on the command line. This name is stored.
    asked: dict[str, Any]
    # The fields of the fingerprint that `asked` accounts for. The default is for a manifest that has no such list.
    fingerprint_fields: list[str] = [
        *("engine", "revision", "quantization", "hf-overrides", "tokenizer", "chat-template", "config"),
        *("default-chat-template-kwargs", "generation-config", "override-generation-config"),
        *("reasoning-parser", "tool-call-parser"),
    ]
    started: bool = False  # until a model has loaded there is nothing to lose, so the command may change
    retries: int = 0
    retried_as: dict[str, Any] | None = None  # `asked`, with the parameters of the last retry
    served_model: str | None = None  # the name that the job knows its model by
    kept: dict[str, KeptRows] = {}  # by the file's name, within the output folder if there is one
    kept_keys: list[str] = []  # the optional keys that those rows have
    kept_weights: str | None = None  # the digest of the weights that made them
    legacy_reading: bool = True  # release 0.1 began it, and wrote no such field; see `ReadOptions.legacy`
    keeps_answers: bool = False  # its rows have had keys from the first one on
    is_update: bool = False  # rows that have a kept answer do not run
    # An answer to a URL is reused only under the same id, which is new once a run has finished.
    run_id: str = Field(default_factory=lambda: uuid.uuid4().hex)

    @property
    def is_pipeline(self) -> bool:
        """Whether `map` or `run --fn` made it. Such a state has only answers, and no stored job."""
        return self.asked == PIPELINE

    @property
    def kept_rows(self) -> int:
        return sum(kept.rows for kept in self.kept.values())


class Chunk(NamedTuple):
    rows: int
    digest: str


class Size(NamedTuple):
    """Of an output file, as we left it."""

    key: str
    size_bytes: int | None  # None while we are writing it
    place: str  # its path from the state folder, so that the two can move together


class State:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.answers: AnswerFolder | None = AnswerFolder(folder / "answers")

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        self._refuse_another_use()
        with contextlib.ExitStack() as stack:
            with self._writing():
                self.folder.mkdir(parents=True, exist_ok=True)
                stack.callback(self._remove_if_empty)
                self._lock(stack)
            yield

    def _lock(self, stack: contextlib.ExitStack) -> None:
        try:
            stack.enter_context(lock_file(self.folder / _LOCK))
        except BlockingIOError:
            raise StateError(f"another run is using {self.folder}") from None
        except OSError as error:
            if error.errno not in (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP):
                raise
            raise StateError(
                f"the file system of {self.folder} cannot lock files: give --state a folder on a local disk"
            ) from None

    def _remove_if_empty(self) -> None:
        with contextlib.suppress(OSError):
            self.folder.rmdir()

    def _refuse_another_use(self) -> None:
        owners = {database.FILE: "a pool's jobs", **{name: f"someone else's {name}" for name in (_CHUNKS, _SIZES)}}
        for name, what in owners.items():
            if (self.folder / name).exists() and not (self.folder / _MANIFEST).exists():
                raise StateError(f"{self.folder} holds {what}, or has lost its {_MANIFEST}: give another --state")

    def load(self) -> Manifest | None:
        path = self.folder / _MANIFEST
        if not path.exists():
            return None
        try:
            stored = json.loads(path.read_bytes())
            version = _Versioned.model_validate(stored).format
            if version > FORMAT:
                raise StateError(
                    f"{path} has format {version}, and this release reads up to {FORMAT}: upgrade promptmill"
                )
            return Manifest.model_validate(stored)
        except (ValueError, OSError):
            raise self._damaged(f"{_MANIFEST} is not readable") from None

    def save(self, manifest: Manifest) -> None:
        with self._writing():
            replace_file(self.folder / _MANIFEST, json.dumps(manifest.model_dump(), indent=1).encode())

    def chunks(self) -> list[Chunk]:
        return self._read_log(_CHUNKS, Chunk)

    def check_chunks(self, known_rows: int) -> None:
        """Without a digest for each row that the job or the output has, rows would repeat or drop out."""
        if (listed := sum(chunk.rows for chunk in self.chunks())) < known_rows:
            raise self._damaged(f"{_CHUNKS} is missing or cut short, and lists {listed:,} of its {known_rows:,} rows")

    def add_chunk(self, chunk: Chunk) -> None:
        """Before its rows are stored, so that the store never holds a row that a resume cannot check."""
        self._log(_CHUNKS, chunk)

    def drop_last_chunk(self) -> None:
        with self._writing():
            replace_file(self.folder / _CHUNKS, b"".join(map(_line, self.chunks()[:-1])))

    def sizes(self) -> dict[str, Size]:
        return {size.key: size for size in self._read_log(_SIZES, Size)}

    def note_size(self, key: str, path: str, size_bytes: int | None) -> None:
        self._log(_SIZES, Size(key, size_bytes, self.place_of(path)))

    def place_of(self, path: str) -> str:
        if data.is_url(path):
            return path.partition("?")[0]
        return os.path.relpath(Path(path).resolve(), self.folder.resolve())

    @property
    def has_store(self) -> bool:
        return (self.folder / database.FILE).exists()

    def has_finished_rows(self) -> bool:
        """Only a broker can read the store, so one is started to be asked."""
        if not self.has_store:
            return False
        with contextlib.ExitStack() as stack:
            stack.callback((launch := Launch(self.folder, stop_on_full_disk=True)).stop)
            core = stack.enter_context(BlockingCore(launch.start_broker()))
            return any(job.as_found["completed"] for job in core.background.run(core.jobs()))

    def remove_store(self) -> None:
        for path in self.folder.glob(f"{database.FILE}*"):
            path.unlink()
        for path in [*self.folder.glob("logs/worker-*.log"), *self.folder.glob("logs/broker.log")]:
            path.unlink()
        with contextlib.suppress(OSError):
            (self.folder / "logs").rmdir()

    def discard_answers(self) -> None:
        if self.answers:
            self.answers.discard()

    def clear(self, keep_sizes: list[Size]) -> None:
        self.remove_store()
        (self.folder / _CHUNKS).unlink(missing_ok=True)
        with self._writing():
            replace_file(self.folder / _SIZES, b"".join(map(_line, keep_sizes)))

    def _read_log(self, name: str, kind: type[T]) -> list[T]:
        path = self.folder / name
        if not path.exists():
            return []
        whole = path.read_bytes().rpartition(b"\n")[0]  # what a torn last line announced never happened
        try:
            return TypeAdapter(list[kind]).validate_python([*map(json.loads, whole.splitlines())])  # type: ignore[valid-type]
        except ValueError:
            raise self._damaged(f"{name} is not readable") from None

    def _log(self, name: str, entry: tuple[Any, ...]) -> None:
        with self._writing(), (self.folder / name).open("a+b") as file:
            if (size := file.tell()) and os.pread(file.fileno(), 1, size - 1) != b"\n":
                file.truncate((self.folder / name).read_bytes().rfind(b"\n") + 1)
            file.write(_line(entry))
            file.flush()
            os.fsync(file.fileno())

    def _damaged(self, reason: str) -> StateError:
        return StateError(f"{self.folder} is damaged: {reason}. It was left as it is; --restart starts over")

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise StateError(f"cannot write to the state folder {self.folder}: {error.strerror}") from None


class UnsavedState(State):
    """For a run that cannot be resumed. It writes nothing, so it does not mind if a cleaner removes its folder."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self.answers = None

    def save(self, manifest: Manifest) -> None:
        """Nobody would read it."""

    def drop_last_chunk(self) -> None:
        """None was written."""

    def _log(self, name: str, entry: tuple[Any, ...]) -> None:
        pass


class _Versioned(BaseModel):
    format: int


def _line(entry: tuple[Any, ...]) -> bytes:
    return f"{json.dumps(entry)}\n".encode()
