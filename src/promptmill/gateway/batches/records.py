"""A batch's record: OpenAI's object, with a few fields of ours. Its rows are in the stored job named like it."""

import time
from collections.abc import Mapping
from typing import Any

from promptmill.client.jobs.stored import StoredJob
from promptmill.errors import JobError
from promptmill.protocol.messages import Ending

from .. import documents
from ..backend import Backend
from ..documents import Document
from ..errors import ApiError
from ..json_checks import Json

ENDED = ("completed", "failed", "expired", "cancelled")
STATUSES = ("in_progress", "finalizing", "cancelling", *ENDED)
LONGEST_S = 365 * 86_400


async def active(backend: Backend) -> list[Document]:
    return await documents.listed(backend, "batch", "active")


async def move(backend: Backend, batch: Document, status: str, **changes: Any) -> Document:
    """It has no effect on a batch that has moved since it was read. Returns the batch as it is now."""
    value = batch.value | changes | {"status": status, f"{status}_at": int(time.time())}
    return await documents.put(backend, batch._replace(value=value), "active")


async def put_away(backend: Backend, batch: Document) -> None:
    """No gateway looks after it any more."""
    await documents.put(backend, batch, "ended")


async def job_of(backend: Backend, batch: Document) -> StoredJob | None:
    try:
        return await backend.acting_for(batch.tenant).find_job(batch.id)
    except JobError:
        return None


async def halt(backend: Backend, batch: Document) -> None:
    """Cancel its job, which wakes whoever waits for that."""
    if job := await job_of(backend, batch):
        await job.cancel()


async def public(backend: Backend, batch: Document) -> Json:
    """With its job's counts, until it has its final ones."""
    value = {key: item for key, item in batch.value.items() if not key.startswith("_")}
    if value["status"] not in ENDED and (job := await job_of(backend, batch)):
        value |= figures(job.as_found)
    return value


async def status_and_reason(backend: Backend, batch_id: str) -> Json | None:
    """What the API says about a job's batch. None if the job only claims to be one."""
    try:
        batch = (await documents.get(backend, "batch", batch_id)).value
    except ApiError:
        return None
    reason = None
    if batch["errors"]:
        first, *others = batch["errors"]["data"]
        reason = (f"line {first['line']}: " if first["line"] else "") + first["message"]
        reason += " (other lines have errors too)" if others else ""
    elif "expired" in (batch["status"], batch.get("_ending")):
        reason = f"its completion window of {batch['completion_window']} passed"
    return {"status": batch["status"], "reason": reason, "has_ended": batch["status"] in ENDED}


def job_ending(status: str) -> Ending:
    """For the job of a batch that ends with this status, unless that job has finished."""
    return "expired" if status == "expired" else "failed" if status == "failed" else "cancelled"


def unfinished_error(ending: str) -> tuple[str, str]:
    """The code and the message of each line that had not finished when its batch ended."""
    return f"batch_{ending}", f"the batch ended as {ending} before this line finished"


def figures(job: Mapping[str, Any], reasoning_tokens: int = 0) -> Json:
    return {
        "model": job["model"],
        "request_counts": {key: job[key] for key in ("total", "completed", "failed")},
        "usage": {
            "input_tokens": job["prompt_tokens"],
            "input_tokens_details": {"cached_tokens": job["cached_tokens"]},
            "output_tokens": job["output_tokens"],
            "output_tokens_details": {"reasoning_tokens": reasoning_tokens},
            "total_tokens": job["prompt_tokens"] + job["output_tokens"],
        },
    }


def errors(*data: Json) -> Json:
    return {"object": "list", "data": [{"line": None, "param": None} | error for error in data]}
