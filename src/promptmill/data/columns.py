"""The column names that mean something, and finding a column by a name as people type it."""

from collections.abc import Iterable, Sequence

from promptmill.errors import UsageError

PROMPT_COLUMNS = ("prompt", "messages", "prompt_token_ids")
LIKELY_COLUMNS = ("question", "instruction", "input", "text")
UNNAMED = "Unnamed: "
UNNAMED_LABELS = "__index_level_"  # how Arrow begins the name of a frame's index that has none


def fold(name: str) -> str:
    """A name without the differences that people do not mean: case, and spaces around or in it."""
    return "_".join(name.casefold().replace("-", " ").split())


def matching(name: str, columns: Sequence[str]) -> list[str]:
    return [name] if name in columns else [column for column in columns if fold(column) == fold(name)]


def find(name: str, columns: Sequence[str], option: str) -> str:
    """The one column that `option` means by `name`."""
    found = matching(name, columns)
    if len(found) != 1:
        advice = ". With --no-header, a table's columns are 1, 2 and so on" if name.isdigit() else ""
        raise UsageError(f"{option} needs a column {name!r}, but the columns are {listed(columns)}{advice}")
    return found[0]


def is_row_number(column: str) -> bool:
    """Whether this is the index that pandas saves beside a table's own columns."""
    return column.startswith((UNNAMED, UNNAMED_LABELS))


def listed(columns: Iterable[str]) -> str:
    names = [repr(name[:60]) for name in columns]
    return ", ".join(names[:30]) + (f" and {len(names) - 30} more" if len(names) > 30 else "")
