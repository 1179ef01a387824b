"""What a pipeline is to do with each row."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from promptmill.client.options import check_text
from promptmill.errors import UsageError

EXAMPLE = """For example:

    async def summarise(llm, row):
        answer = await llm.chat(f"Summarise: {row['text']}")
        return {"summary": answer.text}"""


@dataclass(frozen=True)
class Pipeline:
    """Making one raises a UsageError for whatever cannot work."""

    function: Callable[..., Any] | None  # None where the plan's template or turns make the requests
    id_column: str | None = None
    concurrency: int | None = None
    row_timeout_s: float | None = None
    trace: Path | None = None
    defaults: Mapping[str, Any] = field(default_factory=dict)  # for the options of the function's calls
    overrides: Mapping[str, Any] = field(default_factory=dict)  # these win over a call's own

    def __post_init__(self) -> None:
        if self.function is not None:
            _check_function(self.function)
        check_text("id", self.id_column)
        if self.concurrency is not None and not (isinstance(self.concurrency, int) and self.concurrency >= 1):
            raise UsageError("concurrency: give a whole number from 1")
        if self.row_timeout_s is not None and not (
            isinstance(self.row_timeout_s, int | float) and self.row_timeout_s > 0
        ):
            raise UsageError("row_timeout: give a number of seconds, above 0")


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
