"""The dashboard: a static page, and the two routes that it reads."""

import contextlib
import json
from pathlib import Path
from typing import Annotated, Any

from fastapi import APIRouter, Query, Request
from fastapi import Path as InPath
from fastapi.responses import FileResponse

from promptmill.protocol import limits
from promptmill.protocol import messages as m
from promptmill.protocol.bodies import Answer, unpack, unpack_value

from ..backend import TheBackend
from ..bodies import Json
from ..metrics import fresh_status
from ..monitor import Monitor, backlog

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
    status = await fresh_status(backend)
    stored = [job for job in status["jobs"] if job["kind"] == "stored"]
    stored.sort(key=lambda job: (job["state"] not in ("running", "waiting"), -job["created_at"]))
    return {
        **{key: status[key] for key in ("models", "workers", "totals")},
        "jobs": [job | {"seconds_left": monitor.seconds_left(job)} for job in stored[:_JOBS_SHOWN]],
        "stored_jobs": len(stored),
        "live_calls": len(status["jobs"]) - len(stored),
        "backlog": sum(backlog(status).values()),
        "history": [rates._asdict() for rates in monitor.history if rates.time > since],
    }


@router.get("/dashboard/jobs/{job_id}/failures")
async def failures(
    backend: TheBackend,
    job_id: Annotated[str, InPath(pattern=r"^[0-9a-f]{32}$")],
    start: Annotated[int, Query(ge=0, le=limits.JOB_ROWS)] = 0,
) -> Json:
    failed = await backend.call(m.ListFailed(job_id, start))
    found = []
    for index in failed[:_FAILURES_A_PAGE]:
        rows, _ = await backend.call(m.ReadRows(job_id, "input", index, 1, wait=False))
        found += [_failure(index, unpack(body), metadata) for row, _, body, metadata in rows if row == index]
    return {"rows": found, "next": failed[_FAILURES_A_PAGE] if len(failed) > _FAILURES_A_PAGE else None}


def _failure(index: int, answer: Answer, metadata: bytes) -> Json:
    code, message = answer.get("error", ("", "it has been retried since"))
    if "response" in answer:
        code, message = f"HTTP {answer['response'][0]}", answer["response"][1]
        with contextlib.suppress(ValueError, KeyError, TypeError):
            message = str(json.loads(message)["error"]["message"])
    origin: Any = unpack_value(metadata) if metadata else None
    custom_id = origin.get("custom_id") if isinstance(origin, dict) else None
    message = message[:2000].encode(errors="backslashreplace").decode()
    return {
        "index": index,
        "custom_id": custom_id if isinstance(custom_id, str) else None,
        "code": code,
        "message": message,
    }
