"""The dashboard: a static page, and the two routes that it reads."""

import contextlib
import json
from pathlib import Path
from typing import Annotated

from fastapi import APIRouter, Query, Request
from fastapi import Path as InPath
from fastapi.responses import FileResponse

from promptmill.client.jobs.stored_result import FinishedRow
from promptmill.protocol import limits

from ..backend import TheBackend
from ..json_checks import Json
from ..metrics import fresh_overview
from ..monitor import Monitor

router = APIRouter()

STATIC = Path(__file__).parent / "static"
_JOBS_SHOWN = 100
_FAILURES_A_PAGE = 25


@router.get("/")
async def page() -> FileResponse:
    return FileResponse(STATIC / "index.html")


@router.get("/dashboard/state")
async def state(backend: TheBackend, request: Request, since: float = 0) -> Json:
    monitor: Monitor = request.state.monitor
    status = await fresh_overview(backend)
    stored = [dict(job.as_found) for job in await backend.jobs()]
    stored.sort(key=lambda job: (job["state"] not in ("running", "waiting"), -job["created_at"]))
    return {
        **{key: status[key] for key in ("models", "workers", "totals")},
        "jobs": [job | {"seconds_left": monitor.seconds_left(job)} for job in stored[:_JOBS_SHOWN]],
        "stored_jobs": len(stored),
        "live_calls": status["live_calls"],
        "backlog": sum(status["backlog"].values()),
        "history": [rates._asdict() for rates in monitor.history if rates.time > since],
    }


@router.get("/dashboard/jobs/{job_id}/failures")
async def failures(
    backend: TheBackend,
    job_id: Annotated[str, InPath(pattern=r"^[0-9a-f]{32}$")],
    start: Annotated[int, Query(ge=0, le=limits.JOB_ROWS)] = 0,
) -> Json:
    job = await backend.job_with_id(job_id)
    failed = await anext(job.failed_pages(start), list[int]())
    found = [_failure(row) for index in failed[:_FAILURES_A_PAGE] if (row := await job.row(index, wait=False))]
    return {"rows": found, "next": failed[_FAILURES_A_PAGE] if len(failed) > _FAILURES_A_PAGE else None}


def _failure(row: FinishedRow) -> Json:
    answer, given, file_row = row.answer(), row.given(), row.file_row()
    code, message = answer.get("error", ("", "it has been retried since"))
    if "response" in answer:
        code, message = f"HTTP {answer['response'][0]}", answer["response"][1]
        with contextlib.suppress(ValueError, KeyError, TypeError):
            message = str(json.loads(message)["error"]["message"])
    custom_id = given.get("custom_id") if isinstance(given, dict) else None
    return {
        "where": file_row.where if file_row else f"index {row.position}",
        "custom_id": _as_text(custom_id) if isinstance(custom_id, str) else None,
        "code": code,
        "message": _as_text(message),
    }


def _as_text(text: str) -> str:
    """A user's text may be of any length, and may have lone surrogates."""
    return text[:2000].encode(errors="backslashreplace").decode()
