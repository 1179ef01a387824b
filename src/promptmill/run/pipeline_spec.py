"""What a pipeline is to do with each row."""

import inspect
from pathlib import Path
from typing import Any

from pydantic import Field, PositiveFloat, PositiveInt

from promptmill.checked_options import CheckedOptions
from promptmill.client.cache.drawn_samples import DrawnSamples
from promptmill.errors import UsageError

EXAMPLE = """For example:

    async def summarise(llm, row):
        answer = await llm.chat(f"Summarise: {row['text']}")
        return {"summary": answer.text}"""


class PipelineSpec(CheckedOptions):
    """The options of `map`, `run --fn` and `run --turns-column`."""

    function: Any = None  # None where a template or a user's turns make the requests
    id: str | None = None  # the column that identifies a row
    concurrency: PositiveInt | None = None
    row_timeout: PositiveFloat | None = None
    trace: Path | None = None
    defaults: dict[str, Any] = Field(default_factory=dict)  # for the options of the function's calls
    overrides: dict[str, Any] = Field(default_factory=dict)  # these win over a call's own
    earlier_maps: DrawnSamples | None = None  # the client's, for a `map` that must not repeat those samples

    def model_post_init(self, _: object) -> None:
        if "function" in self.model_fields_set:
            _check_function(self.function)


def _check_function(function: Any) -> None:
    name = getattr(function, "__qualname__", type(function).__name__)
    if not callable(function) or isinstance(function, type):
        raise UsageError(f"fn: give an async function or a template, not {name}. {EXAMPLE}")
    forms = (function, inspect.unwrap(function), type(function).__call__)
    if not any(inspect.iscoroutinefunction(each) or inspect.isasyncgenfunction(each) for each in forms):
        raise UsageError(f"fn: {name} must be defined with `async def`. {EXAMPLE}")
    signature = inspect.signature(function, follow_wrapped=False)
    try:
        signature.bind("llm", "row")
    except TypeError:
        raise UsageError(f"fn: {name} takes {signature}, and must take (llm, row). {EXAMPLE}") from None
    if list(signature.parameters)[:2] == ["row", "llm"]:
        raise UsageError(f"fn: {name} takes (row, llm), and must take (llm, row). {EXAMPLE}")
