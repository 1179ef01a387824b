"""Plain data as bytes, and back. Steps' results are stored in this form, so it must not change."""

from collections.abc import Callable
from datetime import date, datetime
from typing import Any

import msgpack

_TIME, _DATE, _LONG_NUMBER = 1, 2, 3
_READERS: dict[int, Callable[[str], Any]] = {
    _TIME: datetime.fromisoformat,
    _DATE: date.fromisoformat,
    _LONG_NUMBER: int,
}


def pack_plain(value: Any) -> bytes:
    """Pack a value that `files.plain` has made."""
    packed: bytes = msgpack.packb(value, default=_as_text, unicode_errors="surrogatepass")
    return packed


def unpack_plain(packed: bytes) -> Any:
    """The value again, with lists for any tuples."""
    return msgpack.unpackb(packed, ext_hook=_from_text, unicode_errors="surrogatepass")


def _as_text(value: date | int) -> msgpack.ExtType:
    if isinstance(value, date):
        return msgpack.ExtType(_TIME if isinstance(value, datetime) else _DATE, value.isoformat().encode())
    return msgpack.ExtType(_LONG_NUMBER, b"%d" % value)


def _from_text(kind: int, text: bytes) -> Any:
    return _READERS[kind](text.decode())
