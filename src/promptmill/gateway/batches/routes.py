"""/v1/batches."""

import time
from typing import Annotated, Literal

from fastapi import APIRouter, Query, Request
from pydantic import BaseModel, Field

from promptmill.data.prompts.batch_lines import with_version
from promptmill.protocol.openai import ALIASES, ROUTES

from .. import documents
from ..backend import TheBackend, new_id
from ..documents import Document
from ..errors import ApiError
from ..json_checks import Json
from . import records
from .driver import Driver

router = APIRouter(prefix="/v1/batches")

_UNIT_S = {"s": 1, "m": 60, "h": 3600, "d": 86_400}
_Key = Annotated[str, Field(max_length=64)]
_Value = Annotated[str, Field(max_length=512)]


class ExpiresAfter(BaseModel):
    anchor: Literal["created_at"] = "created_at"
    seconds: int = Field(ge=1, le=records.LONGEST_S)


class NewBatch(BaseModel):
    input_file_id: str = Field(max_length=100)
    endpoint: str
    completion_window: str = Field(pattern=r"^[1-9][0-9]{0,4}[smhd]$")
    metadata: Annotated[dict[_Key, _Value], Field(max_length=16)] | None = None
    output_expires_after: ExpiresAfter | None = None


@router.post("")
async def create(backend: TheBackend, request: Request, new: NewBatch) -> Json:
    driver: Driver = request.state.driver
    endpoint = with_version(ALIASES.get(new.endpoint, new.endpoint))
    if endpoint not in ROUTES:
        raise ApiError(f"endpoint: give one of {', '.join(ROUTES)}", param="endpoint")
    file = await documents.get(backend, "file", new.input_file_id)
    if file.value["purpose"] != "batch":
        raise ApiError("input_file_id: the file's purpose must be 'batch'", param="input_file_id")
    if len(driver.tasks) >= backend.settings.max_active_batches:
        raise ApiError(f"{len(driver.tasks):,} batches have yet to end, which is the limit", "overloaded")
    batch_id, now = new_id("batch_"), int(time.time())
    value = {
        "id": batch_id,
        "object": "batch",
        "endpoint": endpoint,
        "status": "validating",
        "created_at": now,
        **new.model_dump(include={"input_file_id", "completion_window", "metadata"}),
        **dict.fromkeys(f"{status}_at" for status in records.STATUSES),
        **dict.fromkeys(("errors", "output_file_id", "error_file_id", "model", "usage")),
        "expires_at": now + int(new.completion_window[:-1]) * _UNIT_S[new.completion_window[-1]],
        "request_counts": {"total": 0, "completed": 0, "failed": 0},
        "_lifetime_s": new.output_expires_after and new.output_expires_after.seconds,
    }
    batch = await documents.put(backend.acting_for(file.tenant), Document(batch_id, "batch", 0, value), "active")
    driver.take_on(batch_id)
    return await records.public(backend, batch)


@router.get("")
async def list_batches(
    backend: TheBackend,
    after: Annotated[str, Query(max_length=100)] = "",
    limit: Annotated[int, Query(ge=1, le=100)] = 20,
) -> Json:
    batches = await documents.listed(backend, "batch", None, after, limit + 1, descending=True)
    return documents.as_page([await records.public(backend, batch) for batch in batches], limit)


@router.get("/{batch_id}")
async def retrieve(backend: TheBackend, batch_id: str) -> Json:
    return await records.public(backend, await documents.get(backend, "batch", batch_id))


@router.post("/{batch_id}/cancel")
async def cancel(backend: TheBackend, batch_id: str) -> Json:
    batch = await documents.get(backend, "batch", batch_id)
    while batch.value["status"] in ("validating", "in_progress"):
        batch = await records.move(backend, batch, "cancelling")
    if batch.value["status"] not in ("cancelling", "cancelled"):
        raise ApiError(f"the batch is {batch.value['status']}, and cannot be cancelled", "conflict")
    await records.halt(backend, batch)
    return await records.public(backend, batch)
