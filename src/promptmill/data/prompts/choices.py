"""The choices of `--choices`, and the lists of texts that a row's own cells may hold."""

import re
from collections.abc import Sequence
from typing import Any

from promptmill.data.cells import RowError, fault_of_all, is_unset, parsed
from promptmill.data.prompts.column_paths import find_path
from promptmill.data.prompts.prompt_options import PromptOptions
from promptmill.data.read.table import Cells
from promptmill.errors import UsageError

_OPEN_LIST = re.compile(r"\[[^\]]*$|\{[^}]*$")


class Choices:
    """Finds each row's choices, for options that have `choices` or a `choices_column`."""

    def __init__(self, options: PromptOptions, columns: Sequence[str], head: Sequence[Cells]) -> None:
        self._common, name = options.choices, options.choices_column
        self.path = None if name is None else find_path(name, columns, "--choices-column", head)
        if self.path and (fault := fault_of_all(head, self.of)):
            raise UsageError(f"--choices-column {self.path.name} fits none of the first rows. In the first, {fault}")

    def of(self, cells: Cells) -> list[str]:
        """Whether they are empty or repeated is checked when the request is made."""
        if self.path is None:
            return list(self._common or ())
        if is_unset(cell := self.path.of(cells)):
            raise RowError(f"the row has no choices in {self.path.name!r}")
        if isinstance(fields := parsed(cell), dict) and fields:
            field = next((name for name, value in fields.items() if isinstance(value, list)), "FIELD")
            raise RowError(f"{self.path.name!r} is an object; name its list, as in {self.path.name}.{field}")
        return choices_in(cell)


def choices_in(given: Any) -> list[str]:
    """A list, its JSON, or text with commas. Only a list keeps the spaces around a choice. A number becomes text."""
    listed = parsed(given) if isinstance(given, str) and given.lstrip().startswith("[") else given
    if isinstance(listed, str):
        return _split(listed.strip())
    if not (isinstance(listed, list | tuple) and all(isinstance(each, str | int | float) for each in listed)):
        raise RowError('the choices must be a list of texts, such as ["yes", "no"]')
    return [str(each) for each in listed]


def typed_choices(given: Any) -> list[str] | None:
    """Read the value of `--choices`, in which a mistake is a usage error."""
    try:
        return None if given is None else choices_in(given)
    except RowError as error:
        raise UsageError(f"--choices: {error}") from None


def _split(text: str) -> list[str]:
    """A list that cannot be read is refused, since its brackets and quotes would become parts of the choices."""
    choices = [each.strip() for each in text.split(",")]
    if _OPEN_LIST.match(choices[0]):
        raise RowError(f'{text[:60]!r} starts like a list, but is none; write it as ["yes", "no"]')
    return choices
