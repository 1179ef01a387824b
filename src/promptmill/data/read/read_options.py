"""Which rows of an input to read, and how."""

import io
from typing import Annotated, Literal, get_args

from pydantic import NonNegativeInt, field_validator

from promptmill.checked_options import CheckedOptions, Resume
from promptmill.errors import UsageError

Format = Literal["jsonl", "json", "csv", "tsv", "parquet", "excel", "text"]
Quoting = Literal["csv", "none"]
FORMATS, QUOTINGS = get_args(Format), get_args(Quoting)


class ReadOptions(CheckedOptions):
    """What is `None` is worked out from each file. A resume compares the rows, and so needs few of these."""

    format: Format | None = None
    encoding: str | None = None
    delimiter: str | None = None
    limit: NonNegativeInt | None = None
    shard: Annotated[tuple[int, int] | None, Resume.COMPARES] = None  # (I, N): the rows whose index modulo N is I
    quoting: Quoting | None = None  # "csv" lets quotes enclose a cell, and with "none" they are text
    no_header: bool = False  # a table's first row is data, and its columns are 1, 2 and so on
    sheet: str | int | None = None  # of a workbook: its name, or else its number from 1
    typed: bool = False  # dates and bytes stay what they are, for a function to get them
    keeps_types: bool = False  # the rows may be written as Parquet, so an Arrow input's columns are kept for that

    @field_validator("delimiter")
    @classmethod
    def _one_character(cls, delimiter: str | None) -> str | None:
        if delimiter in ("\\t", "tab"):
            return "\t"
        if delimiter is not None and (len(delimiter) != 1 or delimiter in '"\r\n'):
            raise UsageError(f"--delimiter must be one character, such as ';' or tab, not {delimiter!r}")
        return delimiter

    def model_post_init(self, _: object) -> None:
        if self.shard and not 0 <= self.shard[0] < self.shard[1]:
            raise UsageError(f"--shard I/N needs I from 0 to N-1, not {self.shard[0]}/{self.shard[1]}")
        try:
            io.TextIOWrapper(io.BytesIO(), self.encoding or "utf-8")
        except LookupError:
            raise UsageError(f"--encoding {self.encoding} is unknown; try utf-8, utf-16 or cp1252") from None
