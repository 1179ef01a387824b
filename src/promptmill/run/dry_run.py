"""Shows what a run would send, with no model loaded."""

import json
from collections.abc import Callable
from dataclasses import replace

from promptmill import data
from promptmill.errors import RequestError
from promptmill.protocol.bodies import read_body
from promptmill.protocol.params import PoolingParams, SamplingParams
from promptmill.terminal_text import counted
from promptmill.worker.engines import openai_shapes, request_checks

from .rows import RunRow, RunRows
from .sampled_rows import SampledRows
from .spec import RunSpec

_SHOWN = 3


def dry_run(spec: RunSpec, say: Callable[[str], None]) -> int:
    """Returns how many rows would fail. Whether a prompt fits the context is known only to the model."""
    if spec.share and (files := [file.source for file in spec.share.own]):
        spec = replace(spec, source=data.Input(files, spec.source.read_options, spec.source.prompt_options))
    notes, rows, failures = spec.source.notes, 0, 0
    while notes:
        say(notes.pop(0))
    for row in SampledRows(spec) if spec.sample else RunRows(spec):
        rows += 1
        if fault := row.error["message"] if row.error else _fault(row):
            failures += 1
            say(f"would fail: {fault}")
        elif rows - failures <= _SHOWN:
            say(f"row {row.index}: {_shown(row, spec)}")
    while notes:
        say(notes.pop(0))
    say(f"{counted(rows, 'row')}, of which {failures:,} would fail")
    return failures


def _shown(row: RunRow, spec: RunSpec) -> str:
    """What would be sent, or what a function would get. That is not called, since it may do more than call a model."""
    if row.given is None:
        return repr(row.cells)
    later = {"later_turns": row.given.later_turns} if row.given.later_turns else {}
    sent = {**(row.given.prompt or {}), **later, "sampling_params": spec.request.params_of(row.given)}
    return json.dumps(sent, ensure_ascii=False)


def _fault(row: RunRow) -> str | None:
    if row.request is None:
        return None
    try:
        body = read_body(row.request.body)
        if body.task == "http":
            openai_shapes.read_request(body)
        else:
            request_checks.read_params(
                body.params, 2**31, (), SamplingParams if body.task in ("generate", "choose") else PoolingParams
            )
    except RequestError as error:
        return f"{row.where}: {error.message}"
    return None
