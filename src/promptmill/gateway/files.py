"""/v1/files. A file's name is only ever a value: its content is kept under its id, in the broker's database."""

import time
from collections.abc import AsyncIterator
from typing import Annotated, Literal
from urllib.parse import quote

from fastapi import APIRouter, Form, Query, UploadFile
from fastapi.responses import StreamingResponse

from promptmill.protocol import messages as m

from . import documents
from .backend import TheBackend, new_id
from .batches import records
from .drafts import CHUNK_BYTES, Draft
from .json_checks import Json

router = APIRouter(prefix="/v1/files")

Purpose = Literal["batch", "assistants", "fine-tune", "vision", "user_data", "evals"]
_NAME_CHARS = 1024
_PART_BYTES = 64 * 1024
_DISCARDED_S = 86_400


@router.post("")
async def create(
    backend: TheBackend,
    file: UploadFile,
    purpose: Annotated[Purpose, Form()],
    lifetime_s: Annotated[int | None, Form(alias="expires_after[seconds]", ge=1, le=records.LONGEST_S)] = None,
) -> Json:
    draft = Draft(backend, new_id("file-"))
    name = (file.filename or "upload")[:_NAME_CHARS].encode(errors="replace").decode()
    while True:
        async with backend.transfers:  # for each chunk, so that a large upload does not hold up the others
            before = draft.size_bytes
            await draft.write(await file.read(CHUNK_BYTES))
            if draft.size_bytes - before < CHUNK_BYTES:
                return await draft.publish(name, purpose, lifetime_s)


@router.get("")
async def list_files(
    backend: TheBackend,
    after: Annotated[str, Query(max_length=100)] = "",
    limit: Annotated[int, Query(ge=1, le=10_000)] = 10_000,
    order: Literal["asc", "desc"] = "desc",
    purpose: Annotated[str, Query(max_length=100)] = "",
) -> Json:
    files = await documents.listed(backend, "file", purpose or None, after, limit + 1, descending=order == "desc")
    return documents.as_page([file.value for file in files], limit)


@router.get("/{file_id}")
async def retrieve(backend: TheBackend, file_id: str) -> Json:
    return (await documents.get(backend, "file", file_id)).value


@router.get("/{file_id}/content")
async def content(backend: TheBackend, file_id: str) -> StreamingResponse:
    file = await retrieve(backend, file_id)
    headers = {
        "Content-Length": str(file["bytes"]),  # so that a download which is cut short shows as one
        "Content-Disposition": f"attachment; filename*=UTF-8''{quote(file['filename'], safe='')}",
    }
    return StreamingResponse(_in_parts(documents.chunks(backend, file_id)), 200, headers, "application/octet-stream")


async def _in_parts(chunks: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
    """The server copies whatever a slow reader has not taken, so it gets only a little at a time."""
    async for chunk in chunks:
        for start in range(0, len(chunk), _PART_BYTES):
            yield chunk[start : start + _PART_BYTES]
        del chunk


@router.delete("/{file_id}")
async def delete(backend: TheBackend, file_id: str) -> Json:
    file = await documents.get(backend, "file", file_id)
    unread = [batch.value for batch in await records.active(backend) if batch.value["status"] == "validating"]
    if any(batch["input_file_id"] == file_id for batch in unread):
        await documents.put(backend, file._replace(shelf="discarded"), "discarded", time.time() + _DISCARDED_S)
    else:
        await backend.call(m.DeleteDocument(file_id))
    return {"id": file_id, "object": "file", "deleted": True}
