"""A row's system message, from `--system`, `--system-column` or `--system-template`."""

from collections.abc import Sequence

from promptmill.data.cells import RowError, is_unset
from promptmill.data.prompts.column_paths import find_path
from promptmill.data.prompts.prompt_options import PromptOptions
from promptmill.data.prompts.template import Template
from promptmill.data.read.table import Cells


class SystemMessage:
    """Makes the system messages of one file. `columns` are those that it reads."""

    def __init__(
        self, options: PromptOptions, template: Template | None, columns: Sequence[str], head: Sequence[Cells]
    ) -> None:
        self._text, self._template = options.system, template
        name = options.system_column
        self._path = None if name is None else find_path(name, columns, "--system-column", head)
        self.columns = template.columns if template else [self._path.name] if self._path else []

    def of(self, cells: Cells) -> str | None:
        """The message's text, or None if this row has none."""
        if self._template:
            return self._template.render(cells)
        if self._path is None:
            return self._text
        value = self._path.of(cells)
        if is_unset(value):
            return None
        if not isinstance(value, str):
            raise RowError(f"column {self._path.name!r} is not text, so it cannot be the system message")
        return value
