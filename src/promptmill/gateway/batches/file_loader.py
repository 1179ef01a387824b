"""From a batch's input file to the rows of its job. Doing it again, as after a crash, adds no row twice."""

import asyncio
import uuid
from collections.abc import AsyncIterator
from typing import NamedTuple

from promptmill.client.jobs.encoding import failed_row, openai_row
from promptmill.errors import PromptmillError
from promptmill.protocol import messages as m
from promptmill.protocol.openai import ALIASES
from promptmill.protocol.origins import BatchRow
from promptmill.protocol.rows import Row

from .. import documents
from ..backend import Backend
from ..bodies import Json, check_body, read_object
from ..documents import Document
from ..errors import ApiError
from .lines import Line, groups

_LISTED_ERRORS = 20
_ID_CHARS = 1024


class UnusableFileError(Exception):
    def __init__(self, errors: list[Json]) -> None:
        self.errors = errors or [{"code": "empty_file", "message": "the input file has no lines"}]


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
        opening = m.OpenJob(uuid.uuid4().hex, self._batch.id, await self._choose_model(), 0, None, "http")
        job = await self._backend.call(opening)
        async for lines in self._lines():
            rows = await asyncio.to_thread(self._rows, lines, job["model"])
            await self._backend.call(m.AddRows(job["id"], f"line {lines[0].number}", b"", rows, bulk=True))
            # A cancel that came before the job existed has stopped nothing.
            if (await documents.get(self._backend, "batch", self._batch.id)).version != self._batch.version:
                return
        await self._backend.call(m.CloseJob(job["id"]))

    def _lines(self) -> AsyncIterator[list[Line]]:
        chunks = documents.chunks(self._backend, self._batch.value["input_file_id"])
        return groups(chunks, self._settings.max_body_bytes)

    async def _choose_model(self) -> str | None:
        """The first that the pool has, so that a slip in line 1 fails only line 1. Failing that, the first named."""
        known = {model["name"] for model in (await self._backend.status())["models"]}
        named: list[str | None] = []
        errors: list[Json] = []
        async for lines in self._lines():
            for request in await asyncio.to_thread(list, map(self._read, lines)):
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

    def _rows(self, lines: list[Line], model: str | None) -> list[Row]:
        return [self._row(self._read(line), model) for line in lines]

    def _row(self, request: _Request, model: str | None) -> Row:
        origin = BatchRow(custom_id=request.custom_id, line=request.line)
        if request.fault:
            return failed_row(request.fault.code, request.fault.message, origin)
        if model and (named := self._backend.model_for(request.body.get("model"))) not in (model, None):
            return failed_row("mismatched_model", f"model: this batch is for {model}, not {named}", origin)
        return openai_row(self._endpoint, request.body, {}, origin)

    def _read(self, line: Line) -> _Request:
        custom_id = None
        try:
            if len(line.data) > self._settings.max_body_bytes:
                raise ApiError(f"the line is over the limit of {self._settings.max_body_bytes:,} bytes", "too_large")
            fields = read_object(line.data, "line")
            custom_id = _custom_id(fields)
            return _Request(line.number, custom_id, self._body(fields))
        except PromptmillError as fault:
            return _Request(line.number, custom_id, {}, fault.with_traceback(None))

    def _body(self, fields: Json) -> Json:
        url, body = fields.get("url"), fields.get("body")
        if fields.get("method", "POST") != "POST":
            raise ApiError("method: it must be POST")
        if not isinstance(url, str) or ALIASES.get(url, url) != self._endpoint:
            raise ApiError(f"url: it must be the batch's endpoint, {self._endpoint}")
        if not isinstance(body, dict):
            raise ApiError("body: give a JSON object")
        check_body(body, allow_media_urls=self._settings.allow_media_urls)
        return body


def _custom_id(fields: Json) -> str:
    value = fields.get("custom_id")
    if not isinstance(value, str) or len(value) > _ID_CHARS or value.encode(errors="replace").decode() != value:
        raise ApiError(f"custom_id: give valid text of at most {_ID_CHARS:,} characters")
    return value
