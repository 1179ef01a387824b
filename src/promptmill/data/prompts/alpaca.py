"""Alpaca's rows, whose prompt is in two columns: an `instruction`, and an `input` that is often empty."""

from collections.abc import Sequence
from typing import Any

from promptmill.data.cells import RowError, as_text, is_unset, parsed
from promptmill.data.columns import matching
from promptmill.data.read.table import Cells


class Alpaca:
    """Adds to the instructions of one file what its other columns have. `columns` are those that it has of them."""

    def __init__(self, columns: Sequence[str]) -> None:
        # JSON leaves an empty column out, so it may first be seen far down the file.
        self._input = (matching("input", columns) or ["input"])[0]
        self._history = next(iter(matching("history", columns)), None)
        self.columns = [name for name in columns if name in (self._input, self._history)]

    def content(self, instruction: str, cells: Cells) -> str | list[Any]:
        """The row's text, or a chat if the row has earlier turns."""
        given = cells.get(self._input)
        parts = [instruction, "" if is_unset(given) else as_text(given, f"column {self._input!r}")]
        text = "\n\n".join(part for part in parts if part.strip())
        if not text or self._history is None or is_unset(history := parsed(cells.get(self._history))):
            return text
        if not isinstance(history, list) or not all(map(_is_pair, history)):
            raise RowError(f"column {self._history!r} must be a list of pairs, each an instruction and its answer")
        turns = [*(turn for pair in history for turn in pair), text]
        return [{"role": "assistant" if at % 2 else "user", "content": turn} for at, turn in enumerate(turns)]


def _is_pair(value: Any) -> bool:
    return isinstance(value, list | tuple) and len(value) == 2 and all(isinstance(turn, str) for turn in value)
