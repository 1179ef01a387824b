"""An output row for a person to read: its input, and then its answer."""

from collections.abc import Collection
from typing import IO, Any

from promptmill.data.strict_json import as_text
from promptmill.data.write.batch_answers import as_answer
from promptmill.data.write.layout import POOLING_KEYS, Layout
from promptmill.terminal_text import escape_controls, shortened

_ANSWER_KEYS = ("reasoning", "text", "tool_calls", *POOLING_KEYS, "response")
_MOST_CHARS = 500  # of an input's cell or a vector. An answer is shown whole.


class TerminalWriter:
    def __init__(self, stream: IO[str], layout: Layout) -> None:
        self._stream, self._layout = stream, layout

    def write(self, record: dict[str, Any]) -> None:
        flat = self._layout.flat
        text = readable_row(as_answer(record), {*flat.inputs} - {*flat.results} if flat else None) + "\n\n"
        encoding = getattr(self._stream, "encoding", None) or "utf-8"
        self._stream.write(text.encode(encoding, "backslashreplace").decode(encoding))

    def finish(self, layout: Layout) -> None:
        pass


def readable_row(row: dict[str, Any], flat_inputs: Collection[str] | None) -> str:
    """A line for each cell. Only a flat row has `flat_inputs`, which are the columns that came from the input."""
    cells = _answer_cells(row) if flat_inputs is None else _flat_cells(row, flat_inputs)
    if row.get("error"):
        cells.append(("error", row["error"]["message"]))
    # A text's later lines are indented, so that none of them can pass for another cell or row.
    lines = [f"{name}: {text}".replace("\n", "\n  ") for name, text in cells]
    return escape_controls("\n".join([f"[{row['index']}]", *lines]).expandtabs(4))


def _answer_cells(row: dict[str, Any]) -> list[tuple[str, str]]:
    cells = [(name, _text_of(value, is_short=True)) for name, value in (row.get("input") or {}).items()]
    for sample in row.get("completions") or row.get("answers") or [row]:
        for key in _ANSWER_KEYS:
            if sample.get(key) is not None:
                cells.append(("output" if key == "text" else key, _text_of(sample[key], is_short=key == "embedding")))
    return cells


def _flat_cells(row: dict[str, Any], inputs: Collection[str]) -> list[tuple[str, str]]:
    return [
        (name, _text_of(value, is_short=name in inputs or not isinstance(value, str)))
        for name, value in row.items()
        if name not in ("index", "error") and value is not None
    ]


def _text_of(value: Any, *, is_short: bool) -> str:
    return shortened(as_text(value), _MOST_CHARS) if is_short else as_text(value)
