"""A stored job's row once it has finished: where it came from, its input, and its answer or its error."""

import json
from typing import Any, NamedTuple, cast

from promptmill.errors import JobError
from promptmill.protocol.bodies import Answer, unpack, unpack_value
from promptmill.protocol.job_creator import FileRow, Origin
from promptmill.protocol.openai import output_line

from .outputs import RequestOutput, read_output


class FinishedRow(NamedTuple):
    """It is decoded only when it is read, so that the connection's loop does none of that work."""

    origin: Origin  # which says what `metadata` holds
    position: int  # its index in the job
    cursor: int | None  # its place in the order that rows finished; None if the job was cancelled before it did
    body: bytes
    metadata: bytes

    def answer(self) -> Answer:
        """The engine's answer, or the error."""
        return cast(Answer, unpack(self.body))

    def file_row(self) -> FileRow | None:
        """Where in a file it came from. None for a row that a program added."""
        if self.origin not in ("submit_file", "run", "http"):
            return None
        if not self.metadata:  # it was damaged on the disk, and the row has failed for that
            keys = ["openai_batch"] if self.origin == "http" else []
            return FileRow(self.position, None, "", f"row {self.position}", "{}", keys)
        if self.origin == "http":
            line = unpack(self.metadata)
            given = json.dumps({"custom_id": line["custom_id"]})
            refused = line.get("refused", b"")
            return FileRow(self.position, None, "", f"line {line['line']}", given, ["openai_batch"], refused=refused)
        return FileRow(*unpack(self.metadata))

    def given(self) -> Any:
        """Its columns, or the metadata that a program gave it."""
        if file_row := self.file_row():
            return json.loads(file_row.input)
        return unpack_value(self.metadata) if self.metadata else None

    def as_batch_line(self, answer: Answer, key_prefix: str = "") -> dict[str, Any]:
        """A line of an OpenAI batch's output, for a row that was a line of its input."""
        file_row = self.file_row()
        assert file_row
        return output_line(f"{key_prefix}{file_row.row}", self.given().get("custom_id"), file_row.where, answer)

    def as_output(self, job_name: str) -> RequestOutput:
        """As the library returns it. A row of a file has its columns for metadata."""
        if (file_row := self.file_row()) and "openai_batch" in file_row.keys:
            raise JobError(f"job {job_name!r} is an OpenAI batch: `promptmill results` writes its lines", "unsupported")
        output: RequestOutput = read_output(self.position, self.body, self.cursor, self.given())
        return output


class BrowsedRow(NamedTuple):
    """A row with its request. While it is unfinished, `stored` has no answer."""

    stored: FinishedRow
    packed_request: bytes

    @property
    def has_finished(self) -> bool:
        return self.stored.cursor is not None

    def request(self) -> dict[str, Any]:
        """The fields of a `Body`, unchecked. A row that could not be made into a request has none of them."""
        return dict(unpack_value(self.packed_request)) if self.packed_request else {}
