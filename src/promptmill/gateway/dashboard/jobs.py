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

router = APIRouter(prefix="/jobs")

_JOBS_A_PAGE = 50
_ROWS_A_PAGE = 25
_FAILURES_A_COUNT = 1000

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
async def list_rows(job: TheJob, show: m.RowSelection = "finished", start: Position = 0) -> Json:
    """A page of inputs and answers from the index `start` on, and the index at which the next page begins."""
    found, following = await job.browse(show, start, _ROWS_A_PAGE)
    return {"rows": await asyncio.to_thread(list, map(rows.describe, found)), "next": following}


@router.get("/{job_id}/causes")
async def count_causes(job: TheJob, start: Position = 0) -> Json:
    """Of some of the failed rows. The page adds up one part after another, so that no call takes long."""
    found, following = await job.browse("failed", start, _FAILURES_A_COUNT, with_requests=False)
    return {"causes": await asyncio.to_thread(rows.group_by_cause, found), "next": following}


@router.post("/{job_id}/cancel")
async def cancel(job: TheJob) -> Json:
    """A batch follows its job."""
    await job.cancel()
    return {}


@router.post("/{job_id}/retry")
async def retry(job: TheJob) -> Json:
    """It also resumes a job that was cancelled or stopped."""
    return {"retried": await job.retry()}


@router.delete("/{job_id}")
async def delete(job: TheJob) -> Json:
    """The page has asked for a confirmation."""
    await job.delete()
    return {}


async def _describe(backend: Backend, job: StoredJob, *, with_batch: bool) -> Json:
    return {
        **job.as_found,
        "batch": await records.status_and_reason(backend, job.name) if with_batch else None,
    }
