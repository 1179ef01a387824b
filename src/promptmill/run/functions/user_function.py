"""Calling the user's function for one row, and describing what it returns or raises."""

import dataclasses
import inspect
import traceback
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from promptmill.client.transport.callers_loop import runs_users_code
from promptmill.data.cells import RowError
from promptmill.data.plain import plain
from promptmill.errors import RequestError

from ..output_rows import OutputRow
from .llm import PipelineLLM
from .row_state import RowState

_OURS = str(Path(__file__).parent.parent.parent) + "/"


class UnwritableError(Exception):
    """A function has returned what no output can hold."""


async def run_function(function: Callable[..., Any], llm: PipelineLLM, row: RowState) -> list[OutputRow]:
    """A record for each value that it returns or yields. None gives no record."""
    runs_users_code.set(True)
    # From here on, only the function holds the cells, which may be large.
    work, row.row.cells = function(llm, row.row.cells), None
    if inspect.isasyncgen(work):
        return [_record(value) async for value in work if value is not None]
    value = await work
    return [] if value is None else [_record(value)]


def describe(error: BaseException, function: Callable[..., Any] | None) -> dict[str, str]:
    """A row's `error`, with the place in the user's code. A call that failed keeps its own code."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    if isinstance(error, UnwritableError):
        return {"code": "function_error", "message": str(error)}
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if not frame.filename.startswith(_OURS)]
    own_file = getattr(getattr(inspect.unwrap(function or describe), "__code__", None), "co_filename", None)
    frames = [frame for frame in frames if frame.filename == own_file] or frames
    place = f" ({frames[-1].filename}:{frames[-1].lineno})" if frames else ""
    if isinstance(error, RequestError):
        return {"code": error.code, "message": error.message + place}
    said = "".join(traceback.format_exception_only(error)).strip()
    return {"code": "function_error", "message": said[:2000] + place}


def users_traceback(error: BaseException) -> str:
    """As Python would print it, without the frames that are ours."""
    summary = traceback.TracebackException.from_exception(error)
    summary.stack[:] = [frame for frame in summary.stack if not frame.filename.startswith(_OURS)]
    return "".join(summary.format()).rstrip()


def _record(value: Any) -> OutputRow:
    try:
        is_a_row = isinstance(value, Mapping | BaseModel) or dataclasses.is_dataclass(value)
        cells = plain(value)
    except RowError as error:
        raise UnwritableError(f"{_part_at_fault(value)} cannot be written: {error}{_advice(str(error))}") from None
    return {"returned": cells if is_a_row and isinstance(cells, dict) else {"result": cells}}


def _part_at_fault(value: Any) -> str:
    for name, item in value.items() if isinstance(value, Mapping) else ():
        try:
            plain(item)
        except RowError:
            return f"the returned column {name!r}"
    return "the returned value"


def _advice(fault: str) -> str:
    if fault.endswith("RequestOutput"):
        return ". Return a part of it, such as its `text`"
    return ". Is an `await` missing?" if fault.endswith("coroutine") else ""
