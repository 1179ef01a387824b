"""Undoing what a table does to the objects in a column.

Arrow gives each object every key that any row's has, with null where it had none. Once a number is null or a fraction
in one row, Arrow or pandas also writes the others' 4 as 4.0. Both would change a prompt, or fail its parameters.
"""

from collections.abc import Container, Mapping
from typing import Any

# Under these keys, null is a value like any other: in a JSON schema, and in a call to a tool.
_MAY_HOLD_NULL = frozenset({"default", "const", "enum", "examples", "arguments", "extra_args"})


def is_padded(value: Any, may_be_null: Container[str] = ()) -> bool:
    """Whether it has a null that nobody would have meant, which shows that it has been through a table."""
    value = as_python(value)
    if isinstance(value, Mapping):
        return any(
            key not in may_be_null if item is None else is_padded(item, may_be_null)
            for key, item in value.items()
            if key not in _MAY_HOLD_NULL
        )
    return isinstance(value, list | tuple) and any(is_padded(item, may_be_null) for item in value)


def without_nulls(value: Any) -> Any:
    """A copy whose objects lack the keys that were null."""
    value = as_python(value)
    if isinstance(value, Mapping):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    return [without_nulls(item) for item in value] if isinstance(value, list) else value


def with_whole_numbers(value: Any) -> Any:
    """A copy in which 4.0 is 4."""
    if isinstance(value, dict):
        return {key: with_whole_numbers(item) for key, item in value.items()}
    if isinstance(value, list):
        return [with_whole_numbers(item) for item in value]
    return int(value) if isinstance(value, float) and value.is_integer() and abs(value) <= 2**53 else value


def unpadded(value: Any) -> Any:
    """The value as it was before it went into a table."""
    return with_whole_numbers(without_nulls(value))


def as_python(cell: Any) -> Any:
    """Arrow, polars and pandas each have a class of their own for a cell that holds a list of objects."""
    if hasattr(cell, "as_py"):
        return cell.as_py()
    if hasattr(cell, "to_list"):
        return cell.to_list()
    return cell.tolist() if getattr(cell, "dtype", None) == "object" else cell
