"""Reading one cell's value, whichever format it came in."""

import ast
import json
import warnings
from typing import Any

from promptmill.files.json_reader import is_too_deep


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
            with warnings.catch_warnings(action="ignore"):
                result = json.loads(json.dumps(ast.literal_eval(value.strip())))
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return value
    return value if is_too_deep(result) else result


def without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    return [without_nulls(item) for item in value] if isinstance(value, list) else value
