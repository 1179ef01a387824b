"""From a job that has come to rest to its batch's output and error files, in the order of the input."""

import asyncio
import contextlib
import json

import pydantic_core

from promptmill.client.jobs.stored import StoredJob
from promptmill.client.jobs.stored_result import FinishedRow

from ..backend import Backend
from ..documents import Document
from ..drafts import Draft
from ..json_checks import Json
from . import records


class Results:
    def __init__(self, backend: Backend, batch: Document, ending: str) -> None:
        self._backend, self._batch, self._ending = backend, batch, ending
        self._key = batch.id.removeprefix("batch_")
        self._reasoning_tokens = 0

    async def write(self, job: StoredJob) -> Json:
        """Returns the fields that the batch gains."""
        drafts = {kind: Draft(self._backend, f"file-{self._key}-{kind}") for kind in ("output", "error")}
        status = await job.status()
        async for rows in job.pages():
            for kind, data in (await asyncio.to_thread(self._lines, rows)).items():
                await drafts[kind].write(data)
        # The lines that never ran are in the error file, so they count as failed.
        fields = records.figures(status | {"failed": status["total"] - status["completed"]}, self._reasoning_tokens)
        for kind, draft in drafts.items():
            if draft.size_bytes:
                await draft.publish(f"{self._batch.id}_{kind}.jsonl", "batch_output", self._batch.value["_lifetime_s"])
                fields[f"{kind}_file_id"] = draft.id
        return fields

    def _lines(self, rows: list[FinishedRow]) -> dict[str, bytes]:
        lines: dict[str, list[str]] = {"output": [], "error": []}
        for line in map(self._line, rows):
            succeeded = line["response"] and line["response"]["status_code"] < 400
            lines["output" if succeeded else "error"].append(self._as_json(line) + "\n")
        return {kind: "".join(its).encode() for kind, its in lines.items()}

    def _as_json(self, line: Json) -> str:
        """Python's own encoder takes longer to write an embedding than a GPU takes to compute it."""
        if self._batch.value["endpoint"] == "/v1/embeddings":
            with contextlib.suppress(ValueError):  # for a lone surrogate
                return pydantic_core.to_json(line, ensure_ascii=True).decode()
        return json.dumps(line)

    def _line(self, row: FinishedRow) -> Json:
        if "error" in (answer := row.answer()) and answer["error"][0] == "cancelled":
            answer["error"] = records.unfinished_error(self._ending)
        line = row.as_batch_line(answer, f"{self._key}_")
        with contextlib.suppress(KeyError, TypeError, AttributeError):
            usage = line["response"]["body"]["usage"]
            details = usage.get("completion_tokens_details") or usage["output_tokens_details"]
            self._reasoning_tokens += details["reasoning_tokens"]
        return line
