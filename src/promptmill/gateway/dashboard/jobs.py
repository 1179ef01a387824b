"""Finding stored jobs, looking into one, and acting on it. The broker confines each call to the caller's tenant."""

import asyncio
from typing import Annotated

from fastapi import APIRouter, Depends, Path, Query

from promptmill.client.jobs.stored import StoredJob
from promptmill.protocol import limits
from promptmill.protocol import messages as m

from ..backend import Backend, TheBackend
from ..batches import records
from ..json_checks import Json
from . import rows
from .browsing import ROWS_A_LOOK, Listing, unfinished_error

router = APIRouter(prefix="/jobs")

_JOBS_A_PAGE = 50

JobId = Annotated[str, Path(pattern=r"^[0-9a-f]{32}$")]
Position = Annotated[int, Query(ge=0, le=limits.JOB_ROWS)]


async def _job(backend: TheBackend, job_id: JobId) -> StoredJob:
    return await backend.job_with_id(job_id)


TheJob = Annotated[StoredJob, Depends(_job)]


@router.get("")
async def search(
    backend: TheBackend,
    words: Annotated[str, Query(max_length=limits.NAME_CHARS)] = "",
    state: m.ListedState | None = None,
    offset: Position = 0,
) -> Json:
    """A page of the jobs that match, and how many do."""
    jobs, matches = await backend.search_jobs(words, state, offset, _JOBS_A_PAGE)
    # In a list, only a batch that came to a bad end is worth a second call.
    described = [_describe(backend, job, with_batch=bool(job.as_found["ended_as"])) for job in jobs]
    return {"jobs": await asyncio.gather(*described), "matches": matches, "page_size": _JOBS_A_PAGE}


@router.get("/{job_id}")
async def retrieve(backend: TheBackend, job: TheJob) -> Json:
    """Its status, and what the API says about its batch."""
    return await _describe(backend, job, with_batch=job.as_found["origin"] == "http")


@router.get("/{job_id}/rows")
async def list_rows(job: TheJob, show: m.RowSelection = "finished", start: Position = 0, cause: str = "") -> Json:
    """A page of inputs and answers from the index `start` on, and the indices at which the pages beside it begin."""
    listing, unfinished = Listing(job, show, cause), unfinished_error(job.as_found)
    (found, following), previous = await asyncio.gather(listing.page(start), listing.start_before(start))
    described = await asyncio.to_thread(list, (rows.describe(row, unfinished) for row in found))
    return {"rows": described, "previous": previous, "next": following}


@router.get("/{job_id}/causes")
async def count_causes(job: TheJob, start: Position = 0) -> Json:
    """Of some of the failed rows. The page adds up one part after another, so that no call takes long."""
    found, following = await job.browse("failed", start, ROWS_A_LOOK, with_requests=False)
    causes, status = await asyncio.to_thread(rows.group_by_cause, found), job.as_found
    if start == 0 and (unfinished := unfinished_error(status)):
        causes.append(rows.describe_cause(unfinished, 0, status["total"] - status["completed"] - status["failed"]))
    return {"causes": causes, "next": following}


@router.post("/{job_id}/cancel")
async def cancel(job: TheJob) -> Json:
    """A batch follows its job. A job may have ended in another way just before."""
    await job.cancel()
    if job.as_found["kind"] == "live":  # A run leaves the pool at once.
        return {"state": "cancelled"}
    status = await job.status()
    return {"state": status["ended_as"] or status["state"]}


@router.post("/{job_id}/retry")
async def retry(job: TheJob) -> Json:
    """It also resumes a job that was cancelled or stopped."""
    before = job.as_found
    unfinished = before["total"] - before["completed"] - before["failed"]
    resumed = unfinished if before["state"] in ("cancelled", "stopped") else None
    return {"resumed": resumed, "failed": before["failed"], "retried": await job.retry()}


@router.delete("/{job_id}")
async def delete(job: TheJob) -> Json:
    """The page has asked for a confirmation."""
    await job.delete()
    return {}


async def _describe(backend: Backend, job: StoredJob, *, with_batch: bool) -> Json:
    status = job.as_found
    return {
        **status,
        "failed": status["total"] - status["completed"] if unfinished_error(status) else status["failed"],
        "batch": await records.status_and_reason(backend, job.name) if with_batch else None,
    }
