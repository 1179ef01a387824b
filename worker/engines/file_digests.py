"""The digest of every byte of a file. A large file is hashed in parallel, and only once on each machine."""

import os
import re
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from functools import lru_cache, partial
from pathlib import Path
from typing import NamedTuple

from blake3 import blake3
from filelock import FileLock

from promptmill.durable import replace_file

from ..machine import usable_cores

# One thread hashes one piece. The digest is made of those of the pieces, so this size must never change.
_PIECE_BYTES = 2**26
_READ_BYTES = 2**24  # Each read waits for Python's global lock, which a loading engine keeps busy.
_MOST_THREADS = 16
_SMALL_BYTES = 2**20  # Hashing this much takes less time than looking it up.
_SHA256 = re.compile("[0-9a-f]{64}")


class FileState(NamedTuple):
    """Whatever writes to a file changes this. A program can put the time of modification back, but not `changed_ns`."""

    path: str
    size_bytes: int
    inode: int
    modified_ns: int
    changed_ns: int

    @classmethod
    def of(cls, path: str | Path) -> "FileState":
        """Of the file itself, if `path` is a link to it."""
        stat = os.stat(path)  # noqa: PTH116, since this runs for each request that has an adapter
        return cls(str(path), stat.st_size, stat.st_ino, stat.st_mtime_ns, stat.st_ctime_ns)


def digest_of_text(text: str) -> str:
    """Short enough to go with every answer."""
    return blake3(text.encode(errors="surrogatepass")).hexdigest(8)


def digest_of_file(path: Path) -> str:
    """A copy of the file has the same digest, wherever it is."""
    state = FileState.of(path.resolve())
    _wait_until_a_write_would_show(state)
    return _hashed(state) if state.size_bytes <= _SMALL_BYTES else _remembered(state)


def _wait_until_a_write_would_show(state: FileState) -> None:
    """A file system's clock moves in ticks, and a second write within one tick leaves the times as they were."""
    tick_s = 1.0 if state.changed_ns % 10**9 == 0 else 0.02
    age_s = time.time() - state.changed_ns / 1e9
    if abs(age_s) < tick_s:
        time.sleep(tick_s - age_s)


@lru_cache(maxsize=4096)
def _remembered(state: FileState) -> str:
    """The digest is noted in the user's cache folder. Where that cannot be written, each process hashes the file."""
    with ExitStack() as stack:
        note = _note_for(state)
        with suppress(OSError):
            note.parent.mkdir(parents=True, exist_ok=True)
            # A machine's workers start together. One of them hashes the file, and the others wait for its note.
            stack.enter_context(FileLock(note.with_suffix(".lock"), fallback_to_soft=False))
            return note.read_text()
        digest = _hashed(state)
        if FileState.of(state.path) == state:
            with suppress(OSError):
                replace_file(note, digest.encode())
        return digest


def _note_for(state: FileState) -> Path:
    """The Hub's cache names a large file by its hash, so its note also holds where that cache is mounted elsewhere."""
    path = Path(state.path)
    is_named_by_hash = path.parent.name == "blobs" and _SHA256.fullmatch(path.name)
    known_by = (path.name, state.size_bytes, state.modified_ns) if is_named_by_hash else tuple(state)
    cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111, which never raises
    return Path(cache, "promptmill", "file-digests", digest_of_text(repr(known_by)))


def _hashed(state: FileState) -> str:
    starts = range(0, state.size_bytes, _PIECE_BYTES)
    with ThreadPoolExecutor(min(usable_cores(), _MOST_THREADS), "hash") as threads:
        return blake3(b"".join(threads.map(partial(_hashed_piece, state), starts))).hexdigest()


def _hashed_piece(state: FileState, start: int) -> bytes:
    """The file is read and not mapped, since a process dies if a file that it has mapped is cut short."""
    digest, left = blake3(), min(_PIECE_BYTES, state.size_bytes - start)
    buffer = memoryview(bytearray(min(_READ_BYTES, left)))
    with Path(state.path).open("rb") as file:
        file.seek(start)
        while count := file.readinto(buffer[:left]):
            digest.update(buffer[:count])
            left -= count
    return digest.digest()
