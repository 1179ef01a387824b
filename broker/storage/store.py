"""Stored jobs on disk. No method reads more than a batch of a job, however large the job is.

Writes gather in one transaction until `commit`. A row's place in a table is its *address*: the job's
number in the high bits, and the row's index (or, for an output, its cursor) in the low ones.

SQLite does not notice a changed byte inside a value, so each body and each row's metadata has a CRC beside it.
"""

import sqlite3
from collections.abc import Iterable
from dataclasses import dataclass, fields
from operator import attrgetter
from typing import Any, Literal, NamedTuple
from zlib import crc32

from promptmill.protocol import limits
from promptmill.protocol.bodies import error_body
from promptmill.protocol.messages import AddRows, Ending, RowSelection
from promptmill.protocol.rows import CUT, FAILED, INDEX_BITS, INDEX_MASK, Output, Request, Row
from promptmill.protocol.work import NO_LIMIT, Work

from .documents import Documents

PASSING_KEY_S = 24 * 3600  # longer than a client goes on sending one batch again
_SWEEP_ROWS = 2000
_SWEEP_ROWS_WHEN_FULL = 100  # each step must fit the little space that the reserve has freed
DAMAGED = error_body("damaged", "this row was damaged on the disk: its stored bytes do not match their checksum")
_SELECTED_OUTPUTS = {
    "finished": "outputs o cross join requests r on r.address = o.request",
    "failed": f"outputs o indexed by failures cross join requests r on r.address = o.request and outcome = {FAILED}",
    "cut_off": f"outputs o cross join requests r on r.address = o.request and outcome = {CUT}",
}


@dataclass(eq=False)
class StoredJob:
    """A row of the `jobs` table."""

    number: int
    id: str
    name: str | None  # None once it is deleted
    tenant: str
    model: str
    priority: int
    origin: str
    created_at: float
    expires_at: float | None
    halted: Literal["stopped", Ending] | None = None
    closed: bool = False
    total: int = 0
    completed: int = 0
    failed: int = 0
    cut_off: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    last_cursor: int = 0
    concurrency: int = 0
    kills: int = 0
    weights: str | None = None  # the digest of those that made its last output

    @property
    def unfinished(self) -> int:
        return self.total - self.completed - self.failed

    @property
    def base(self) -> int:
        return self.number << INDEX_BITS


_COLUMNS = [field.name for field in fields(StoredJob)]
_SAVE_RECORD = f"replace into jobs({','.join(_COLUMNS)}) values({','.join('?' * len(_COLUMNS))})"
_as_row = attrgetter(*_COLUMNS)


class Place(NamedTuple):
    """Where a request stands in its job's queue."""

    segment: int
    key: bytes
    row: int


class Stored(NamedTuple):
    """A row as a reader gets it."""

    row: int
    cursor: int | None  # None while it has no output
    body: bytes | None
    metadata: bytes


