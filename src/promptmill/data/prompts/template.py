"""Templates: `{column}`, `{column[0]}` and `{column.field}` are replaced, and all else stays as typed."""

import difflib
import re
from collections.abc import Sequence
from typing import NamedTuple

from promptmill.data.cells import RowError, as_text
from promptmill.data.columns import fold, listed
from promptmill.data.prompts.column_paths import ColumnPath, path_in, root_of
from promptmill.data.read.table import Cells
from promptmill.errors import UsageError
from promptmill.padding import without_nulls

_BRACES = re.compile(r"\{([^{}\n]+)\}")
_DOUBLED = re.compile(r"(?<![\w}])\{\{\w[\w ]*\}\}")
_LIKE_A_NAME = re.compile(r"[^\W\d][\w ]+")
_LATEX_COMMAND = re.compile(r"\\\w+$")


def names_in(template: str) -> set[str]:
    """What may be column names, before the columns are known."""
    return {name for inside in _BRACES.findall(template) for name in (inside, root_of(inside))}


class Template:
    """A text with columns in braces. `makes` is what its messages call the result."""

    def __init__(self, source: str, columns: Sequence[str], makes: str = "prompt") -> None:
        self._parts: list[str | ColumnPath] = []
        self._left_as_typed: set[str] = set()
        self.notes = [f"the template's {found} keeps its outer braces" for found in _DOUBLED.findall(source)]
        for position, piece in enumerate(_BRACES.split(source)):
            if position % 2 == 0:
                self._parts.append(piece)
            elif field := path_in(piece, columns):
                self._parts.append(field)
            else:
                _refuse_near_miss(piece, columns)
                if _LIKE_A_NAME.fullmatch(piece) and not _LATEX_COMMAND.search(str(self._parts[-1])):
                    self.notes.append(f"the template's {{{piece}}} is no column, and is sent as it is typed")
                self._parts.append(f"{{{piece}}}")
                self._left_as_typed.add(root_of(piece))
        self.columns = list(dict.fromkeys(part.column for part in self._parts if isinstance(part, ColumnPath)))
        self._left_as_typed -= set(columns)
        if not self.columns:
            raise UsageError(
                f"the template names no column, so every {makes} would be the same. The columns are "
                f"{listed(columns)}; write one in braces, as in {{{columns[0]}}}"
            )

    def render(self, cells: Cells, *, is_padded: bool = False) -> str:
        """An object that `is_padded` is put in without its nulls, which stand for other rows' keys."""
        if late := self._left_as_typed and self._left_as_typed.intersection(cells):
            raise RowError(
                f"the template names {listed(sorted(late))}, which this row has and the first rows lack; "
                "give every row that column"
            )
        return "".join([part if isinstance(part, str) else _fill(part, cells, is_padded) for part in self._parts])


class Templates(NamedTuple):
    """Those of a run's templates that it has."""

    prompt: Template | None
    system: Template | None


def _fill(field: ColumnPath, cells: Cells, is_padded: bool) -> str:
    value = field.of(cells)
    if isinstance(value, str):
        return value
    if value is None or value != value:
        raise RowError(f"the row has no value for the template's {{{field.name}}}")
    return as_text(without_nulls(value) if is_padded else value, f"the template's {{{field.name}}}")


def _refuse_near_miss(typed: str, columns: Sequence[str]) -> None:
    if typed.lstrip().startswith(('"', "'")):
        return  # a JSON example
    guesses = {fold(typed), fold(re.split(r"[.\[]|!\w$|:\S*$", typed, maxsplit=1)[0])}
    for column in columns:
        if any(_is_near(guess, fold(column)) for guess in guesses if guess):
            raise UsageError(
                f"the template has {{{typed}}}, which is no column; did you mean {{{column}}}? "
                f"The columns are {listed(columns)}"
            )


def _is_near(typed: str, name: str) -> bool:
    likeness = difflib.SequenceMatcher(None, typed, name).ratio()
    has_one_slip = len(typed) == len(name) > 3 and likeness >= (len(name) - 1) / len(name)
    return has_one_slip or likeness > 0.8
