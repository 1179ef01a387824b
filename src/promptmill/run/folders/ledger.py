"""The folder `.promptmill` within an output folder, on a disk or in an object store.

No task locks it. `settings.json` is the only thing that several tasks write, and each output file has its own entries:

- `versions/` gets its record, with a key for each input row, before the file takes its place. The entry is named by the
  file's digest. So whichever task publishes last, and wherever one dies, the file that is there has its record.
- `finished/` gets the record again afterwards, with the file's stamp, so that a rerun need not read the file.
- `unreadable/` says why its input could not be read.
"""

import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

from pydantic import BaseModel

from promptmill.data import storage
from promptmill.data.stamps import Stamp, stamps_in
from promptmill.data.write.reading_back import output_digest
from promptmill.durable import replace_file
from promptmill.errors import StateError
from promptmill.repeats import digest_of

from .records import FORMAT, FileRecord, FolderSettings

FOLDER = ".promptmill"
_SETTINGS, _ONE_SCHEMA = "settings.json", "one-schema"
_READS_AT_ONCE = 256
_DRAFT_S = 600.0


class _Versioned(BaseModel):
    format: int


class Ledger:
    """Any thread may use it. Output files are called by their names within the output folder."""

    def __init__(self, output: str) -> None:
        self.output = output.rstrip("/")
        self._place = f"{self.output}/{FOLDER}"
        self._is_remote = storage.is_url(output)

    def path_of(self, name: str) -> str:
        """Where an output file is."""
        return f"{self.output}/{name}"

    def exists(self) -> bool:
        """Whether the folder is filled a file at a time."""
        return self._read(_SETTINGS) is not None

    def settings(self) -> FolderSettings | None:
        """As they are now."""
        if (stored := self._read(_SETTINGS)) is None:
            return None
        try:
            if (version := _Versioned.model_validate_json(stored).format) > FORMAT:
                reason = f"has format {version}, and this release reads up to {FORMAT}: upgrade promptmill"
                raise StateError(f"{self._place} {reason}")
            return FolderSettings.model_validate_json(stored)
        except ValueError:
            advice = "Remove it, and give the options that the folder was begun with"
            raise StateError(f"{self._place}/{_SETTINGS} is damaged. {advice}") from None

    def save_settings(self, settings: FolderSettings) -> None:
        """Other tasks see either these or the earlier ones."""
        self._write(_SETTINGS, settings.model_dump_json(indent=1).encode())

    def announce(self, record: FileRecord, row_keys: bytes) -> None:
        """Call this before the file takes its place."""
        self._write(_version(record.name, record.digest), record.model_dump_json().encode() + b"\n" + row_keys)

    def note_finished(self, record: FileRecord) -> None:
        """If this is lost, the file's digest leads to its record."""
        self._write(f"finished/{_id_of(record.name)}", record.model_dump_json().encode(), is_durable=False)

    def forget_version(self, record: FileRecord) -> None:
        """Call this once another version has taken the file's place."""
        self._remove(_version(record.name, record.digest))

    def forget(self, record: FileRecord) -> None:
        """Call this once the file is removed."""
        self._remove(f"finished/{_id_of(record.name)}")
        self.forget_version(record)

    def finished(self, names: Iterable[str]) -> Iterator[FileRecord]:
        """What was last noted of these files, whatever has become of them since."""
        return self._records(sorted(self._listed("finished") & {*map(_id_of, names)}))

    def finished_but_for(self, names: Iterable[str]) -> Iterator[FileRecord]:
        """The same, of all other files."""
        return self._records(sorted(self._listed("finished") - {*map(_id_of, names)}))

    def record_of(self, name: str, stamp: Stamp, last: FileRecord | None) -> FileRecord | None:
        """Of the file that now has this stamp, or None if no task wrote it. It is read only if `last` has another."""
        if last and last.stamp == stamp:
            return last
        digest = output_digest(self.path_of(name))
        if not (last and last.digest == digest):
            last = _parsed((self._read(_version(name, digest)) or b"").partition(b"\n")[0])
        return last and last.model_copy(update={"stamp": stamp})

    def row_keys(self, record: FileRecord) -> bytes:
        """Those of the input's rows, one after another."""
        keys = (self._read(_version(record.name, record.digest)) or b"").partition(b"\n")[2]
        if digest_of(keys).hex() != record.source_digest:
            reason = f"has lost what it knew of the rows of {record.name}"
            raise StateError(f"{self._place} {reason}. Remove that file to have it made again")
        return keys

    def note_unreadable(self, name: str, cause: str) -> None:
        """The input of this file cannot be read."""
        self._write(f"unreadable/{_id_of(name)}", cause.encode(errors="backslashreplace"))

    def forget_unreadable_but_for(self, names: Iterable[str]) -> None:
        """The inputs of all others have been mended, or are gone."""
        for each in self._listed("unreadable") - {*map(_id_of, names)}:
            self._remove(f"unreadable/{each}")

    def unreadable_among(self, names: Iterable[str]) -> set[str]:
        """Those of the files whose inputs could not be read at the last try."""
        listed = self._listed("unreadable")
        return {name for name in names if _id_of(name) in listed} if listed else set()

    def causes_of_unreadable(self) -> list[str]:
        """Each names its input file."""
        found = self._read_all(f"unreadable/{each}" for each in self._listed("unreadable"))
        return sorted(cause.decode(errors="replace") for cause in found)

    def has_one_schema(self, digests: Iterable[str]) -> bool:
        """Whether the Parquet files with these digests are known to have."""
        return self._read(_ONE_SCHEMA) == _digest_of_all(digests)

    def note_one_schema(self, digests: Iterable[str]) -> None:
        """The Parquet files with these digests have one schema."""
        self._write(_ONE_SCHEMA, _digest_of_all(digests))

    def remove_drafts(self, finished: Iterable[str]) -> None:
        """Those that killed tasks have left beside these files. A young one may be a living task's."""
        paths = set() if self._is_remote else {Path(self.path_of(name)) for name in finished}
        for folder in {path.parent for path in paths}:
            for draft in folder.glob(".*.run-*"):
                with suppress(OSError):
                    is_old = time.time() - draft.stat().st_mtime > _DRAFT_S
                    if is_old and draft.with_name(draft.stem.removeprefix(".")) in paths:
                        draft.unlink()

    def _records(self, ids: Iterable[str]) -> Iterator[FileRecord]:
        return filter(None, map(_parsed, self._read_all(f"finished/{each}" for each in ids)))

    def _read(self, entry: str) -> bytes | None:
        return next(self._read_all([entry]), None)

    def _read_all(self, entries: Iterable[str]) -> Iterator[bytes]:
        """Those that exist. An object store is asked for many at once."""
        paths = (f"{self._place}/{entry}" for entry in entries)
        with storage.failing_as(StateError, f"cannot read {self._place}"):
            while some := list(islice(paths, _READS_AT_ONCE)):
                for content in _read_objects(some) if self._is_remote else map(_read_file, some):
                    if content is not None:
                        yield content

    def _listed(self, shelf: str) -> set[str]:
        folder = f"{self._place}/{shelf}"
        return {*stamps_in(folder)} if self._is_remote else {path.name for path in Path(folder).glob("[!.]*")}

    def _write(self, entry: str, content: bytes, *, is_durable: bool = True) -> None:
        path = f"{self._place}/{entry}"
        with storage.failing_as(StateError, f"cannot write to {self._place}"):
            if self._is_remote:
                store, inner = storage.filesystem(path)
                store.pipe_file(inner, content)
                return
            Path(path).parent.mkdir(parents=True, exist_ok=True)
            if is_durable:
                replace_file(Path(path), content)
            else:
                Path(path).write_bytes(content)

    def _remove(self, entry: str) -> None:
        # The right to write need not include the right to delete.
        with suppress(OSError):
            storage.remove(f"{self._place}/{entry}")


def _id_of(name: str) -> str:
    """A name may have slashes, and may be as long as a name can be."""
    return digest_of(name.encode()).hex()


def _version(name: str, digest: str) -> str:
    return f"versions/{_id_of(name)}-{digest}"


def _digest_of_all(digests: Iterable[str]) -> bytes:
    return digest_of(" ".join(sorted(digests)).encode()).hex().encode()


def _parsed(stored: bytes) -> FileRecord | None:
    try:
        return FileRecord.model_validate_json(stored)
    except ValueError:
        return None


def _read_file(path: str) -> bytes | None:
    try:
        return Path(path).read_bytes()
    except (FileNotFoundError, NotADirectoryError):
        return None


def _read_objects(urls: list[str]) -> Iterator[bytes | None]:
    store, _ = storage.filesystem(urls[0])
    # Unlike `cat`, this takes no name for a pattern.
    for content in store.cat_ranges(urls, [None] * len(urls), [None] * len(urls), on_error="return"):
        if isinstance(content, Exception) and not isinstance(content, FileNotFoundError):
            raise content
        yield content if isinstance(content, bytes) else None
