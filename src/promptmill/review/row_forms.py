"""An output row has a form for each format and layout. These functions bring the forms together."""

import json
from contextlib import suppress
from typing import Any

from promptmill import data
from promptmill.data.write.batch_answers import BATCH_KEYS

Row = dict[str, Any]

# CSV has all of these as text, and Parquet some.
_NOT_TEXT = (
    *("index", "prompt_tokens", "output_tokens", "embedding", "probs", "coverage", "score", "scores", "ranks"),
    *("tool_calls", "parsed", "logprobs", "prompt_logprobs", "completions", "answers", "response"),
)


def layout_of(row: Row) -> data.Layout:
    """That of a row as a file has it, or as `restored` gives it. Nothing tells which flat columns are the input's."""
    if row.keys() == BATCH_KEYS:
        return data.Layout(openai_batch=True)
    layout = data.Layout().widened(row.keys() & {*_NOT_TEXT, "source", "reasoning", "choice"})
    keys = {"input" if name.startswith("input.") else name for name in row}  # CSV has a column for each of its cells.
    if keys == set(layout.keys) and isinstance(row.get("input"), dict | None):
        return layout
    return data.Layout(flat=data.Flat((), tuple(row), is_returned=True))


def restored(row: Row, layout: data.Layout) -> Row:
    """A row of CSV or Parquet as JSON Lines would have it, as far as that can be known."""
    for name in ("index", "prompt_tokens", "output_tokens") if layout.flat else _NOT_TEXT:
        if isinstance(row.get(name), str):
            with suppress(ValueError, RecursionError):
                row[name] = json.loads(row[name])
    if layout.flat or layout.openai_batch or "input" in row:
        return row
    inputs = {name.removeprefix("input."): value for name, value in row.items() if name.startswith("input.")}
    return layout.fill(row | {"input": inputs})


def as_record(row: Row, layout: data.Layout, inputs: list[str] | None = None) -> Row:
    """The row as a run has it before it is written, without the cells of `inputs`."""
    if not layout.flat:
        return row
    left_out = {"index", "error", *(inputs or ())}
    cells = {name: value for name, value in row.items() if name not in left_out}
    return {"index": row["index"], "returned": cells, "error": row.get("error")}
