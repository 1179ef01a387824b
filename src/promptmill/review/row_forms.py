"""An output row has a form for each format and layout. These functions bring the forms together."""

import json
from contextlib import suppress
from typing import Any

from promptmill import data
from promptmill.data.write.reading_back import index_of

Row = dict[str, Any]

# CSV has all of these as text, and Parquet some.
_NOT_TEXT = (
    *("index", "prompt_tokens", "output_tokens", "embedding", "probs", "coverage", "score", "scores", "ranks"),
    *("tool_calls", "parsed", "logprobs", "prompt_logprobs", "completions", "answers", "response"),
)
_BATCH_KEYS = {"id", "custom_id", "response", "error"}


def layout_of(row: Row) -> data.Layout:
    """That of a row as a file has it, or as `restored` gives it. Nothing tells which flat columns are the input's."""
    if row.keys() == _BATCH_KEYS:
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


def as_answer(row: Row) -> Row:
    """An OpenAI batch line as a row like any other. The ids and times in its response differ from run to run."""
    if row.keys() != _BATCH_KEYS:
        return row
    response, error = row["response"] or {"status_code": 0, "body": {}}, row["error"]
    body = response["body"] if isinstance(response["body"], dict) else {}
    if response["status_code"] >= 400:
        said = body.get("error") or body
        error = {"code": f"status {response['status_code']}", "message": str(said.get("message", said))}
    answer = {"index": index_of(row), "input": {"custom_id": row["custom_id"]}, "error": error}
    samples = [_sample(choice) for choice in body.get("choices") or ()]
    if not samples:
        return answer | {"response": None if error else body.get("data") or body.get("output") or body}
    tokens = (body.get("usage") or {}).get("completion_tokens")
    return answer | samples[0] | {"output_tokens": tokens} | ({"completions": samples} if samples[1:] else {})


def _sample(choice: Row) -> Row:
    message = choice.get("message") or {"content": choice.get("text")}
    sample = {"text": message.get("content"), "finish_reason": choice.get("finish_reason")}
    return sample | {key: message[key] for key in ("reasoning", "tool_calls") if message.get(key)}
