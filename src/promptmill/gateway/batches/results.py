"""From a job that has come to rest to its batch's output and error files, in the order of the input."""

import asyncio
import contextlib
import json

from promptmill.client.jobs.stored import StoredJob
from promptmill.client.jobs.stored_result import FinishedRow
from promptmill.protocol.bodies import Answer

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
        for row in rows:
            answer = row.answer()
            if self._is_embedding(answer):
                lines["output"].append(self._embedding_line(row, answer) + "\n")
            else:
                line = self._line(row, answer)
                succeeded = line["response"] and line["response"]["status_code"] < 400
                lines["output" if succeeded else "error"].append(json.dumps(line) + "\n")
        return {kind: "".join(its).encode() for kind, its in lines.items()}

    def _is_embedding(self, answer: Answer) -> bool:
        """The worker has counted its tokens only if it could read the response as JSON."""
        if self._batch.value["endpoint"] != "/v1/embeddings" or "error" in answer or not answer.get("prompt_tokens"):
            return False
        status, text = answer["response"]
        return status == 200 and text.startswith("{") and text.isascii()

    def _embedding_line(self, row: FinishedRow, answer: Answer) -> str:
        """Its numbers stay as the server wrote them, since reading and writing them takes as long as computing them."""
        body = answer["response"][1].replace("\n", "").replace("\r", "")
        line = row.as_batch_line(Answer(response=(200, "null")), f"{self._key}_")
        return json.dumps(line).replace('"body": null', f'"body": {body}')

    def _line(self, row: FinishedRow, answer: Answer) -> Json:
        if "error" in answer and answer["error"][0] == "cancelled":
            answer["error"] = records.unfinished_error(self._ending)
        line = row.as_batch_line(answer, f"{self._key}_")
        with contextlib.suppress(KeyError, TypeError, AttributeError):
            usage = line["response"]["body"]["usage"]
            details = usage.get("completion_tokens_details") or usage["output_tokens_details"]
            self._reasoning_tokens += details["reasoning_tokens"]
        return line
