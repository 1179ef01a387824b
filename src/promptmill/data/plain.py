"""A program's values as plain data, which every output format can hold."""

import dataclasses
from collections.abc import Callable, Mapping
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from pathlib import PurePath
from typing import Any
from uuid import UUID

import msgpack
from pydantic import BaseModel

from promptmill.data.cells import MAX_DEPTH, RowError
from promptmill.packing import Packer

_MAX_BITS = 4096  # Python refuses to print much longer numbers
_AS_THEY_ARE = frozenset({type(None), bool, float, str, bytes, date, datetime})
_TIME, _DATE, _LONG_NUMBER = 1, 2, 3
_READERS: dict[int, Callable[[str], Any]] = {
    _TIME: datetime.fromisoformat,
    _DATE: date.fromisoformat,
    _LONG_NUMBER: int,
}


def plain(value: Any, depth: int = 0) -> Any:
    """A copy made of dicts, lists, text, numbers, bytes, dates and None. Raises a RowError if there can be none."""
    if type(value) in _AS_THEY_ARE or (type(value) is int and value.bit_length() < _MAX_BITS):
        return value
    if depth > MAX_DEPTH:
        raise RowError(f"it holds itself, or is nested more than {MAX_DEPTH} levels deep")
    if isinstance(value, Mapping):
        return {_name(key): plain(item, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple):
        if _AS_THEY_ARE.issuperset(map(type, value)):  # such as an embedding
            return list(value)
        return [plain(item, depth + 1) for item in value]
    return plain(_simpler(value), depth + 1)


def is_missing(value: Any) -> bool:
    """Whether it is one of pandas' own nulls, of which `pd.NA` cannot even be compared."""
    return type(value).__name__ in ("NAType", "NaTType")


def _name(key: Any) -> str:
    return key if type(key) is str else str(plain(key))


def _simpler(value: Any) -> Any:
    if isinstance(value, BaseModel):
        return value.model_dump()
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if is_missing(value):
        return None
    if isinstance(value, Enum):
        return value.value
    if isinstance(value, set | frozenset):
        return sorted(value, key=repr)  # A set's own order differs from run to run.
    if isinstance(value, datetime):  # pandas has its own.
        return datetime.combine(value.date(), value.timetz())
    if isinstance(value, str | Decimal | UUID | PurePath | time | timedelta):
        return str(value)
    if not isinstance(value, type):
        for method in ("tolist", "as_py"):  # of NumPy's and torch's values, and of Arrow's
            if hasattr(value, method):
                return getattr(value, method)()
    raise RowError("the number is too long" if isinstance(value, int) else f"it is of the type {type(value).__name__}")


def pack_plain(value: Any) -> bytes:
    """Pack a value that `plain` has made. Steps' results are stored in this form, so it must not change."""
    return _PACKER.pack(value)


def unpack_plain(packed: bytes) -> Any:
    """The value again, with lists for any tuples."""
    return msgpack.unpackb(packed, ext_hook=_from_text, unicode_errors="surrogatepass")


def _as_text(value: date | int) -> msgpack.ExtType:
    if isinstance(value, date):
        return msgpack.ExtType(_TIME if isinstance(value, datetime) else _DATE, value.isoformat().encode())
    return msgpack.ExtType(_LONG_NUMBER, b"%d" % value)


def _from_text(kind: int, text: bytes) -> Any:
    return _READERS[kind](text.decode())


_PACKER = Packer(default=_as_text, unicode_errors="surrogatepass")