class Store:
    def __init__(self, connection: sqlite3.Connection, *, disk_is_full: bool = False) -> None:
        self._db, self.disk_is_full = connection, disk_is_full
        self._sweep_rows = _SWEEP_ROWS_WHEN_FULL if disk_is_full else _SWEEP_ROWS
        self.documents = Documents(connection)
        self._changed: dict[StoredJob, None] = {}

    def commit(self) -> None:
        if self._changed:
            self._db.executemany(_SAVE_RECORD, map(_as_row, self._changed))
            self._changed.clear()
        self._db.commit()

    def shrink(self) -> bool:
        """On a full disk, give a few unused pages back to the file system. Returns whether there may be more."""
        if not self.disk_is_full:
            return False
        (before,) = self._db.execute("pragma page_count").fetchone()
        self.commit()
        self._db.executescript(f"pragma incremental_vacuum({self._sweep_rows})")
        return bool(self._db.execute("pragma page_count").fetchone()[0] < before)

    def save(self, record: StoredJob) -> None:
        self._changed[record] = None

    def records(self) -> list[StoredJob]:
        return [StoredJob(*row) for row in self._db.execute(f"select {','.join(_COLUMNS)} from jobs order by number")]

    def models(self) -> list[str]:
        return [name for (name,) in self._db.execute("select name from models order by rowid")]

    def add_model(self, name: str) -> None:
        self._db.execute("insert or ignore into models values(?, null)", (name,))

    def states(self) -> dict[str, bytes]:
        return dict(self._db.execute("select name, state from models where state is not null"))

    def save_state(self, model: str, state: bytes) -> None:
        self._db.execute("update models set state = ? where name = ?", (state, model))

    def weights(self) -> dict[str, str]:
        return dict(self._db.execute("select model, digest from weights"))

    def save_weights(self, model: str, digest: str) -> None:
        self._db.execute("replace into weights values(?, ?)", (model, digest))

    # Requests

    def find_batch(self, record: StoredJob, key: str) -> Any:
        query = "select first, count, digest from batches where job = ? and key = ?"
        return self._db.execute(query, (record.number, key)).fetchone()

    def add_batch(self, record: StoredJob, batch: AddRows, segments: list[int], now: float) -> None:
        first, rows, expires_at = record.total, batch.rows, None if batch.keep_key else now + PASSING_KEY_S
        values = record.number, batch.key, first, len(rows), batch.digest, expires_at
        self._db.execute("insert into batches values(?,?,?,?,?,?)", values)
        record.total += len(rows)
        self._put(record, [(first + n, segments[n], row) for n, row in enumerate(rows)])

    def forget_passing_keys(self, now: float) -> None:
        """Or else a job that is fed and trimmed for months would grow all the same."""
        query = f"select job, key from batches where expires_at <= ? limit {self._sweep_rows}"
        if expired := self._db.execute(query, (now,)).fetchall():
            self._db.executemany("delete from batches where job = ? and key = ?", expired)

    def _put(self, record: StoredJob, rows: list[tuple[int, int, Row]]) -> None:
        """Each row comes with its ticket and its segment."""
        base = record.base
        self._db.executemany(
            "replace into requests values(?,?,?,?,?,?,?,?,?)",
            [
                (
                    base + (t & INDEX_MASK),
                    t,
                    s,
                    r.key,
                    r.max_tokens,
                    r.metadata,
                    r.body,
                    crc32(r.metadata),
                    crc32(r.body),
                )
                for t, s, r in rows
            ],
        )
        self._db.executemany(
            "insert into queue values(?,?,?,?)",
            [(record.number, s, r.key, t & INDEX_MASK) for t, s, r in rows if r.outcome is None],
        )
        self._add_outputs(record, [Output(t, r.outcome, 0, 0, 0, r.body) for t, _, r in rows if r.outcome is not None])

    def first_segment(self, record: StoredJob) -> int:
        (segment,) = self._db.execute("select min(segment) from queue where job = ?", (record.number,)).fetchone()
        return int(segment or 0)

    def move(self, record: StoredJob, keys: tuple[bytes, bytes], old: int, new: int, most: int) -> list[int]:
        """Move a range of keys to another segment, unless it has more than `most` rows. Returns the moved tickets."""
        in_range, values = "job = ? and segment = ? and key between ? and ?", (record.number, old, *keys)
        rows = self._db.execute(f"select row from queue where {in_range} limit ?", (*values, most + 1)).fetchall()
        if len(rows) > most:
            return []
        self._db.execute(f"update queue set segment = ? where {in_range}", (new, *values))
        addresses = [(record.base + row,) for (row,) in rows]
        self._db.executemany(f"update requests set segment = {new:d} where address = ?", addresses)
        return [self._db.execute("select ticket from requests where address = ?", at).fetchone()[0] for at in addresses]

    def queued_after(self, record: StoredJob, place: Place, count: int) -> list[tuple[int, Request]]:
        """The next unfinished requests in running order, each with its segment. A damaged one has an empty body."""
        return self._requests(
            """select r.segment, ticket, r.key, max_tokens, body_crc, body
               from queue q cross join requests r on r.address = ? + q.row
               where job = ? and (q.segment, q.key, q.row) > (?,?,?) order by q.segment, q.key, q.row limit ?""",
            (record.base, record.number, *place, count),
        )

    def unfinished(self, record: StoredJob, ticket: int) -> list[tuple[int, Request]]:
        """The request with this ticket, unless it has an output."""
        return self._requests(
            """select segment, ticket, key, max_tokens, body_crc, body from requests
               where address = ?1 and ticket = ?2 and not exists (select 1 from outputs where request = ?1)""",
            (record.base + (ticket & INDEX_MASK), ticket),
        )

    def unfinished_work(self, record: StoredJob, start: int, end: int) -> Work:
        """Of the rows from the index `start` up to `end`."""
        query = f"""select count(*), total(length(body)), total(coalesce(nullif(max_tokens, 0), {NO_LIMIT}))
                    from requests r where address >= ? and address < ?
                    and not exists (select 1 from outputs where request = r.address)"""
        return Work(*map(int, self._db.execute(query, (record.base + start, record.base + end)).fetchone()))

    def _requests(self, query: str, values: tuple[Any, ...]) -> list[tuple[int, Request]]:
        return [
            (segment, Request(ticket, key, max_tokens, body if _is_sound(body, crc) else b""))
            for segment, ticket, key, max_tokens, crc, body in self._batch(query, values)
        ]

    def _batch(self, query: str, values: tuple[Any, ...], blobs: int = 1) -> list[Any]:
        """As many of a query's rows as fit one message. Its last `blobs` columns are the large ones."""
        rows, size_bytes = [], 0
        cursor = self._db.execute(query, values)
        for row in cursor:
            rows.append(row)
            size_bytes += len(row[-1]) + (len(row[-2] or b"") if blobs > 1 else 0)
            if size_bytes >= limits.BATCH_BYTES:
                break
        cursor.close()
        return rows

    def strikes(self, record: StoredJob) -> dict[int, int]:
        return dict(self._db.execute("select ticket, strikes from strikes where job = ?", (record.number,)))

    def set_strikes(self, record: StoredJob, strikes: dict[int, int]) -> None:
        self._db.executemany("replace into strikes values(?,?,?)", [(record.number, *s) for s in strikes.items()])

    def clear_strikes(self, record: StoredJob, tickets: Iterable[int]) -> None:
        self._db.executemany("delete from strikes where job = ? and ticket = ?", [(record.number, t) for t in tickets])

    # Outputs

    def finish(self, record: StoredJob, outputs: list[Output], places: list[tuple[int, bytes, int]]) -> None:
        self._db.executemany(
            f"delete from queue where job = {record.number:d} and segment = ? and key = ? and row = ?", places
        )
        self._add_outputs(record, outputs)

    def _add_outputs(self, record: StoredJob, outputs: list[Output]) -> None:
        self.save(record)
        if not outputs:
            return
        base, first = record.base, record.base + record.last_cursor + 1
        self._db.executemany(
            "insert into outputs values(?,?,?,?,?)",
            [
                (first + n, base + (o.ticket & INDEX_MASK), o.outcome, o.body, crc32(o.body))
                for n, o in enumerate(outputs)
            ],
        )
        _, outcomes, prompt_tokens, cached_tokens, output_tokens, _ = zip(*outputs, strict=True)
        record.last_cursor += len(outputs)
        record.failed += outcomes.count(FAILED)
        record.completed += len(outputs) - outcomes.count(FAILED)
        record.cut_off += outcomes.count(CUT)
        record.prompt_tokens += sum(prompt_tokens)
        record.cached_tokens += sum(cached_tokens)
        record.output_tokens += sum(output_tokens)

    def has_output(self, record: StoredJob, index: int) -> bool:
        query = "select 1 from outputs where request = ?"
        return self._db.execute(query, (record.base + index,)).fetchone() is not None

    def by_index(self, record: StoredJob, start: int, count: int, *, backwards: bool = False) -> list[Stored]:
        """Rows from this index on, with or without an output. Trimmed ones are absent."""
        return self._stored(
            record,
            f"""select r.address - ?1, o.address - ?1, o.body_crc, metadata_crc, o.body, metadata
                from requests r left join outputs o on o.request = r.address
                where {_from_start("r.address", backwards)} limit ?4""",
            (record.base, start, INDEX_MASK, count),
        )

    def by_cursor(self, record: StoredJob, start: int, count: int) -> list[Stored]:
        return self._stored(
            record,
            """select r.address - ?1, o.address - ?1, o.body_crc, metadata_crc, o.body, metadata
               from outputs o cross join requests r on r.address = o.request
               where o.address between ?1 + ?2 and ?1 + ?3 order by o.address limit ?4""",
            (record.base, start, INDEX_MASK, count),
        )

    def selected(
        self, record: StoredJob, selection: RowSelection, start: int, count: int, *, backwards: bool
    ) -> list[Stored]:
        """By their indices. Each selection has an index, so rows that are few and far apart cost no more."""
        if selection == "all":
            return self.by_index(record, start, count, backwards=backwards)
        return self._stored(
            record,
            f"""select r.address - ?1, o.address - ?1, o.body_crc, metadata_crc, o.body, metadata
                from {_SELECTED_OUTPUTS[selection]}
                where {_from_start("o.request", backwards)} limit ?4""",
            (record.base, start, INDEX_MASK, count),
        )

    def request_body(self, record: StoredJob, index: int) -> bytes:
        """Of a row that exists. It is empty if it was damaged."""
        query = "select body, body_crc from requests where address = ?"
        body, crc = self._db.execute(query, (record.base + index,)).fetchone()
        return bytes(body) if _is_sound(body, crc) else b""

    def _stored(self, record: StoredJob, query: str, values: tuple[int, ...]) -> list[Stored]:
        rows = []
        for index, cursor, body_crc, metadata_crc, body, metadata in self._batch(query, values, blobs=2):
            has_metadata = _is_sound(metadata, metadata_crc)
            is_damaged = body is not None and not (has_metadata and _is_sound(body, body_crc))
            if is_damaged and body != DAMAGED:
                self._fail_as_damaged(record, cursor)
            rows.append(Stored(index, cursor, DAMAGED if is_damaged else body, metadata if has_metadata else b""))
        return rows

    def _fail_as_damaged(self, record: StoredJob, cursor: int) -> None:
        """It is a failed row from now on, so a retry runs it again."""
        address = record.base + cursor
        (outcome,) = self._db.execute("select outcome from outputs where address = ?", (address,)).fetchone()
        query = f"update outputs set outcome = {FAILED}, body = ?, body_crc = ? where address = ?"
        self._db.execute(query, (DAMAGED, crc32(DAMAGED), address))
        if outcome != FAILED:
            record.completed, record.failed = record.completed - 1, record.failed + 1
            record.cut_off -= outcome == CUT
            self.save(record)

    def failed_from(self, record: StoredJob, start: int) -> list[int]:
        query = f"""select request - ?1 from outputs indexed by failures where outcome = {FAILED}
                    and request between ?1 + ?2 and ?1 + ?3 order by request limit ?4"""
        return [row for (row,) in self._db.execute(query, (record.base, start, INDEX_MASK, limits.BATCH_ROWS))]

    def retry(self, record: StoredJob, index: int, segment: int) -> bool:
        """Queue a failed row again, under its next generation. False if it has not failed."""
        address = record.base + (index & INDEX_MASK)
        found = self._db.execute(
            f"""select ticket, key, max_tokens, r.body, metadata, r.body_crc, metadata_crc, r.body = o.body
                from requests r cross join outputs o on o.request = r.address
                where r.address = ? and outcome = {FAILED}""",
            (address,),
        ).fetchone()
        if found is None:
            return False
        ticket, key, max_tokens, body, metadata, body_crc, metadata_crc, is_its_error = found
        # A damaged request cannot run again, nor can a row that never was one and has its error for a body.
        if is_its_error or not (_is_sound(body, body_crc) and _is_sound(metadata, metadata_crc)):
            return False
        self._db.execute("delete from outputs where request = ?", (address,))
        record.failed -= 1
        self._put(record, [(ticket + (1 << INDEX_BITS), segment, Row(key, max_tokens, body, metadata))])
        return True

    def trim(self, record: StoredJob, cursor: int) -> bool:
        """Free some rows up to this cursor. Returns whether there may be more."""
        query = "select address, request from outputs where address between ? and ? limit ?"
        rows = self._db.execute(query, (record.base, record.base + cursor, self._sweep_rows)).fetchall()
        self._db.executemany("delete from outputs where address = ?", [row[:1] for row in rows])
        self._db.executemany("delete from requests where address = ?", [row[1:] for row in rows])
        return len(rows) == self._sweep_rows

    def sweep(self, record: StoredJob) -> bool:
        """Remove some of a deleted job. Returns whether there is more."""
        by_address = f"address between {record.base:d} and {record.base + INDEX_MASK:d}"
        by_job = f"job = {record.number:d}"
        for table, key, where in (
            ("queue", "job, segment, key, row", by_job),
            ("outputs", "address", by_address),
            ("requests", "address", by_address),
            ("batches", "job, key", by_job),
            ("strikes", "job, ticket", by_job),
        ):
            # Not `where ... in (select ...)`, for which older versions of SQLite scan the whole job each time.
            rows = self._db.execute(f"select {key} from {table} where {where} limit {self._sweep_rows}").fetchall()
            marks = ",".join("?" for _ in key.split(","))
            self._db.executemany(f"delete from {table} where ({key}) = ({marks})", rows)
            if len(rows) == self._sweep_rows:
                return True
        self._changed.pop(record, None)
        self._db.execute("delete from jobs where number = ?", (record.number,))
        return False


def _is_sound(data: bytes, crc: int | None) -> bool:
    """A flipped bit in SQLite's own header may also turn bytes into text."""
    return crc is None or (isinstance(data, bytes) and crc32(data) == crc)


def _from_start(address: str, backwards: bool) -> str:
    """The end of a query whose values are a job's first address, the index to start from, and the highest index."""
    if backwards:
        return f"{address} between ?1 and ?1 + min(?2, ?3) order by {address} desc"
    return f"{address} between ?1 + ?2 and ?1 + ?3 order by {address}"
