"""Choosing the columns that hold a file's prompts, where no option names one."""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from promptmill.data.cells import RowError, as_text, is_unset, parsed
from promptmill.data.columns import LIKELY_COLUMNS, PROMPT_COLUMNS, fold, is_row_number, listed, matching
from promptmill.data.prompts import sharegpt
from promptmill.data.prompts.advice import CONVERT
from promptmill.data.prompts.chats import is_chat
from promptmill.data.read.table import Cells, Table
from promptmill.errors import UsageError

_SAY_WHICH = "Name it with --column NAME, or combine several with --template"
_OTHER_BATCHES = ({"custom_id", "params"}, {"request"}, {"recordId", "modelInput"})


class PromptColumns(NamedTuple):
    """A row has its prompt in one of `columns`."""

    columns: list[str]
    are_chats: bool = False  # even where they are written as text
    alpaca: "Alpaca | None" = None


def find_prompt_columns(table: Table, head: list[Cells], image: str | None, others: Collection[str]) -> PromptColumns:
    """By the names and by `head`, the file's first rows. `image` and `others` are columns with other uses."""
    found = [column for column in table.columns if fold(column) in PROMPT_COLUMNS]
    if head and all(sum(not is_unset(cells.get(name)) for name in found) > 1 for cells in head):
        raise UsageError(f"each of {listed(found)} could be the prompt. {_SAY_WHICH}")
    if found:
        return PromptColumns(found)
    own = [column for column in table.columns if not is_row_number(column) and column != image]
    own = [column for column in own if column not in others] or own
    found = own if len(own) == 1 else [column for column in own if fold(column) in LIKELY_COLUMNS]
    names = sorted(map(fold, found))
    # Alpaca's own `text` has the prompt together with the answer.
    if names in (["input", "instruction"], ["input", "instruction", "text"]):
        return PromptColumns([column for column in found if fold(column) == "instruction"], alpaca=Alpaca(own))
    if len(found) == 1:
        return PromptColumns(found, alpaca=Alpaca(own) if names == ["instruction"] and _may_gain_input(table) else None)
    chats = [name for name in own if fold(name) in sharegpt.COLUMNS and any(is_chat(row.get(name)) for row in head)]
    if len(chats) == 1:
        return PromptColumns(chats, are_chats=True)
    if table.has_header is False and len(texts := [name for name in own if _has_words(name, head)]) == 1:
        return PromptColumns(texts)
    raise UsageError(f"no column is clearly the prompt among {listed(table.columns)}. {_advice(table)}")


def _may_gain_input(table: Table) -> bool:
    """Whether it is an Alpaca file whose first rows happen to have no `input`."""
    return "output" in table.columns and "input" not in table.columns


def _has_words(column: str, head: list[Cells]) -> bool:
    return any(letter.isalpha() for cells in head for letter in cells.get(column, ""))


def _advice(table: Table) -> str:
    if any(names.issubset(table.columns) for names in _OTHER_BATCHES):
        return f"{_SAY_WHICH}. {CONVERT}"
    if turns := [column for column in table.columns if fold(column) == "turns"]:
        return f"{_SAY_WHICH}. To run a user's turns as one conversation, give --turns-column {turns[0]}"
    advice = _SAY_WHICH + (". If those are a row and not a header, give --no-header" if table.has_header else "")
    return advice + (". If each line is a prompt, give --format text" if table.kind.startswith("CSV") else "")


class Alpaca:
    """Adds an Alpaca file's `input` and `history` to its instructions. `columns` are those that it has of the two."""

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
