"""The items that messages carry by the thousand. They are tuples, because those are the cheapest to pack."""

from typing import Annotated, NamedTuple

from pydantic import Field

from . import limits

MOST_TOKENS = 2**31 - 1

Count = Annotated[int, Field(ge=0, lt=2**63, strict=True)]
Tokens = Annotated[int, Field(ge=0, le=MOST_TOKENS, strict=True)]
Blob = Annotated[bytes, Field(strict=True)]
PrefixKey = Annotated[bytes, Field(max_length=256, strict=True)]

# A ticket is a request's index, with its generation in the bits above. A row that is retried on
# purpose gets the next generation, so that an output of the earlier try cannot be taken for its answer.
INDEX_BITS = 32
INDEX_MASK = 2**INDEX_BITS - 1

OK, CUT, FAILED, ABORTED = range(4)  # CUT is by length
Outcome = Annotated[int, Field(ge=OK, le=ABORTED, strict=True)]


class Request(NamedTuple):
    """One prompt with its parameters. The broker never looks inside `body`."""

    ticket: Count
    key: PrefixKey
    max_tokens: Tokens  # 0 when there is no limit
    body: Annotated[Blob, Field(max_length=limits.REQUEST_BYTES)]


class Output(NamedTuple):
    """A request's one final answer or error."""

    ticket: Count
    outcome: Outcome
    prompt_tokens: Tokens
    cached_tokens: Tokens
    output_tokens: Tokens
    body: Annotated[Blob, Field(max_length=limits.OUTPUT_BYTES)]


class Delta(NamedTuple):
    """A streamed request's newest tokens. One may be lost, since the output repeats them all."""

    ticket: Count
    number: Count  # from 0, within one attempt
    body: Annotated[Blob, Field(max_length=limits.OUTPUT_BYTES)]


class Row(NamedTuple):
    """A request on its way into a stored job, which gives it its index."""

    key: PrefixKey
    max_tokens: Tokens
    body: Annotated[Blob, Field(max_length=limits.REQUEST_BYTES)]
    metadata: Annotated[Blob, Field(max_length=limits.REQUEST_BYTES)] = b""
    # Set for a row that need not run, since it is no valid request or has a kept answer. `body` is then its output.
    outcome: Outcome | None = None


def body_size(item: Request | Output | Delta) -> int:
    return len(item.body)


def row_size(row: Row) -> int:
    return len(row.body) + len(row.metadata)
