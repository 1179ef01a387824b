"""Shows what a run would send, with no model loaded."""

import json
from collections.abc import Callable

from promptmill import data
from promptmill.errors import RequestError
from promptmill.protocol.bodies import read_body, unpack
from promptmill.protocol.params import PoolingParams, SamplingParams
from promptmill.protocol.rows import Row
from promptmill.worker.engines import openai_shapes, request_checks

from .requests import Recipe

_SHOWN = 3


def dry_run(source: data.Input, recipe: Recipe, say: Callable[[str], None]) -> int:
    """Returns how many rows would fail. Whether a prompt fits the context is known only to the model."""
    rows = failures = 0
    for note in source.notes:
        say(note)
    noted = len(source.notes)
    for row in source:
        rows += 1
        if fault := _fault(recipe.request(row, source)):
            failures += 1
            say(f"would fail: {row.where}: {fault}")
        elif rows - failures <= _SHOWN:
            later = {"later_turns": row.later_turns} if row.later_turns else {}
            sent = {**(row.prompt or {}), **later, "sampling_params": recipe.params_of(row)}
            say(f"row {row.index}: {json.dumps(sent, ensure_ascii=False)}")
    for note in source.notes[noted:]:
        say(note)
    say(f"{rows:,} {'row' if rows == 1 else 'rows'}, of which {failures:,} would fail")
    return failures


def show_function_rows(source: data.Input, say: Callable[[str], None]) -> int:
    """What a function would get. It is not called, since it may do more than call a model."""
    rows = 0
    for note in source.notes:
        say(note)
    for row in source:
        rows += 1
        if row.error:
            say(f"would fail: {row.error}")
        elif rows <= _SHOWN:
            say(f"row {row.index}: {row.cells!r}")
    say(f"{rows:,} rows")
    return 0


def _fault(request: Row) -> str | None:
    if request.outcome is not None:
        return str(unpack(request.body)["error"][1])
    try:
        body = read_body(request.body)
        if body.task == "http":
            openai_shapes.read_request(body)
        else:
            request_checks.read_params(
                body.params, 2**31, (), SamplingParams if body.task in ("generate", "choose") else PoolingParams
            )
    except RequestError as error:
        return error.message
    return None
