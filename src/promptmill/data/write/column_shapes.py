"""Finding the one type that holds all of a column's values."""

from dataclasses import dataclass
from datetime import date, datetime
from typing import Any

from promptmill.data import strict_json

# A shape is None (only nulls so far), the name of an Arrow type, [shape] for a list, or {name: shape}.
Shape = Any

WIDE_INT = "long"  # an int64 that a double would round
ZONED_TIME = "zoned"  # a timestamp in UTC
SHAPES_KEY = b"promptmill.shapes"  # in a file's footer
_MAX_FIELDS = 256
_MAX_DEPTH = 12


@dataclass(frozen=True)
class InputColumn:
    """In place of a shape, for a column that has the type which it had in an Arrow input."""

    name: str
    kind: Any
    shape: Shape  # of the cells that the rows have


def noted(shape: Shape) -> Shape:
    """The shape as a file's footer has it: plain JSON, with the names that the file's columns have."""
    if isinstance(shape, InputColumn):
        return noted(shape.shape)
    if isinstance(shape, dict):
        return {strict_json.as_text(name): noted(inner) for name, inner in shape.items()}
    return [noted(shape[0])] if isinstance(shape, list) else shape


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
        for item in value[:1] if _has_only_floats(value) else value:
            inner = widened(inner, item, depth + 1)
        return [inner]
    own = _simple_type(value)
    return own if shape == own else merged(shape, own)


def merged(first: Shape, second: Shape, depth: int = 0) -> Shape:
    """The shape that holds all that these two hold."""
    # "null" is the `input` of a file whose rows have no cells.
    if first in (None, "null"):
        return first if second is None else second
    if second in (None, "null"):
        return first
    if isinstance(first, dict) and isinstance(second, dict):
        fields = {name: merged(first.get(name), second.get(name), depth + 1) for name in first | second}
        # A row's own columns, and those of its `input`, are never joined into one.
        return fields if len(fields) <= _MAX_FIELDS or depth < 2 else "string"
    if isinstance(first, list) and isinstance(second, list):
        return [merged(first[0], second[0], depth + 1)]
    for wider in ("double", WIDE_INT):
        if (first, second) in (("int64", wider), (wider, "int64")):
            return wider
    return first if first == second else "string"


def arrow_type(shape: Shape, *, as_dictionary: bool = False) -> Any:
    """With `as_dictionary`, the cells outside lists are two-byte indices into a dictionary."""
    import pyarrow

    if isinstance(shape, InputColumn):
        return shape.kind
    if isinstance(shape, list):
        return pyarrow.list_(arrow_type(shape[0]))
    if shape and isinstance(shape, dict):
        return pyarrow.struct(
            (strict_json.as_text(name), arrow_type(inner, as_dictionary=as_dictionary)) for name, inner in shape.items()
        )
    alias = "int64" if shape == WIDE_INT else shape or "string"
    plain = pyarrow.timestamp("us", "UTC") if shape == ZONED_TIME else pyarrow.type_for_alias(alias)
    return pyarrow.dictionary(pyarrow.int16(), plain) if as_dictionary else plain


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
    if not (isinstance(shape, list) and isinstance(value, list)):
        return value
    if shape[0] in ("float32", "double") and _has_only_floats(value):
        return value
    return [fitted(item, shape[0]) for item in value]


def _has_only_floats(values: list[Any]) -> bool:
    """As an embedding does, whose items would take longer to go through one by one than a GPU took for them."""
    return set(map(type, values)) == {float}
