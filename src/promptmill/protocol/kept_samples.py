"""The samples that a client has kept of a request, and sends with it when it asks for more of them or longer ones."""

from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field

_Count = Annotated[int, Field(ge=0, lt=2**63)]


class KeptSample(BaseModel):
    """A `Completion`, as a worker reads it from a client."""

    model_config = ConfigDict(defer_build=True)

    text: str
    token_ids: Annotated[list[_Count], Field(fail_fast=True)]
    finish_reason: str
    stop_reason: int | str | None = None
    cumulative_logprob: float | None = None
    logprobs: list[dict[int, tuple[float, int | None, str | None]] | None] = []
    length: _Count = 0
    reasoning: str | None = None
    tool_calls: list[dict[str, Any]] = []
    content: str | None = None


class KeptSamples(BaseModel):
    """Of an answer to the same request with another `n`, a lower `max_tokens` or a shorter context."""

    model_config = ConfigDict(defer_build=True)

    samples: Annotated[list[KeptSample], Field(fail_fast=True)]
    cut_at: _Count | None  # the most tokens that a sample could have, if that is now more
    prompt_tokens: _Count
    made_by: str
