"""Telling whether a file has changed without reading it, on a disk or in an object store."""

from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from stat import S_ISREG
from typing import Any, NamedTuple

from promptmill.data import storage
from promptmill.errors import UsageError

# Each store has its own name for what changes with an object's content. A listing and a look at one object agree on it.
_VERSION_KEYS = ("ETag", "etag", "mtime", "created")


class Stamp(NamedTuple):
    """A file that has the same stamp as before has the same content. One that has another may still have."""

    size_bytes: int
    version: str


def stamp_of(path: str) -> Stamp | None:
    """None if there is no such file."""
    with storage.failing_as(UsageError, f"cannot reach {path}"), suppress(FileNotFoundError, NotADirectoryError):
        if storage.is_url(path):
            store, inner = storage.filesystem(path)
            store.invalidate_cache(inner)
            return _of_object(store.info(inner))
        status = Path(path).stat()
        if S_ISREG(status.st_mode):
            return Stamp(status.st_size, f"{status.st_mtime_ns} {status.st_ctime_ns}")
    return None


def stamps_of(paths: Iterable[str]) -> dict[str, Stamp]:
    """Of those of the files that exist. An object store is asked once for each folder."""
    stamps: dict[str, Stamp | None] = {}
    names_by_folder = defaultdict(list)
    for path in paths:
        if storage.is_url(path):
            folder, _, name = path.rpartition("/")
            names_by_folder[folder].append(name)
        else:
            stamps[path] = stamp_of(path)
    for folder, names in names_by_folder.items():
        found = stamps_in(folder)
        stamps |= {f"{folder}/{name}": found.get(name) for name in names}
    return {path: stamp for path, stamp in stamps.items() if stamp}


def stamps_in(url: str) -> dict[str, Stamp | None]:
    """By name, of all that lies directly in a folder of an object store."""
    with storage.failing_as(UsageError, f"cannot reach {url}"), suppress(FileNotFoundError):
        store, inner = storage.filesystem(url)
        store.invalidate_cache(inner)
        return {info["name"].rpartition("/")[2]: _of_object(info) for info in store.ls(inner, detail=True)}
    return {}


def _of_object(info: dict[str, Any]) -> Stamp | None:
    version = next((info[key] for key in _VERSION_KEYS if info.get(key)), "")
    return Stamp(int(info["size"]), str(version)) if info["type"] == "file" else None
