"""One page of a stored job's outputs, in input order or in the order that they finished."""

from typing import NamedTuple

from promptmill.errors import JobError
from promptmill.protocol import limits
from promptmill.protocol.bodies import error_body
from promptmill.protocol.messages import BrowseRows, ReadRows

from ..scheduling.crash_isolation import KILLS_A_JOB
from ..status import state_of
from ..storage.store import Store, Stored, StoredJob

_CANCELLED = error_body("cancelled", "the job was cancelled before this row finished")


class Page(NamedTuple):
    rows: list[Stored]
    next: int | None  # where to go on; None at the end


def read(store: Store, record: StoredJob, call: ReadRows) -> Page | None:
    """None if the reader has to wait."""
    page = _by_cursor(store, record, call) if call.order == "finished" else _by_index(store, record, call)
    if page:
        return page
    state = state_of(record)
    if state == "stopped" and call.wait:
        raise JobError(
            f"job {record.name!r} stopped, since {KILLS_A_JOB} of its rows killed the engine; retry resumes it",
            "stopped",
        )
    return None if state == "running" and call.wait else Page([], None)


def browse(store: Store, record: StoredJob, call: BrowseRows) -> tuple[list[tuple[Stored, bytes]], int | None]:
    """Each row with its request, and the index of the next one."""
    rows, size_bytes = list[tuple[Stored, bytes]](), 0
    for row in store.selected(record, call.selection, call.start, call.limit, backwards=call.backwards):
        request = store.request_body(record, row.row) if call.with_requests else b""
        size_bytes += len(request) + len(row.body or b"") + len(row.metadata)
        if rows and size_bytes > limits.BATCH_BYTES:
            return rows, row.row
        rows.append((row, request))
    if not rows:
        return rows, None
    after = rows[-1][0].row + (-1 if call.backwards else 1)
    following = store.selected(record, call.selection, after, 1, backwards=call.backwards)
    return rows, following[0].row if following else None


def _by_cursor(store: Store, record: StoredJob, call: ReadRows) -> Page | None:
    rows = store.by_cursor(record, call.start, call.limit)
    return Page(rows, (rows[-1].cursor or 0) + 1) if rows else None


def _by_index(store: Store, record: StoredJob, call: ReadRows) -> Page | None:
    if call.start >= record.total:
        return None
    if not call.wait:
        rows = store.by_index(record, call.start, call.limit)
        return Page([row for row in rows if row.body is not None], rows[-1].row + 1) if rows else None
    cancelled = state_of(record) == "cancelled"
    # Every output wakes a waiting reader, so it must be cheap to see that its next row is still out.
    rows = store.by_index(record, call.start, call.limit if cancelled or store.has_output(record, call.start) else 1)
    if not rows or rows[0].row != call.start:
        raise JobError(f"row {call.start} of job {record.name!r} was trimmed", "trimmed")
    ready: list[Stored] = []
    for row in rows:
        if row.row != call.start + len(ready) or (row.body is None and not cancelled):
            break
        ready.append(row if row.body is not None else row._replace(body=_CANCELLED))
    return Page(ready, call.start + len(ready)) if ready else None
