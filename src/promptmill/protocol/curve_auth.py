"""ZeroMQ's CURVE handshake: deciding whom to let in, and finding out why we were not."""

import asyncio
from collections.abc import Callable
from urllib.parse import urlsplit

import zmq
from zmq.utils import z85

from promptmill.errors import AccessError

from .keys import Key
from .sockets import Socket, handshake_socket

# The start of a ZMTP 3 greeting. The peer answers with all of its own, which names its mechanism.
_GREETING, _GREETING_BYTES, _MECHANISM = b"\xff" + bytes(8) + b"\x7f\x03", 64, slice(12, 32)
_PROBE_S = 2.0


class Authenticator:
    """Answers for every CURVE server socket of a context. Make it first: without one, any key gets in."""

    def __init__(self, context: zmq.Context[Socket], admits: Callable[[str], bool]) -> None:
        self._admits = admits
        self.socket = handshake_socket(context)
        self.sockets = (self.socket,)

    def close(self) -> None:
        self.socket.close()

    def answer_all(self) -> None:
        while self.socket.poll(0):
            self._answer()

    def _answer(self) -> None:
        """The frames of a peer that is let in carry its public key, which `sender_of` reads."""
        version, request, _, _, _, mechanism, *credentials = self.socket.recv_multipart()
        public = z85.encode(credentials[0]) if mechanism == b"CURVE" else b""
        status = b"200" if self._admits(public.decode()) else b"400"
        self.socket.send_multipart([version, request, status, b"", public, b""])


def sender_of(frame: zmq.Frame) -> str:
    return str(frame.get("User-Id"))


def host_of(frame: zmq.Frame) -> str:
    """Empty unless it came over TCP."""
    try:
        host = str(frame.get("Peer-Address"))
    except zmq.ZMQError:
        return ""
    return "" if host.startswith("localhost") else host.removeprefix("::ffff:")


def not_admitted(key: Key, address: str) -> AccessError:
    return AccessError(
        f"the broker at {address} refuses the key {key.name!r}: it was revoked, or added to another copy of broker.key"
    )


async def why_it_fails(address: str, key: Key | None) -> AccessError | None:
    """None if no broker is there: a tunnel or a proxy with nothing behind it hangs up just as a broker does."""
    has_keys = await _has_keys(address)
    if has_keys and key:
        return AccessError(f"the key {key.name!r} is for another pool than the one at {address}")
    if has_keys:
        return AccessError(f"the broker at {address} needs a key: give --key FILE or key=, or set $PROMPTMILL_KEY")
    if has_keys is not None and key:
        return AccessError(f"the broker at {address} has no keys: leave out --key and $PROMPTMILL_KEY, or give it one")
    return None


async def _has_keys(address: str) -> bool | None:
    try:
        async with asyncio.timeout(_PROBE_S):
            if address.startswith("ipc://"):
                reader, writer = await asyncio.open_unix_connection(address.removeprefix("ipc://"))
            else:
                reader, writer = await asyncio.open_connection(urlsplit(address).hostname, urlsplit(address).port)
            try:
                writer.write(_GREETING)
                greeting = await reader.readexactly(_GREETING_BYTES)
            finally:
                writer.close()
    except (OSError, EOFError):
        return None
    return {b"CURVE": True, b"NULL": False}.get(greeting[_MECHANISM].rstrip(b"\0"))
