"""Feeds one stored job to the scheduler from disk, in prefix order, and writes its outputs back.

The queue on disk is sorted by (segment, key). A cursor moves through it, and new rows join the segment
after the cursor's, so that rows with high keys are never starved. The exception is the rest of a list or
a file that is still arriving: whatever of it sorts ahead of the cursor joins the running segment,
where it meets the rows that share its prefix.
"""

from promptmill.protocol.rows import INDEX_MASK, Output, Request, Row

from .fleet import Fleet
from .state import Job
from .store import Place, Store, StoredJob

# Dispatch waits for the first part of a list or a file: unsorted rows sent early waste the cache.
PAUSE_S = 0.5
GATHER_S = 3.0


class Feeder:
    def __init__(self, record: StoredJob, store: Store, fleet: Fleet) -> None:
        self._record, self._store, self._fleet = record, store, fleet
        self.job = Job(record.id, record.model, record.priority, record.tenant, concurrency=record.concurrency)
        self._cursor = Place(store.first_segment(record) - 1, b"", -1)
        self._started = False
        self._segments: dict[int, int] = {}  # of the tickets in the window
        self._strikes = store.strikes(record)
        self._first_added_at: float | None = None
        self._gather_until = 0.0
        fleet.add_job(self.job)
        self.recount()

    @property
    def next_segment(self) -> int:
        return self._cursor.segment + 1

    def segments_for(self, rows: list[Row], *, bulk: bool) -> list[int]:
        if not (bulk and self._started):
            return [self.next_segment] * len(rows)
        return [self._cursor.segment + (row.key < self._cursor.key) for row in rows]

    def note_arrival(self, now: float, *, more_coming: bool) -> None:
        if self._first_added_at is None:
            self._first_added_at = now
        gathering = more_coming and not self._started
        self._gather_until = min(now + PAUSE_S, self._first_added_at + GATHER_S) if gathering else 0.0
        self.recount()

    def recount(self) -> None:
        self.job.upstream = self._record.unfinished - len(self.job.entries)
        self._fleet.of(self.job).wake(self.job)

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
        self._fleet.of(self.job).feed(self.job, [request for _, request in found], self._strikes)
        self.recount()
