"""Telling the `index` and `error` of one of our own outputs from a user's columns of those names."""

import os
from collections.abc import Sequence
from pathlib import Path

from promptmill.data.cells import is_unset
from promptmill.data.read.table import Cells

# The last columns of one of our outputs, in CSV and in the other formats.
_ERROR_COLUMNS = (["error.code", "error.message"], ["error"])
_OUR_CODES = frozenset(
    {"invalid_request", "context_length_exceeded", "too_large", "unsupported", "forbidden", "length", "invalid_json"}
    | {"invalid_answer", "check_failed", "function_error", "timeout", "engine_crash", "engine_error", "damaged"}
    | {"aborted", "cancelled"}
)


class EarlierOutput:
    """For a pipeline's input. `head` is its first rows, and `is_known` says that a run is known to have made it.

    Otherwise the two columns are left out only where that loses nothing, since the new output's own say the same.
    """

    def __init__(self, columns: Sequence[str] = (), head: Sequence[Cells] = (), *, is_known: bool = False) -> None:
        ends = [end for end in _ERROR_COLUMNS if list(columns[:1]) == ["index"] and list(columns[-len(end) :]) == end]
        self._names, self._is_known = ["index", *ends[0]] if ends else [], is_known
        is_ours = is_known or all(self._says_nothing_new(cells, position) for position, cells in enumerate(head))
        self.left_out = self._names if is_ours else []

    def own_cells(self, cells: Cells, position: int) -> Cells:
        """The row's cells without those that the earlier run added."""
        if not (self.left_out and (self._is_known or self._says_nothing_new(cells, position))):
            return cells
        return {name: value for name, value in cells.items() if name not in self.outside_identity(cells)}

    def outside_identity(self, cells: Cells) -> list[str]:
        """A row stays the same row when it moves. Kept answers depend on this, so it goes by the names alone."""
        return [] if isinstance(cells.get("error"), str) else self._names

    def error_in(self, cells: Cells) -> dict[str, str] | None:
        """The error with which the earlier run failed this row."""
        if not self._names:
            return None
        error = cells.get("error") or {"code": cells.get("error.code"), "message": cells.get("error.message")}
        if not (isinstance(error, dict) and error.keys() == {"code", "message"} and error["code"]):
            return None
        is_ours = self._is_known or str(error["code"]) in _OUR_CODES
        return {"code": str(error["code"]), "message": str(error["message"])} if is_ours else None

    def _says_nothing_new(self, cells: Cells, position: int) -> bool:
        has_no_error = all(is_unset(cells.get(name)) for name in self._names[1:])
        return str(cells.get("index")) == str(position) and (has_no_error or self.error_in(cells) is not None)


def numbering_of(cells: Cells) -> Cells:
    """The part of a row that `EarlierOutput` looks at."""
    return {name: cells[name] for name in ("index", *_ERROR_COLUMNS[0], *_ERROR_COLUMNS[1]) if name in cells}


def has_state_folder(file: str) -> bool:
    """Whether a run's state lies beside this file, or beside its folder."""
    return any(os.path.isdir(f"{path}.state") for path in (file, Path(file).absolute().parent))  # noqa: PTH112, which never raises
