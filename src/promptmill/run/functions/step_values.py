"""What a step returns or raises, wherever it runs."""

from functools import partial
from typing import Any

from promptmill.data.cells import RowError
from promptmill.data.plain import pack_plain, plain
from promptmill.errors import RequestError, UsageError


class StepTimeoutError(RequestError, TimeoutError):
    """A step has run for longer than its `timeout`."""

    def __init__(self, name: str, timeout: float) -> None:
        super().__init__(f"the step {name} took over {timeout:g} s", "timeout")


class NeedsThreadError(Exception):
    """A step cannot run in another process. The message goes on from the step's name."""


def name_of(function: Any) -> str:
    """For messages."""
    while isinstance(function, partial):
        function = function.func
    return str(getattr(function, "__name__", type(function).__name__))


def packed_result(function: Any, result: Any) -> bytes:
    """The form in which it is kept."""
    return pack_plain(as_plain("the result", function, result))


def as_plain(what: str, function: Any, value: Any) -> Any:
    """Refuses a value that is not plain data."""
    try:
        return plain(value)
    except RowError as error:
        raise UsageError(f"step: {what} of {name_of(function)} is not plain data: {error}") from None
