"""The state folder's database: its format, and opening it without harming what is there."""

import contextlib
import os
import sqlite3
from collections.abc import Iterator
from pathlib import Path

from promptmill.errors import StateError
from promptmill.locks import NO_LOCKS, holding_against_all_hosts
from promptmill.protocol.rows import CUT, FAILED

FILE = "broker.db"
_LOCK = "broker.lock"
FORMAT = 2
_APPLICATION_ID = int.from_bytes(b"PMil")

_CUT_OFFS = f"create index cut_offs on outputs(outcome, request) where outcome = {CUT};"

SCHEMA = f"""
pragma application_id = {_APPLICATION_ID};
pragma user_version = {FORMAT};
create table models(name text primary key, state blob);
create table weights(model text primary key, digest text);
create table jobs(
    number integer primary key, id text not null, name text, tenant text not null, model text not null,
    priority integer, origin text, created_at real, expires_at real, halted text, closed integer,
    total integer, completed integer, failed integer, cut_off integer,
    prompt_tokens integer, cached_tokens integer, output_tokens integer,
    last_cursor integer, concurrency integer, kills integer, weights text
);
create table batches(
    job integer, key text, first integer, count integer, digest blob, expires_at real, primary key(job, key)
) without rowid;
create index passing_batches on batches(expires_at) where expires_at is not null;
create table requests(
    address integer primary key, ticket integer, segment integer, key blob, max_tokens integer,
    metadata blob, body blob, metadata_crc integer, body_crc integer
);
create table queue(
    job integer, segment integer, key blob, row integer, primary key(job, segment, key, row)
) without rowid;
create table strikes(job integer, ticket integer, strikes integer, primary key(job, ticket)) without rowid;
create table outputs(address integer primary key, request integer unique, outcome integer, body blob, body_crc integer);
create index failures on outputs(request) where outcome = {FAILED};
{_CUT_OFFS}
create table documents(
    id text primary key, tenant text, shelf text, label text, version integer, expires_at real, value blob
);
create index shelves on documents(shelf, id);
create index tenants on documents(tenant, shelf, id);
create index labels on documents(shelf, label, id);
create index expiries on documents(expires_at) where expires_at is not null;
create table chunks(document text, number integer, data blob, primary key(document, number));
"""

# From each earlier format to the next. The rows that format 1 stored have no checksums, and are taken as they are.
_MIGRATIONS = {
    1: f"""alter table requests add column metadata_crc integer;
          alter table requests add column body_crc integer;
          alter table outputs add column body_crc integer;
          {_CUT_OFFS}""",
}


@contextlib.contextmanager
def open_database(folder: Path) -> Iterator[sqlite3.Connection]:
    """While it is open, any failure of the database becomes a StateError."""
    path = folder / FILE
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise StateError(f"cannot make the state folder {folder}: {error.strerror}") from None
    try:
        with _owning(folder), contextlib.closing(_connect(path)) as db:
            # Exclusive comes first: WAL then needs no shared memory, which network file systems lack.
            db.execute("pragma locking_mode = exclusive")
            stored_format = _check_format(db, path)
            db.executescript(
                """pragma journal_mode = wal; pragma synchronous = full; pragma cache_size = -16384;
                   pragma wal_autocheckpoint = 8192; pragma journal_size_limit = 67108864;
                   begin exclusive; commit;"""
            )
            for old in range(stored_format, FORMAT):
                db.executescript(f"begin; {_MIGRATIONS[old]} pragma user_version = {old + 1}; commit;")
            yield db
    except sqlite3.DatabaseError as error:
        raise StateError(_explain(error, path)) from None


def remove_database(folder: Path) -> None:
    """With its log, and the locks that a killed broker has left."""
    lock = folder / _LOCK
    for path in [*folder.glob(f"{FILE}*"), lock, lock.with_suffix(".lease")]:
        path.unlink(missing_ok=True)


@contextlib.contextmanager
def _owning(folder: Path) -> Iterator[None]:
    """SQLite's own lock does not reach other hosts on every network file system."""
    with contextlib.ExitStack() as stack:
        try:
            is_ours = stack.enter_context(holding_against_all_hosts(folder / _LOCK))
        except OSError as error:
            reason = f"cannot write to {folder} ({error.strerror})"
            raise StateError(_cannot_lock(folder) if error.errno in NO_LOCKS else reason) from None
        if not is_ours:
            raise StateError(f"{folder} is in use by another broker")
        yield


def _connect(path: Path) -> sqlite3.Connection:
    if not path.exists():
        _create(path)
    return sqlite3.connect(path, timeout=2)


def _create(path: Path) -> None:
    """It appears whole, so an empty file can only be a damaged one."""
    draft = path.with_suffix(f".{os.getpid()}.new")
    try:
        with contextlib.closing(sqlite3.connect(draft)) as db:
            # Incremental vacuum lets the file shrink on a full disk.
            db.executescript(f"pragma auto_vacuum = incremental; begin; {SCHEMA} commit;")
        if not path.exists():
            draft.rename(path)
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()


def _check_format(db: sqlite3.Connection, path: Path) -> int:
    (application,) = db.execute("pragma application_id").fetchone()
    (version,) = db.execute("pragma user_version").fetchone()
    if application != _APPLICATION_ID or version < 1:
        raise sqlite3.DatabaseError("it is not a promptmill database")
    if version > FORMAT:
        raise StateError(f"{path} has format {version}, and this release reads up to {FORMAT}: upgrade promptmill")
    return int(version)


def _explain(error: sqlite3.DatabaseError, path: Path) -> str:
    name = getattr(error, "sqlite_errorname", "")
    if name.startswith(("SQLITE_BUSY", "SQLITE_LOCKED")):
        return f"{path.parent} is in use by another broker"
    if name.startswith("SQLITE_IOERR") and name.endswith("LOCK"):
        return _cannot_lock(path.parent)
    if name.startswith(("SQLITE_FULL", "SQLITE_IOERR")):
        return (
            f"cannot write to {path} ({error}): the disk is probably full. "
            "What was acknowledged is kept; make room and start again"
        )
    if name.startswith(("SQLITE_CANTOPEN", "SQLITE_READONLY", "SQLITE_PERM")):
        return f"cannot write to {path.parent} ({error})"
    return f"{path} is damaged ({error}). It was left as it is: restore it, or use another state folder"


def _cannot_lock(folder: Path) -> str:
    return f"the file system of {folder} cannot lock files: give --state a folder on a local disk"
