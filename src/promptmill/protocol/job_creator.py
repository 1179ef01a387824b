"""What made a stored job, and what that keeps in each row's metadata. Both are part of the format on disk."""

from typing import Literal, NamedTuple, NotRequired, TypedDict

# `Client.submit`, `Client.open_job`, `promptmill submit`, `promptmill run`, and a batch over HTTP.
Origin = Literal["submit", "open_job", "submit_file", "run", "http"]

REFUSED_BYTES = 8000  # This much is kept of a line that never became a request, for the dashboard to show.


class FileRow(NamedTuple):
    """It is stored by position, so a new field goes last, with a default."""

    row: int
    source: str | None  # where the input is several files
    output_file: str  # where the output is a folder
    where: str
    input: str  # as JSON, which can hold the lone surrogates that msgpack cannot
    keys: list[str]  # the optional keys that its output row has, even if it fails
    answer_key: bytes | None = None  # only in the jobs of earlier releases' runs, which kept their answers under it
    refused: bytes = b""  # the line, if it was refused and `input` does not show what it was


class BatchRow(TypedDict):
    """Of a batch over HTTP."""

    custom_id: str | None
    line: int
    refused: NotRequired[bytes]
