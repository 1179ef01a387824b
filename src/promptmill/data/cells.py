"""Reading one cell's value, whichever format it came in."""

import ast
import json
import re
import warnings
from collections.abc import Callable, Sequence
from datetime import date, time, timedelta
from decimal import Decimal
from typing import Any

MAX_DEPTH = 64
_SPELT = (date, time, timedelta, Decimal)  # A file gives these as text, and a program's rows should agree.

# NumPy prints an array with no commas between its texts, numbers or objects. Python would read its texts as one.
_QUOTED = r"""(?:'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+")"""
_PRINTED_ARRAY = re.compile(rf"\[(?:{_QUOTED}\s*+){{2,}}+\]|\[ *+(?:[-\d.]++\s*+){{2,}}+\]|\[\{{.*\}}\n \{{[\s\S]*")


class RowError(Exception):
    """This row cannot be sent. The others can."""


def is_unset(value: Any) -> bool:
    """Each format has its own empty cell: null, NaN, no text, no items."""
    if isinstance(value, str):
        return not value.strip()
    return value is None or value != value or value in ([], {})


def parsed(value: Any) -> Any:
    """What a text cell spells in JSON, or in Python as pandas writes lists; else the cell as it is."""
    if not isinstance(value, str):
        return value
    try:
        try:
            result = json.loads(value)
        except ValueError:
            if _PRINTED_ARRAY.fullmatch(value.strip()):
                raise RowError(f"{value[:60]!r} is an array as NumPy prints it; save a list, with .tolist()") from None
            with warnings.catch_warnings(action="ignore"):
                result = json.loads(json.dumps(ast.literal_eval(value.strip())))
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return value
    return value if is_too_deep(result) else result


def parsed_with_items(cell: Any) -> Any:
    """What a cell spells. If that is a list, each item may be the JSON text of an object too."""
    value = parsed(cell)
    if not (isinstance(value, list) and value and isinstance(value[0], str)):
        return value
    items = [parsed(item) for item in value]
    return items if all(isinstance(item, dict) for item in items) else value


def as_text(value: Any, what: str) -> str:
    """Text or a date as it is, and any other value as JSON. `what` names the value in an error."""

    def spelt(item: Any) -> str:
        if not isinstance(item, _SPELT):
            raise RowError(f"{what} is binary, not text")
        return str(item)

    try:
        return str(value) if isinstance(value, (str, *_SPELT)) else json.dumps(value, ensure_ascii=False, default=spelt)
    except TypeError:
        raise RowError(f"{what} has a key that is not text") from None


def fault_of_all(head: Sequence[dict[str, Any]], use: Callable[[dict[str, Any]], object]) -> RowError | None:
    """The first row's error, if `use` fails on each of a file's first rows. The mistake is then in an option."""
    faults = []
    for cells in head:
        try:
            use(cells)
        except RowError as error:
            faults.append(error)
    return faults[0] if head and len(faults) == len(head) else None


def is_too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        level = [item for item in level if isinstance(item, dict | list)]
        if not level:
            return False
        level = [child for item in level for child in (item.values() if isinstance(item, dict) else item)]
    return True
