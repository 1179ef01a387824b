"""From a batch's input file to the rows of its job. Doing it again, as after a crash, adds no row twice."""

import asyncio
import codecs
from collections.abc import AsyncIterator
from typing import NamedTuple

from promptmill.client.jobs.encoding import failed_row, openai_row
from promptmill.data.cells import RowError
from promptmill.data.prompts.batch_lines import batch_request
from promptmill.errors import JobError, PromptmillError
from promptmill.protocol.job_creator import REFUSED_BYTES, BatchRow
from promptmill.protocol.openai import ALIASES
from promptmill.protocol.rows import Row

from .. import documents
from ..backend import Backend
from ..documents import Document
from ..errors import ApiError
from ..json_checks import Json, check_body, read_object

_LISTED_ERRORS = 20
_ID_CHARS = 1024
_GROUP_LINES = 2048


class UnusableFileError(Exception):
    def __init__(self, errors: list[Json]) -> None:
        self.errors = errors or [{"code": "empty_file", "message": "the input file has no lines"}]


class Line(NamedTuple):
    number: int
    data: bytes  # cut short if it is over the limit, but still over it


class _Request(NamedTuple):
    line: int
    custom_id: str | None
    body: Json
    fault: PromptmillError | None = None


class BatchFileLoader:
    def __init__(self, backend: Backend, batch: Document) -> None:
        self._backend, self._batch, self._settings = backend, batch, backend.settings
        self._endpoint: str = batch.value["endpoint"]

    async def load(self) -> None:
        """Make the job if need be, store the lines that it lacks, and close it."""
        try:
            job = await self._backend.open_job(self._batch.id, "http", model=await self._choose_model())
        except JobError as error:
            if error.code != "conflict":  # an earlier try may have chosen another model, when the pool had others
                raise
            job = await self._backend.find_job(self._batch.id)
        position = 0
        async for lines in self._lines():
            await job.load((self._row(line, job.as_found["model"]) for line in lines), position)
            position += len(lines)
            # A cancel that came before the job existed has stopped nothing.
            if (await documents.get(self._backend, "batch", self._batch.id)).version != self._batch.version:
                return
        await job.close()

    def _lines(self) -> AsyncIterator[list[Line]]:
        chunks = documents.chunks(self._backend, self._batch.value["input_file_id"])
        return _groups(chunks, self._settings.max_body_bytes)

    async def _choose_model(self) -> str | None:
        """The first that the pool has, so that a slip in line 1 fails only line 1. Failing that, the first named."""
        known = {model["name"] for model in (await self._backend.overview())["models"]}
        named: list[str | None] = []
        errors: list[Json] = []
        async for lines in self._lines():
            async for request in self._requests(lines):
                if fault := request.fault:
                    errors.append({"code": fault.code, "message": fault.message, "line": request.line})
                elif (model := self._backend.model_for(request.body.get("model"))) in known or not known:
                    return model
                elif model is None and len(known) == 1:
                    return None
                elif not (named and named[0]):
                    named = [model]
            del errors[_LISTED_ERRORS:]
        if not named:
            raise UnusableFileError(errors)
        return named[0]

    async def _requests(self, lines: list[Line]) -> AsyncIterator[_Request]:
        """The first line is read alone, since it nearly always settles the model, and the engines are waiting."""
        for some in (lines[:1], lines[1:]):
            for request in await asyncio.to_thread(list, map(self._read, some)):
                yield request

    def _row(self, line: Line, model: str | None) -> Row:
        request = self._read(line)
        origin = BatchRow(custom_id=request.custom_id, line=request.line)
        refused = origin | {"refused": line.data[:REFUSED_BYTES]}
        if request.fault:
            return failed_row(request.fault.code, request.fault.message, refused)
        if model and (named := self._backend.model_for(request.body.get("model"))) not in (model, None):
            return failed_row("mismatched_model", f"model: this batch is for {model}, not {named}", refused)
        return openai_row(self._endpoint, request.body, {}, origin)

    def _read(self, line: Line) -> _Request:
        custom_id = None
        try:
            if len(line.data) > self._settings.max_body_bytes:
                raise ApiError(f"the line is over the limit of {self._settings.max_body_bytes:,} bytes", "too_large")
            fields = read_object(line.data, "line")
            custom_id = _custom_id(fields)
            return _Request(line.number, custom_id, self._body(fields))
        except (PromptmillError, RowError) as fault:
            return _Request(line.number, custom_id, {}, ApiError(str(fault), getattr(fault, "code", "invalid_request")))

    def _body(self, fields: Json) -> Json:
        request = batch_request(fields, self._endpoint)
        if ALIASES.get(request["url"], request["url"]) != self._endpoint:
            raise ApiError(f"url: it must be the batch's endpoint, {self._endpoint}")
        body: Json = request["body"]
        check_body(body, allow_media_urls=self._settings.allow_media_urls)
        return body


def _custom_id(fields: Json) -> str:
    value = fields.get("custom_id")
    if not isinstance(value, str) or len(value) > _ID_CHARS or value.encode(errors="replace").decode() != value:
        raise ApiError(f"custom_id: give valid text of at most {_ID_CHARS:,} characters")
    return value


async def _groups(chunks: AsyncIterator[bytes], most_bytes: int) -> AsyncIterator[list[Line]]:
    """The same file always gives the same groups. Blank lines are left out."""
    rest, next_number = b"", 1
    async for chunk in chunks:
        *whole, rest = (rest + chunk).split(b"\n")
        rest = rest[: most_bytes + 1]
        for start in range(0, len(whole), _GROUP_LINES):
            if group := _numbered(whole[start : start + _GROUP_LINES], next_number + start):
                yield group
        next_number += len(whole)
    if group := _numbered([rest], next_number):
        yield group


def _numbered(lines: list[bytes], first: int) -> list[Line]:
    return [Line(n, data) for n, data in enumerate(lines, first) if data.removeprefix(codecs.BOM_UTF8).strip()]
