"""Finding the one type that holds all of a column's values."""

from datetime import date, datetime
from typing import Any

from promptmill.data import strict_json

# A shape is None (only nulls so far), the name of an Arrow type, [shape] for a list, or {name: shape}.
Shape = Any

WIDE_INT = "long"  # an int64 that a double would round
ZONED_TIME = "zoned"  # a timestamp in UTC
_MAX_FIELDS = 256
_MAX_DEPTH = 12


def width_of(shape: Shape) -> int:
    """How many columns it has in the file."""
    if isinstance(shape, list):
        return width_of(shape[0])
    return sum(map(width_of, shape.values())) if shape and isinstance(shape, dict) else 1


def widened(shape: Shape, value: Any, depth: int = 0) -> Shape:
    """The shape that holds `value` and all that `shape` held. Text holds anything."""
    if value is None or shape == "string":
        return shape
    if depth > _MAX_DEPTH:
        return "string"
    if isinstance(value, dict) and isinstance(shape, dict | None):
        fields = shape or {}
        for name, item in value.items():
            fields[name] = widened(fields.get(name), item, depth + 1)
        return fields if len(fields) <= _MAX_FIELDS else "string"
    if isinstance(value, list) and isinstance(shape, list | None):
        inner = shape[0] if shape else None
        for item in value:
            inner = widened(inner, item, depth + 1)
        return [inner]
    own = _simple_type(value)
    if shape is None or shape == own:
        return own
    for wider in ("double", WIDE_INT):
        if (shape, own) in (("int64", wider), (wider, "int64")):
            return wider
    return "string"


def _simple_type(value: Any) -> str:
    if type(value) is int and -(2**63) <= value < 2**63:
        return "int64" if abs(value) <= 2**53 else WIDE_INT
    if isinstance(value, datetime):
        return ZONED_TIME if value.tzinfo else "timestamp[us]"
    return {bool: "bool", float: "double", bytes: "binary", date: "date32"}.get(type(value), "string")


def fitted(value: Any, shape: Shape) -> Any:
    """The value as a column of this shape holds it."""
    if value is None or shape == "null":
        return None
    if shape == "string" or not shape:  # Parquet has no struct without fields, so `{}` is text too
        return strict_json.as_text(value)
    if isinstance(shape, dict):
        return {strict_json.as_text(name): fitted(item, shape[name]) for name, item in value.items()}
    return [fitted(item, shape[0]) for item in value] if isinstance(shape, list) else value
