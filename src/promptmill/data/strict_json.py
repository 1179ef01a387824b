"""JSON that every parser accepts, and that every line splitter leaves on one line."""

import base64
import json
import math
import re
from datetime import date
from typing import Any

import pydantic_core

_INFINITY = 1e308
_VECTOR_LENGTH = 64
_UNSAFE = re.compile("[\x7f-\x9f\u2028\u2029\ud800-\udfff]")


def _spelt(value: date | bytes) -> str:
    """JSON has neither dates nor bytes."""
    return value.isoformat() if isinstance(value, date) else base64.b64encode(value).decode()


_encode = json.JSONEncoder(ensure_ascii=False, allow_nan=False, default=_spelt).encode


def dumps(value: Any) -> str:
    """NaN becomes null, and an infinity becomes 1e308 with its sign."""
    try:
        text = _encode(value)
    except ValueError:
        text = _encode(_finite(value))
    return text if text.isascii() else _UNSAFE.sub(lambda found: f"\\u{ord(found[0]):04x}", text)


def dump_line(value: Any) -> bytes:
    """Python's own encoder takes longer to write an embedding than a GPU takes to compute it, so it gets none."""
    vectors = [key for key, item in value.items() if _is_vector(item)] if isinstance(value, dict) else ()
    if not vectors:
        return f"{dumps(value)}\n".encode()
    members = (
        b"%b: %b" % (dumps(str(key)).encode(), pydantic_core.to_json(item) if key in vectors else dumps(item).encode())
        for key, item in value.items()
    )
    return b"{%b}\n" % b", ".join(members)


def as_text(value: Any) -> str:
    """Text as it is and anything else as JSON, for a column of text. UTF-8 cannot hold a lone surrogate."""
    if not isinstance(value, str):
        return _spelt(value) if isinstance(value, date | bytes) else dumps(value)
    return value if value.isascii() else value.encode(errors="backslashreplace").decode()


def _is_vector(value: Any) -> bool:
    """Whether it is a long list of finite floats."""
    is_long = type(value) is list and len(value) >= _VECTOR_LENGTH
    return is_long and set(map(type, value)) == {float} and math.isfinite(sum(value))


def _finite(value: Any) -> Any:
    if isinstance(value, float) and not math.isfinite(value):
        return None if math.isnan(value) else math.copysign(_INFINITY, value)
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    return [_finite(item) for item in value] if isinstance(value, list | tuple) else value
