"""A row's system message, from `--system`, `--system-column` or `--system-template`."""

from collections.abc import Sequence

from promptmill.files.cells import RowError, is_unset
from promptmill.files.columns import find
from promptmill.files.options import PromptOptions
from promptmill.files.records import Cells
from promptmill.files.template import Template


class SystemMessage:
    """Makes the system messages of one file. `columns` are those that it reads."""

    def __init__(self, options: PromptOptions, template: Template | None, columns: Sequence[str]) -> None:
        self._text, self._template = options.system, template
        name = options.system_column
        self._column = None if name is None else find(name, columns, "--system-column")
        self.columns = template.columns if template else [self._column] if self._column else []

    def of(self, cells: Cells) -> str | None:
        """The message's text, or None if this row has none."""
        if self._template:
            return self._template.render(cells)
        if self._column is None:
            return self._text
        value = cells.get(self._column)
        if is_unset(value):
            return None
        if not isinstance(value, str):
            raise RowError(f"column {self._column!r} is not text, so it cannot be the system message")
        return value
