"""The one interface to a job in the broker's store. It deals in encoded rows, and is not public."""

import asyncio
import hashlib
import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable
from itertools import chain, islice
from numbers import Integral
from typing import Any, Literal, cast

from promptmill.errors import JobError, UsageError
from promptmill.protocol import limits
from promptmill.protocol import messages as m
from promptmill.protocol.job_status import JobStatus
from promptmill.protocol.rows import Row, row_size

from ..call_options import check_seconds
from .stored_result import BrowsedRow, FinishedRow

Order = Literal["input", "finished"]
_PAGE_ROWS = 1024
_LAST = b"."  # ends the digest of the last batch of a load


class StoredJob:
    """`call` takes a call to the broker and a timeout. `as_found` is the job's status when it was opened or found."""

    def __init__(self, call: Callable[[m.Call, float | None], Awaitable[Any]], as_found: JobStatus) -> None:
        self._call, self._id, self.as_found = call, as_found["id"], as_found
        self.name: str = as_found["name"]
        self._known_rows: int = as_found["total"]  # it has at least these

    # Rows in

    async def load(
        self,
        rows: Iterable[Row],
        start: int = 0,
        *,
        series: str | None = None,
        must_match: bool = False,
        keep_keys: bool = True,
    ) -> list[range]:
        """Store rows, and return the indices of each batch. Loading them again, or twice at once, adds none twice.

        Each batch has a key, and the broker stores a key only once. Where a job has one source of rows, they
        belong at the index `start`, and a batch's key is its first index. Where several may add to it, each names
        its `series`, and a batch's key is its number in that.

        `must_match` refuses a series that was stored with other rows. Without `keep_keys`, the broker forgets the
        keys after a day.
        """
        position = 0 if series else max(start, self._known_rows)
        batches, added = limits.batches(islice(rows, position - start, None), row_size), list[range]()
        # The rows may come from a caller's generator, which may block.
        batch = await asyncio.to_thread(next, batches, None) or []
        while batch or series:
            following = await asyncio.to_thread(next, batches, None) or []
            digest = _batch_digest(batch) + (b"+" if following else _LAST) if series else b""
            key, bulk = f"{series or 'row'} {position}", bool(following or added or not series)
            first, count, stored = await self._ask(m.AddRows(self._id, key, digest, batch, bulk, keep_keys))
            if must_match and stored != digest:
                raise JobError(f"job {self.name!r} exists, with other prompts or parameters", "conflict")
            added.append(range(first, first + count))
            if stored.endswith(_LAST):
                break
            if not series and count != len(batch):
                # Another loader stored a batch of another length here, so the following batches are made again.
                self._known_rows, rest = first + count, chain(batch, following, chain.from_iterable(batches))
                return added + await self.load(rest, position)
            batch, position = following, position + (1 if series else count)
        return added

    async def close(self) -> None:
        """Say that no more rows will come, so that the job can finish. Its rows go on running, and stay readable."""
        await self._ask(m.CloseJob(self._id))

    async def retry(self) -> int:
        """Run the failed rows again, and resume the job if it was cancelled or stopped.

        Returns how many failed rows will run again, without waiting for them. They finish under new cursors.
        """
        retried = int(await self._ask(m.RetryRows(self._id, [])))
        start = 0
        while failed := await self._ask(m.ListFailed(self._id, start)):
            retried += await self._ask(m.RetryRows(self._id, failed))
            start = failed[-1] + 1
        return retried

    # The job as a whole

    async def status(self) -> JobStatus:
        """Return a dict with the job's state and counts, as in `promptmill status --json`.

        - `id`, `name`, `tenant`, `model`, `priority`, `created_at` and `expires_at` are what it was made with.
        - `kind` is "live" or "stored", and `origin` is "submit", "open_job", "submit_file", "run" or "http".
        - `state` is "waiting", "running", "finished", "cancelled" or "stopped". `waiting_for` says why it waits. A
          batch that has "expired" or "failed" has that as `ended_as`, and the state "cancelled".
        - Of the `total` rows, `completed` have succeeded, `failed` have failed, and workers hold those `running`.
          `cut_off` counts the completed ones that ended by length. `closed` says that no more will come.
        - `prompt_tokens`, `cached_tokens` and `output_tokens` count finished rows, and `unfinished_tokens` those
          that are running.
        - `seconds_left` is an estimate, or None. `limited_by` is "engines", "input", "reader" or "broker".
        - `weights` is a digest of the weights that its workers started with, once a row has succeeded.
        - After an engine's death, `suspects` counts the rows still to be tried apart, and `concurrency` is the most
          that a worker may hold.
        """
        return cast(JobStatus, await self._ask(m.GetJob(self._id)))

    async def wait(self, timeout: float | None = None) -> JobStatus:
        """Wait until the job is finished, cancelled or stopped, and return its `status`.

        An open job finishes only after `close`. After `timeout` seconds this raises a `WaitTimeoutError`, and the job
        goes on.
        """
        return cast(JobStatus, await self._ask(m.GetJob(self._id, wait=True), _deadline(timeout)))

    async def cancel(self) -> None:
        """Stop running the job's rows. Those that have finished stay, and `retry` resumes the rest."""
        await self._ask(m.CancelJob(self._id))

    async def end_as(self, ending: m.Ending) -> None:
        """Cancel it, and keep the reason for those who list it. One that has finished stays as it is."""
        await self._ask(m.CancelJob(self._id, ending))

    async def delete(self) -> None:
        """Remove the job from the pool's store, with all its rows and outputs."""
        await self._ask(m.DeleteJob(self._id))

    async def expire(self, ttl_s: float) -> None:
        """Have it deleted this long from now."""
        await self._ask(m.ExpireJob(self._id, ttl_s))

    async def trim(self, cursor: int) -> None:
        """Free every finished row whose `cursor` is at most this one, so that an endless job does not fill the disk.

        Those rows can no longer be read. The `key` of each `add` is remembered for as long as the job.
        """
        while await self._ask(m.TrimJob(self._id, _check_position("cursor", cursor))):
            pass

    # Rows out

    async def row(self, index: int, timeout: float | None = None) -> FinishedRow | None:
        """Wait until the row has finished. Returns None if there is no such row."""
        read = m.ReadRows(self._id, "input", _check_position("index", index), 1, wait=True)
        rows, _ = await self._ask(read, _deadline(timeout))
        return next((FinishedRow(self.as_found["origin"], *row) for row in rows if row[0] == index), None)

    async def pages(
        self, order: Order = "input", timeout: float | None = None, after: int | None = None, *, partial: bool = False
    ) -> AsyncGenerator[list[FinishedRow], None]:
        """Every row, waiting for each as needed; with `partial`, only those that have finished."""
        if order not in ("input", "finished"):
            raise UsageError(f"order: {order!r} is neither 'input' nor 'finished'")
        if after is not None and order != "finished":
            raise UsageError("after: a cursor needs order='finished'")
        start, deadline = 0 if after is None else _check_position("after", after) + 1, _deadline(timeout)
        while start is not None:
            rows, start = await self._ask(m.ReadRows(self._id, order, start, _PAGE_ROWS, wait=not partial), deadline)
            yield [FinishedRow(self.as_found["origin"], *row) for row in rows]

    async def browse(
        self, selection: m.RowSelection, start: int, limit: int, *, with_requests: bool = True, backwards: bool = False
    ) -> tuple[list[BrowsedRow], int | None]:
        """Some of the selected rows from the index `start` on, as they are now, and the index of the next."""
        rows, following = await self._ask(m.BrowseRows(self._id, selection, start, limit, with_requests, backwards))
        origin = self.as_found["origin"]
        return [
            BrowsedRow(FinishedRow(origin, index, cursor, body or b"", metadata), request)
            for (index, cursor, body, metadata), request in rows
        ], following

    async def _ask(self, call: m.Call, deadline: float | None = None) -> Any:
        # Even with no time left, what is ready gets a moment to arrive.
        return await self._call(call, deadline and max(0.1, deadline - time.monotonic()))


def _batch_digest(rows: list[Row]) -> bytes:
    """By this, a series that is sent again is known to have the same rows."""
    return hashlib.sha256(b"".join(part for row in rows for part in (row.body, row.metadata))).digest()


def _deadline(timeout: float | None) -> float | None:
    check_seconds("timeout", timeout)
    return None if timeout is None else time.monotonic() + timeout


def _check_position(name: str, value: object) -> int:
    if not isinstance(value, Integral) or not 0 <= int(value) < limits.JOB_ROWS:
        raise UsageError(f"{name}: give a whole number from 0")
    return int(value)
