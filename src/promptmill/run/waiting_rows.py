"""The requests that wait for the pool, sorted on the disk so that rows from all over a large input run together.

A cursor moves through them in the order of `protocol/order.py`. One that arrives ahead of the cursor meets those that
share its prefix. The others run once the cursor has reached the end, and has started again.
"""

from collections.abc import Iterator, Sequence
from pathlib import Path

from promptmill.protocol import limits
from promptmill.protocol.order import FAMILY_KEY_BYTES, RANKS, FirstRows, ranks
from promptmill.protocol.rows import Row
from promptmill.protocol.work import Work, work_of
from promptmill.scratch_db import insert_rows, scratch_db

_SCHEMA = """
    create table rows (number integer primary key, max_tokens, metadata, body, luggage);
    create table queue (rank, key, number, primary key (rank, key, number)) without rowid;
"""
_START = -1, b"", -1
# The ranks of this many families are kept in memory. Forgetting one can only split it.
_FAMILIES = 100_000
_ROWS_A_QUERY = 500


def rows_to_have_out(window: int, *, is_reading: bool) -> int:
    """While the input is read, a request goes only when the workers want it, since its fellows may be still to come."""
    return window - limits.LEAST_WINDOW_ROWS if is_reading else max(window, limits.LEAST_WINDOW_ROWS)


class WaitingRows:
    """Each request has `luggage`, which stays on the disk until its answer has come."""

    def __init__(self, folder: Path | None) -> None:
        self._db = scratch_db(_SCHEMA, folder)
        self._added = self.count = 0
        self.work = Work()  # of those that wait
        self.first_rows = FirstRows()
        self._cursor, self._group = _START, 0
        self._limits: set[int] = set()  # Families matter only once the requests differ in their `max_tokens`.
        self._families: dict[bytes, int] = {}

    def add(self, requests: Sequence[Row], luggage: Sequence[bytes], group: int = 0) -> None:
        """Queue the requests. Those of a `group` run before those of any higher one, which must be added later."""
        if group != self._group:
            # The cursor goes back for what the last group has behind it.
            self._cursor, self._group, self._families = _START, group, {}
        if len(self._families) > _FAMILIES:
            self._families.clear()
        if len(self._limits) < 2:
            self._limits.update(request.max_tokens for request in requests)
        self.first_rows.add(requests)
        rows, places = [], []
        for request, rank, its_luggage in zip(requests, ranks(requests), luggage, strict=True):
            self._added += 1
            rows.append((self._added, request.max_tokens, request.metadata, request.body, its_luggage))
            places.append((self._rank_of_family(request.key, group * RANKS + rank), request.key, self._added))
        insert_rows(self._db, "insert into rows", rows)
        insert_rows(self._db, "insert into queue", places)
        self.count, self.work = self.count + len(rows), self.work.plus(work_of(requests))

    def take(self, most_rows: int, most_bytes: int) -> list[tuple[int, Row]]:
        """The next requests, each with its number. The last of them may pass the limit on bytes."""
        taken: list[tuple[int, Row]] = []
        while self.count and len(taken) < most_rows and most_bytes > 0:
            start = self._cursor
            query = """select rank, key, number, max_tokens, metadata, body from queue cross join rows using (number)
                       where (rank, key, number) > (?, ?, ?) order by rank, key, number limit ?"""
            found = self._db.execute(query, (*start, most_rows - len(taken)))
            for rank, key, number, max_tokens, metadata, body in found:
                taken.append((number, Row(key, max_tokens, body, metadata)))
                self._cursor, most_bytes = (rank, key, number), most_bytes - len(body)
                if most_bytes <= 0:
                    break
            found.close()
            passed = "(rank, key, number) > (?, ?, ?) and (rank, key, number) <= (?, ?, ?)"
            self.count -= self._db.execute(f"delete from queue where {passed}", (*start, *self._cursor)).rowcount
            if self._cursor == start:
                self._cursor = _START
        self.work = self.work.minus(work_of([request for _, request in taken]))
        return taken

    def luggage_of(self, numbers: Sequence[int]) -> Iterator[tuple[int, bytes]]:
        """Each number with its luggage, which is then forgotten. A cross join keeps their order."""
        for start in range(0, len(numbers), _ROWS_A_QUERY):
            listed = ",".join(f"({number})" for number in numbers[start : start + _ROWS_A_QUERY])
            query = f"select number, luggage from (values {listed}) cross join rows on number = column1"
            yield from self._db.execute(query)
            self._db.execute(f"delete from rows where number in (values {listed})")

    def close(self) -> None:
        """Give the disk's space back."""
        self._db.close()

    def _rank_of_family(self, key: bytes, rank: int) -> int:
        """A family stays together, and moves forward if it gains a longer answer before the cursor is there."""
        if len(self._limits) < 2 or not (family := key[:FAMILY_KEY_BYTES]):
            return rank
        known = self._families.setdefault(family, rank)
        if self._cursor[0] < rank < known:
            is_whole_key = len(family) < FAMILY_KEY_BYTES  # longer keys that begin with it are other families
            last_key = family if is_whole_key else family.ljust(256, b"\xff")
            move = "update queue set rank = ? where rank = ? and key between ? and ?"
            self._db.execute(move, (rank, known, family, last_key))
            self._families[family] = rank
        return self._families[family]
