"""A database for one process's own use, for whatever grows with the input and so must not be held in memory."""

import errno
import sqlite3
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from pathlib import Path

from promptmill.errors import StateError

_ROWS_A_STATEMENT = 256


def connect(path: str | Path, busy_s: float = 5.0) -> sqlite3.Connection:
    """A connection for any thread, on which the caller begins each transaction. Text may be a `file:` URI."""
    # Each length of a batch makes another statement, and one that is cached holds on to its last values.
    return sqlite3.connect(
        path, timeout=busy_s, isolation_level=None, check_same_thread=False, cached_statements=8, uri=True
    )


def scratch_db(schema: str, folder: Path | None = None) -> sqlite3.Connection:
    """It has no name on the disk, so it is gone when it is closed or its process dies. Any thread may use it."""
    with tempfile.NamedTemporaryFile(dir=folder, prefix="promptmill-") as file:
        db = connect(file.name)
        # One transaction that never ends, so that pages are written only when the cache is full.
        db.executescript(f"pragma journal_mode = off; pragma synchronous = off; pragma cache_size = -2048; {schema}")
        db.execute("begin exclusive")
    return db


def insert_rows(db: sqlite3.Connection, insert_into: str, rows: Sequence[Sequence[object]]) -> None:
    """Many rows to a statement. `executemany` lets go of the GIL for each row, and then waits to get it back."""
    for start in range(0, len(rows), _ROWS_A_STATEMENT):
        some = rows[start : start + _ROWS_A_STATEMENT]
        marks = f"({','.join('?' * len(some[0]))})"
        db.execute(f"{insert_into} values {','.join([marks] * len(some))}", [*chain.from_iterable(some)])


def disk_advice(error: Exception) -> str:
    """What to add to the message of a failed write."""
    is_full = getattr(error, "sqlite_errorname", "").startswith(("SQLITE_FULL", "SQLITE_IOERR"))
    is_full |= getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
    return ". The disk is probably full: make room, and start again" if is_full else ""


@contextmanager
def failing_as_state_error() -> Iterator[None]:
    """A scratch database fails only with its disk."""
    try:
        yield
    except (sqlite3.Error, OSError) as error:
        raise StateError(f"cannot hold the run's rows on the disk: {error}{disk_advice(error)}") from None
