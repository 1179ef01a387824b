"""A program's values as plain data, which every output format can hold."""

import dataclasses
from collections.abc import Mapping
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from pathlib import PurePath
from typing import Any
from uuid import UUID

from pydantic import BaseModel

from promptmill.data.cells import RowError

_MAX_DEPTH = 64
_MAX_BITS = 4096  # Python refuses to print much longer numbers
_AS_THEY_ARE = frozenset({type(None), bool, float, str, bytes, date, datetime})


def plain(value: Any, depth: int = 0) -> Any:
    """A copy made of dicts, lists, text, numbers, bytes, dates and None. Raises a RowError if there can be none."""
    if type(value) in _AS_THEY_ARE or (type(value) is int and value.bit_length() < _MAX_BITS):
        return value
    if depth > _MAX_DEPTH:
        raise RowError(f"it holds itself, or is nested more than {_MAX_DEPTH} levels deep")
    if isinstance(value, Mapping):
        return {_name(key): plain(item, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item, depth + 1) for item in value]
    return plain(_simpler(value), depth + 1)


def _name(key: Any) -> str:
    return key if type(key) is str else str(plain(key))


def _simpler(value: Any) -> Any:
    if isinstance(value, BaseModel):
        return value.model_dump()
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, Enum):
        return value.value
    if isinstance(value, set | frozenset):
        return sorted(value, key=repr)  # A set's own order differs from run to run.
    if isinstance(value, datetime):  # pandas has its own, and one for a missing time that does not equal itself.
        return datetime.combine(value.date(), value.timetz()) if value == value else None
    if isinstance(value, str | Decimal | UUID | PurePath | time | timedelta):
        return str(value)
    if not isinstance(value, type):
        for method in ("tolist", "as_py"):  # of NumPy's and torch's values, and of Arrow's
            if hasattr(value, method):
                return getattr(value, method)()
    raise RowError("the number is too long" if isinstance(value, int) else f"it is of the type {type(value).__name__}")
