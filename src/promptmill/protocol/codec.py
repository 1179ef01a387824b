"""Messages to bytes and back. A frame is the msgpack array `[version, session, number, kind, fields]`."""

from functools import cache
from typing import Any, NamedTuple

import msgpack
from pydantic import TypeAdapter, ValidationError
from pydantic_core import SchemaValidator

from promptmill.errors import PoolError

from . import limits, messages
from .messages import Message

VERSION = 2  # Each release raises it, so that a peer of another release is told what is wrong.
_KINDS = {kind.__name__: kind for kind in messages.ALL}


class ProtocolError(PoolError):
    code = "protocol_error"


class Envelope(NamedTuple):
    session: int
    number: int
    message: Message


def encode(message: Message, session: int = 0, number: int = 0) -> bytes:
    frame: bytes = msgpack.packb((VERSION, session, number, type(message).__name__, message), default=vars)
    # ZeroMQ would drop the connection over a larger frame, and say nothing.
    if len(frame) > limits.MESSAGE_BYTES:
        raise ProtocolError(f"a message of {len(frame):,} bytes is over the limit of {limits.MESSAGE_BYTES:,}")
    return frame


def decode(frame: bytes) -> Envelope:
    """Raises ProtocolError, and nothing else, whatever the bytes are."""
    try:
        parts = msgpack.unpackb(frame, max_array_len=min(len(frame), 2 * limits.WINDOW_ROWS))
    except (ValueError, TypeError) as error:
        raise ProtocolError(f"the message is not msgpack ({type(error).__name__})") from None
    match parts:
        case [int(version), *_] if version != VERSION:
            raise ProtocolError(
                f"protocol version {version} met version {VERSION}: "
                "install the same release of promptmill on every machine"
            )
        case [int(), int(session), int(number), str(kind), dict(fields)] if kind in _KINDS:
            try:
                return Envelope(session, number, _validator(kind).validate_python(fields))
            except ValidationError as error:
                raise ProtocolError(f"bad {kind} message: {explain(error)}") from None
    raise ProtocolError("the message is not one of promptmill's")


def explain(error: ValidationError) -> str:
    """The first fault, as a short line that names the field."""
    first = error.errors(include_url=False, include_input=False)[0]
    field = ".".join(str(part) for part in first["loc"] if "[" not in str(part))
    return f"{field[:200]}: {first['msg'][0].lower()}{first['msg'][1:]}"


@cache
def _validator(kind: str) -> SchemaValidator:
    return SchemaValidator(_fail_fast(TypeAdapter(_KINDS[kind]).core_schema))


def _fail_fast(schema: Any) -> Any:
    """Stop at a collection's first bad item. To list a million faults would stall the broker for seconds."""
    if isinstance(schema, list):
        return [_fail_fast(part) for part in schema]
    if not isinstance(schema, dict):
        return schema
    schema = {name: _fail_fast(part) for name, part in schema.items()}
    return schema | {"fail_fast": True} if schema.get("type") in ("list", "dict") else schema
