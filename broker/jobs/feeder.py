"""Feeds one stored job to the scheduler from disk, in running order, and writes its outputs back.

The queue on disk is sorted by (segment, key), and a cursor moves through it. A segment is the number of a
pass times `RANKS`, plus a rank from `protocol/order.py`. New rows join the pass after the cursor's, so that
rows which sort last are never starved. The exception is the rest of a list or a file that is still arriving:
whatever of it sorts ahead of the cursor joins the running pass, where it meets the rows that share its prefix.
"""

from promptmill.protocol.order import FAMILY_KEY_BYTES, RANKS, FirstRows, ranks
from promptmill.protocol.rows import INDEX_MASK, Output, Request, Row
from promptmill.protocol.work import Work, work_of

from ..models.registry import ModelRegistry
from ..scheduling.state import Job
from ..storage.store import Place, Store, StoredJob

# Dispatch waits for the first part of a list or a file: unsorted rows sent early waste the cache.
PAUSE_S = 0.5
GATHER_S = 3.0
# The ranks of this many families are kept in memory while a job's rows arrive. Forgetting one can only split it.
_FAMILIES = 100_000
_MOST_MOVED_ROWS = 256  # a larger family keeps its rank, since moving it would hold up the broker
_ROWS_A_COUNT = 2000


class Feeder:
    def __init__(self, record: StoredJob, store: Store, registry: ModelRegistry) -> None:
        self._record, self._store, self._registry = record, store, registry
        self.job = Job(record.id, record.model, record.priority, record.tenant, concurrency=record.concurrency)
        self._cursor = Place(store.first_segment(record) // RANKS * RANKS - 1, b"", -1)
        self._started = False
        self._segments: dict[int, int] = {}  # of the tickets in the window
        self._families: dict[bytes, int] = {}  # the segment of each
        self.damaged: list[int] = []  # tickets in the window that must fail before they are dispatched
        self._strikes = store.strikes(record)
        self._first_added_at: float | None = None
        self._first_rows = FirstRows()
        self._gather_until = 0.0
        self._counted_rows, self._work = 0, Work()  # the unfinished work among the first rows
        registry.add_job(self.job)
        self.recount()

    @property
    def next_segment(self) -> int:
        """The first one of the next pass."""
        return (self._cursor.segment // RANKS + 1) * RANKS

    def segments_for(self, rows: list[Row], *, bulk: bool) -> list[int]:
        """Where new rows join the queue. Their families may move forward with them."""
        if len(self._families) > _FAMILIES:
            self._families.clear()
        self._first_rows.add(rows)
        next_pass, segments, seen = self.next_segment, [], set()
        may_join, cursor = bulk and self._started, self._cursor[:2]
        for row, rank in zip(rows, ranks(rows), strict=True):
            family = row.key[:FAMILY_KEY_BYTES]
            known = self._families.get(family)
            if known is not None and known > next_pass + rank and family not in seen:
                seen.add(family)
                known = self._move_forward(family, known, next_pass + rank)
            if known is not None and known >= next_pass:
                segment = known
            else:
                in_this_pass = next_pass - RANKS + (rank if known is None else known % RANKS)
                segment = in_this_pass if may_join and (in_this_pass, row.key) >= cursor else next_pass + rank
            if family:
                self._families[family] = segment
            segments.append(segment)
        return segments

    def _move_forward(self, family: bytes, old: int, new: int) -> int:
        """A family that is still waiting has gained a longer answer. Returns the segment that it now has."""
        is_whole_key = len(family) < FAMILY_KEY_BYTES  # longer keys that begin with it are other families
        last_key = family if is_whole_key else family.ljust(256, b"\xff")
        tickets = self._store.move(self._record, (family, last_key), old, new, _MOST_MOVED_ROWS)
        self._segments.update(dict.fromkeys(self._segments.keys() & tickets, new))
        return new if tickets else old

    def note_arrival(self, now: float, *, more_coming: bool) -> None:
        if self._first_added_at is None:
            self._first_added_at = now
        if self._record.closed:
            self._families.clear()
        gathering = more_coming and not (self._started or self._first_rows.need_no_sorting)
        self._gather_until = min(now + PAUSE_S, self._first_added_at + GATHER_S) if gathering else 0.0
        self.recount()

    def recount(self) -> None:
        self.job.upstream = self._record.unfinished - len(self.job.entries)
        self._registry.of(self.job).wake(self.job)

    def count_some_work(self) -> None:
        """One step towards knowing a closed job's `work_left`. All at once would hold up the broker."""
        start, end = self._counted_rows, min(self._counted_rows + _ROWS_A_COUNT, self._record.total)
        self._counted_rows, self._work = end, self._work.plus(self._store.unfinished_work(self._record, start, end))
        if end == self._record.total:
            self.job.work_left = self._work

    def note_retry(self) -> None:
        """Failed rows were queued again."""
        self._counted_rows, self._work, self.job.work_left = 0, Work(), None
        self.recount()

    def top_up(self, wanted: int, spare: int, size_bytes: int, now: float) -> None:
        """See that `wanted` requests wait in the window. When reading, read `spare` more."""
        job = self.job
        while job.upstream and now >= self._gather_until:
            missing = wanted - len(job.backlog.queue)
            if missing <= 0 or (job.backlog.queue and job.size_bytes > size_bytes):
                break
            found = self._store.queued_after(self._record, self._cursor, missing + spare)
            segment, last = found[-1]
            self._cursor, self._started = Place(segment, last.key, last.ticket & INDEX_MASK), True
            self._feed(found)

    def adopt(self, tickets: list[int]) -> list[int]:
        """Bring what a worker says it holds into the window. Returns the tickets that are done."""
        unknown = [ticket for ticket in tickets if ticket not in self.job.entries]
        self._feed([found for ticket in unknown for found in self._store.unfinished(self._record, ticket)])
        return [ticket for ticket in unknown if ticket not in self.job.entries]

    def keep(self, outputs: list[Output]) -> None:
        """Store those that are the first for their request. The caller tells the scheduler."""
        entries, first, places = self.job.entries, [], []
        for output in outputs:
            ticket = output.ticket
            if (segment := self._segments.pop(ticket, None)) is not None:
                first.append(output)
                places.append((segment, entries[ticket].request.key, ticket & INDEX_MASK))
        counted = [entries[o.ticket].request for o in first if o.ticket & INDEX_MASK < self._counted_rows]
        self._work = self._work.minus(work_of(counted))
        self.job.work_left = self._work if self.job.work_left else None
        before = self._record.output_tokens
        self._store.finish(self._record, first, places)
        self.job.output_tokens += self._record.output_tokens - before
        if self._strikes:
            self._store.clear_strikes(self._record, [o.ticket for o in first if self._strikes.pop(o.ticket, 0)])

    def strike(self, strikes: dict[int, int]) -> None:
        self._strikes.update(strikes)
        self._store.set_strikes(self._record, strikes)

    def _feed(self, found: list[tuple[int, Request]]) -> None:
        self._segments.update({request.ticket: segment for segment, request in found})
        self.damaged += [request.ticket for _, request in found if not request.body]
        self._registry.of(self.job).feed(self.job, [request for _, request in found], self._strikes)
        self.recount()
