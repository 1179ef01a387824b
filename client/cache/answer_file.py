"""One SQLite file of kept answers. One process at a time adds to it, and any number may read it."""

import sqlite3
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from operator import itemgetter
from pathlib import Path
from typing import Any, NamedTuple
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
_SELECT = "select key, cast(stamp as blob), outcome, cast(body as blob), kept_at, crc from answers"
_NEXT_KEYS = "select distinct key from answers where key > ? order by key limit 1024"


class CacheEntry(NamedTuple):
    """An answer, as a worker packed it."""

    key: bytes
    fingerprint: str
    outcome: int
    body: bytes
    kept_at: float = 0.0  # when it was first kept, in seconds since 1970. It is 0 until then.


class AnswerFile:
    """The file has a rollback journal, since a write-ahead log does not work over NFS.

    Unless it `stays_open`, it is opened for each use, so that a process can read more files than it may hold open.
    """

    def __init__(self, path: Path, *, stays_open: bool = True) -> None:
        self.path, self.stays_open = path, stays_open
        self._db: sqlite3.Connection | None = None

    def close(self) -> None:
        """It is opened again if it is used again."""
        if self._db:
            self._db.close()
            self._db = None

    def is_set_up(self) -> bool:
        """False for a file whose writer has only just made it."""
        with self._opened() as db:
            [(version,)] = db.execute("pragma user_version")
        if version > FORMAT:
            raise StateError(
                f"{self.path} has format {version}, and this release reads up to {FORMAT}: upgrade promptmill"
            )
        return bool(version)

    def set_up(self) -> None:
        """Make the file and its table if need be. Call this before the first `add`."""
        self._db = self._db or connect(self.path, _BUSY_S)
        if not self.is_set_up():
            self._db.executescript(_SCHEMA)
        self._db.executescript("pragma synchronous = extra; pragma cache_size = -8192")

    def find(self, keys: Sequence[bytes], *, as_prefixes: bool = False) -> list[CacheEntry]:
        """Every answer that has one of these keys, or else one and a text after it. A damaged one is left out."""
        found: list[CacheEntry] = []
        with self._transaction("begin") as db:
            for start in range(0, len(keys), _ROWS_A_STATEMENT):
                some = keys[start : start + _ROWS_A_STATEMENT]
                if as_prefixes:
                    ranges = f"(values {','.join(['(?, ?)'] * len(some))})"
                    ends = [end for key in some for end in (key, key + b"\xff")]  # No text has that byte.
                    found += _intact(db.execute(f"{_SELECT} join {ranges} on key between column1 and column2", ends))
                else:
                    found += _intact(db.execute(f"{_SELECT} where key in ({_marks(some)})", some))
        return found

    def entries(self) -> Iterator[CacheEntry]:
        """Every answer but the damaged ones."""
        with self._opened() as db:
            yield from _intact(db.execute(_SELECT))

    def add(self, answers: Sequence[CacheEntry]) -> None:
        """They are on the disk when this returns. Each replaces an older one that has its key and its fingerprint."""
        now = time.time()
        rows = [(*kept[:3], kept.kept_at or now, _checksum(kept), kept.body) for kept in answers]
        rows.sort(key=itemgetter(0))  # Each page of the index is then read and written once.
        with self._transaction("begin immediate") as db:
            insert_rows(db, "replace into answers", rows)

    def sizes(self) -> Iterator[tuple[float, str, int]]:
        """When each answer was kept, its fingerprint and its bytes, oldest first."""
        with self._opened() as db:
            rows = db.execute("select kept_at, stamp, length(body) from answers order by kept_at")
            return rows if self.stays_open else iter(rows.fetchall())

    def has_model_answers(self) -> bool:
        """Whether it holds an answer under a model's fingerprint, whose parts have a bar between them."""
        with self._opened() as db:
            return bool(db.execute("select 1 from answers where stamp like '%|%' limit 1").fetchall())

    def has_old_keys(self) -> bool:
        """Whether it holds a key of release 0.2, which began with a small letter."""
        query = "select 1 from answers where key between ? and ? and length(key) = 17 limit 1"
        with self._opened() as db:
            return bool(db.execute(query, (b"a", b"s")).fetchall())

    def rewrite(self, changed: Callable[[CacheEntry], CacheEntry]) -> None:
        """Replace each answer by what `changed` makes of it, and leave nothing of the old ones in the file."""
        with self._opened() as db:
            last = b""
            while keys := [key for (key,) in db.execute(_NEXT_KEYS, (last,))]:
                found, last = self.find(keys), keys[-1]
                self.add([new for old, new in zip(found, map(changed, found), strict=True) if new != old])
            db.execute("vacuum")

    def remove_up_to(self, kept_at: float) -> int:
        """Remove the answers that are this old, and give their space back. Returns how many there were."""
        with self._opened() as db:
            removed = db.execute("delete from answers where kept_at <= ?", (kept_at,)).rowcount
            db.executescript("pragma incremental_vacuum")
        return removed

    @contextmanager
    def _opened(self) -> Iterator[sqlite3.Connection]:
        # With this mode, a file that has been removed meanwhile is not made again.
        self._db = self._db or connect(f"{self.path.absolute().as_uri()}?mode=rw", _BUSY_S)
        try:
            yield self._db
        finally:
            if not self.stays_open:
                self.close()

    @contextmanager
    def _transaction(self, begin: str) -> Iterator[sqlite3.Connection]:
        """Over NFS each one costs round trips, so a batch gets one."""
        with self._opened() as db, db:
            db.execute(begin)
            yield db


def _intact(rows: Iterable[tuple[Any, ...]]) -> Iterator[CacheEntry]:
    for key, fingerprint, outcome, body, kept_at, crc in rows:
        name = (fingerprint or b"").decode(errors="replace")
        entry = CacheEntry(key, name, outcome, body, kept_at if isinstance(kept_at, float) else 0.0)
        if body and crc == _checksum(entry):
            yield entry


def _checksum(kept: CacheEntry) -> int:
    return crc32(kept.body, crc32(repr(kept[:3]).encode()))


def _marks(values: Sequence[object]) -> str:
    return ",".join("?" * len(values))
