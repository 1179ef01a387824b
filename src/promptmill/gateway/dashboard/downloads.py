"""A job's results so far as a file, with the rows that `promptmill results --partial` writes.

A browser streams to disk only what it fetches by itself, and then it sends no token. So the page first asks for a
link, which is signed, names one job, and works for a minute on any gateway that has the same key.
"""

import asyncio
import hmac
import io
import tempfile
import time
from collections.abc import AsyncIterator
from typing import IO, Literal
from urllib.parse import quote, urlencode

from fastapi import APIRouter
from fastapi.responses import StreamingResponse

from promptmill.client.jobs.stored import StoredJob
from promptmill.client.jobs.stored_result import FinishedRow
from promptmill.data import Layout
from promptmill.data.storage import require
from promptmill.data.write.parquet import ParquetWriter
from promptmill.data.write.text_formats import CsvWriter, JsonLinesWriter, Writer
from promptmill.run.output_rows import to_output_row

from ..backend import Backend, TheBackend
from ..errors import ApiError
from ..json_checks import Json
from .jobs import JobId, TheJob

router = APIRouter()

Format = Literal["jsonl", "csv", "parquet"]
_LINK_S = 60
_PART_BYTES = 64 * 1024


@router.post("/jobs/{job_id}/download")
async def make_link(backend: TheBackend, job: TheJob, format: Format) -> Json:
    """The link is relative to the page."""
    if format == "parquet":
        # Now, while the page can still show that it is missing.
        await asyncio.to_thread(require, "pyarrow.parquet", "parquet", "Parquet")
    job_id, until = job.as_found["id"], int(time.time()) + _LINK_S
    query = urlencode({"format": format, "until": until, "signature": _signature(backend, job_id, until)})
    return {"url": f"dashboard/downloads/{job_id}?{query}"}


@router.get("/downloads/{job_id}")
async def download(backend: TheBackend, job_id: JobId, format: Format, until: int, signature: str) -> StreamingResponse:
    """The one route with data that takes no token."""
    is_ours = hmac.compare_digest(signature.encode(), _signature(backend, job_id, until).encode())
    if not is_ours or until < time.time():
        raise ApiError("this link is wrong, or over a minute old; the job's page makes a new one", "forbidden")
    job = await backend.job_with_id(job_id)
    headers = {"Content-Disposition": f"attachment; filename*=UTF-8''{quote(job.name, safe='')}.{format}"}
    parts = _lines(backend, job) if format == "jsonl" else _table(backend, job, format)
    return StreamingResponse(parts, 200, headers, "application/octet-stream")


def _signature(backend: Backend, job_id: str, until: int) -> str:
    secret = backend.settings.key.secret if backend.settings.key else ""
    return hmac.new(secret.encode(), f"download {job_id} {until}".encode(), "sha256").hexdigest()


async def _lines(backend: Backend, job: StoredJob) -> AsyncIterator[bytes]:
    buffer = io.BytesIO()
    async for _ in _write_pages(backend, job, JsonLinesWriter(buffer)):
        async for part in _drain(buffer):
            yield part


async def _table(backend: Backend, job: StoredJob, format: Format) -> AsyncIterator[bytes]:
    """Its columns are known only after the last row, so it is made on disk before any of it is sent."""
    with tempfile.TemporaryFile() as spool, tempfile.TemporaryFile() as file:
        layout = Layout()
        writer = ParquetWriter(file, spool, ()) if format == "parquet" else CsvWriter(file, spool, (), ",", layout)
        async for layout in _write_pages(backend, job, writer):  # noqa: B007, since the last one is wanted
            pass
        async with backend.table_writing:
            await asyncio.to_thread(writer.finish, layout)
        async for part in _drain(file):
            yield part


async def _write_pages(backend: Backend, job: StoredJob, writer: Writer) -> AsyncIterator[Layout]:
    """After each page, yields the layout that the rows so far call for."""
    layout, pages = Layout(), job.pages(partial=True)
    while True:
        async with backend.transfers:
            if (page := await anext(pages, None)) is None:
                return
            layout = await asyncio.to_thread(_write_page, page, writer, layout)
            del page  # or it would be held for as long as a slow reader takes
        yield layout


def _write_page(page: list[FinishedRow], writer: Writer, layout: Layout) -> Layout:
    records = [to_output_row(row) for row in page]
    layout = layout.widened({key for record in records for key in record})
    for record in records:
        writer.write(layout.fill(record))
    return layout


async def _drain(stream: IO[bytes]) -> AsyncIterator[bytes]:
    """All that was written to it, after which it is empty."""
    stream.seek(0)
    while part := stream.read(_PART_BYTES):
        yield part
        await asyncio.sleep(0)  # a fast reader must not keep other requests waiting
    stream.seek(0)
    stream.truncate()
