"""Which of a job's rows a page lists, and where the pages beside it begin."""

import asyncio
from dataclasses import dataclass

from promptmill.client.jobs.stored import StoredJob
from promptmill.client.jobs.stored_result import BrowsedRow
from promptmill.protocol.job_status import JobStatus
from promptmill.protocol.messages import RowSelection

from ..batches import records
from . import rows

ROWS_A_LOOK = 1000
_ROWS_A_PAGE = 25
_MOST_LOOKS = 20  # A search for rare rows stops after this many, and the next page goes on with it.


def unfinished_error(job: JobStatus) -> rows.Failure | None:
    """A batch cannot be resumed, so the API counts the lines that had not finished at its end as failed."""
    if job["origin"] == "http" and job["state"] == "cancelled" and job["completed"] + job["failed"] < job["total"]:
        return records.unfinished_error(job["ended_as"] or "cancelled")
    return None


@dataclass
class Listing:
    """The rows of one selection, or only the failed rows of one cause."""

    job: StoredJob
    show: RowSelection
    cause: str

    def __post_init__(self) -> None:
        self._unfinished = unfinished_error(self.job.as_found)
        # The broker knows no causes, nor that an unfinished row may count as failed, so those are sifted out here.
        self._is_sifted = self.show == "failed" and bool(self.cause or self._unfinished)
        self._selection = self.show
        if self._unfinished and self.show in ("finished", "failed"):
            is_of_others = self.cause and self.cause != rows.cause_of(self._unfinished)
            self._selection = "failed" if self._is_sifted and is_of_others else "all"

    async def page(self, start: int) -> tuple[list[BrowsedRow], int | None]:
        """The rows from this index on, and the index at which the next page begins."""
        if not self._is_sifted:
            return await self.job.browse(self._selection, start, _ROWS_A_PAGE)
        indices, following = await self._indices(start, _ROWS_A_PAGE + 1, backwards=False)
        if len(indices) > _ROWS_A_PAGE:
            following = indices.pop()
        found = await asyncio.gather(*(self.job.browse("all", index, 1) for index in indices))
        return [row for its_rows, _ in found for row in its_rows], following

    async def start_before(self, start: int) -> int | None:
        """The index at which the page before this one begins, if there is such a page."""
        if start == 0:
            return None
        indices, unseen = await self._indices(start - 1, _ROWS_A_PAGE, backwards=True)
        return indices[-1] if indices else unseen

    async def _indices(self, start: int, count: int, *, backwards: bool) -> tuple[list[int], int | None]:
        """Up to `count` of the listing's indices, and the first index that was not looked at."""
        indices: list[int] = []
        unseen: int | None = start
        for _ in range(_MOST_LOOKS):
            if unseen is None or len(indices) >= count:
                break
            limit = ROWS_A_LOOK if self._is_sifted else count
            found, unseen = await self.job.browse(
                self._selection, unseen, limit, with_requests=False, backwards=backwards
            )
            indices += [row.stored.position for row in await asyncio.to_thread(list, filter(self._has, found))]
        return indices[:count], unseen

    def _has(self, row: BrowsedRow) -> bool:
        if not self._is_sifted:
            return True
        failure = rows.failure_of(row, self._unfinished)
        return failure is not None and self.cause in ("", rows.cause_of(failure))
