"""One SQLite file of kept answers. One process at a time adds to it, and any number may read it."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple
from zlib import crc32

from promptmill.errors import StateError
from promptmill.scratch_db import connect, insert_rows

FORMAT = 1

# `stamp` is the model's fingerprint.
_SCHEMA = f"""
    pragma auto_vacuum = incremental;
    begin;
    create table answers (
        key blob, stamp text, outcome integer, kept_at real, crc integer, body blob, unique (key, stamp)
    );
    pragma user_version = {FORMAT};
    commit;
"""
_BUSY_S = 600.0  # pruning a large file holds its lock for a while
_ROWS_A_STATEMENT = 128


class CacheEntry(NamedTuple):
    """An answer, as a worker packed it."""

    key: bytes
    fingerprint: str
    outcome: int
    body: bytes


class AnswerFile:
    """The file has a rollback journal, since a write-ahead log does not work over NFS."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._db = connect(path, _BUSY_S)

    def close(self) -> None:
        """The file cannot be used after this."""
        self._db.close()

    def is_set_up(self) -> bool:
        """False for a file whose writer has only just made it."""
        [(version,)] = self._db.execute("pragma user_version")
        if version > FORMAT:
            raise StateError(
                f"{self.path} has format {version}, and this release reads up to {FORMAT}: upgrade promptmill"
            )
        return bool(version)

    def set_up(self) -> None:
        """Make its table if it has none. Call this before the first `add`."""
        if not self.is_set_up():
            self._db.executescript(_SCHEMA)
        self._db.executescript("pragma synchronous = extra; pragma cache_size = -8192")

    def find(self, keys: Sequence[bytes]) -> list[tuple[float, CacheEntry]]:
        """Every answer that has one of these keys, with when it was kept. A damaged one is left out."""
        query = "select kept_at, crc, key, cast(stamp as blob), outcome, cast(body as blob) from answers where key in"
        found = []
        with self._transaction("begin"):
            for start in range(0, len(keys), _ROWS_A_STATEMENT):
                some = keys[start : start + _ROWS_A_STATEMENT]
                for kept_at, crc, key, model, outcome, body in self._db.execute(f"{query} ({_marks(some)})", some):
                    entry = CacheEntry(key, (model or b"").decode(errors="replace"), outcome, body)
                    if body and crc == _checksum(entry):
                        found.append((kept_at if isinstance(kept_at, float) else 0.0, entry))
        return found

    def add(self, answers: Sequence[CacheEntry]) -> None:
        """They are on the disk when this returns."""
        rows = [(*kept[:3], time.time(), _checksum(kept), kept.body) for kept in answers]
        with self._transaction("begin immediate"):
            insert_rows(self._db, "replace into answers", rows)

    def sizes(self) -> Iterator[tuple[float, str, int]]:
        """When each answer was kept, its fingerprint and its bytes, oldest first."""
        return self._db.execute("select kept_at, stamp, length(body) from answers order by rowid")

    def remove_up_to(self, kept_at: float) -> int:
        """Remove the answers that are this old, and give their space back. Returns how many there were."""
        removed = self._db.execute("delete from answers where kept_at <= ?", (kept_at,)).rowcount
        self._db.executescript("pragma incremental_vacuum")
        return removed

    @contextmanager
    def _transaction(self, begin: str) -> Iterator[None]:
        """Over NFS each one costs round trips, so a batch gets one."""
        self._db.execute(begin)
        with self._db:
            yield


def _checksum(kept: CacheEntry) -> int:
    return crc32(kept.body, crc32(repr(kept[:3]).encode()))


def _marks(values: Sequence[object]) -> str:
    return ",".join("?" * len(values))
