"""ZeroMQ sockets with our options, read by callbacks on an asyncio loop. Sending never blocks."""

import asyncio
import socket as stdlib_socket
from collections.abc import Callable

import zmq

from promptmill.errors import PoolError

from . import limits
from .keys import Key, public_of

Socket = zmq.Socket[bytes]

_ENVELOPE_BYTES = 1024  # what encryption may add to a frame
_FRAMES_A_TURN = 256  # so that a busy socket does not starve the loop
# Plain numbers, since arithmetic on enums is slow.
_EVENTS, _DONTWAIT = int(zmq.EVENTS), int(zmq.DONTWAIT)
_READABLE, _WRITABLE = int(zmq.POLLIN), int(zmq.POLLOUT)


def _new(context: zmq.Context[Socket], kind: int, address: str) -> Socket:
    socket = context.socket(kind)
    socket.linger = 0
    socket.ipv6 = "[" in address
    socket.maxmsgsize = limits.MESSAGE_BYTES + _ENVELOPE_BYTES
    # Credit and windows bound what we send in bytes. This count only has to hold a burst of small frames,
    # such as a few for each call when a client dials again.
    socket.sndhwm = 16 * limits.CALLS
    return socket


def bind(
    context: zmq.Context[Socket],
    kind: int,
    address: str,
    secret: str | None = None,
    most_bytes: int | None = None,
    before_bind: Callable[[Socket], None] | None = None,
) -> Socket:
    """With a secret, the context needs a `curve_auth.Authenticator`."""
    # ZeroMQ would take over another process's ipc path without a word.
    if address.startswith("ipc://"):
        with stdlib_socket.socket(stdlib_socket.AF_UNIX) as probe:
            if probe.connect_ex(address.removeprefix("ipc://")) == 0:
                raise PoolError(f"cannot listen on {address}: Address already in use")
    socket = _new(context, kind, address)
    if most_bytes:
        socket.maxmsgsize = most_bytes
    if kind == zmq.ROUTER:
        socket.router_mandatory = socket.router_handover = True
    if secret:
        socket.curve_server, socket.curve_secretkey = True, secret.encode()
        # If the authenticator is ever missing, let nobody in.
        socket.zap_domain, socket.zap_enforce_domain = b"promptmill", True
    if before_bind:
        before_bind(socket)
    try:
        socket.bind(address.replace("//localhost:", "//127.0.0.1:"))
    except zmq.ZMQError as error:
        socket.close()
        raise PoolError(f"cannot listen on {address}: {zmq.strerror(error.errno or 0)}") from None
    return socket


def handshake_socket(context: zmq.Context[Socket]) -> Socket:
    """Where ZeroMQ asks whether to let a peer into one of this context's sockets."""
    socket = context.socket(zmq.REP)
    socket.linger = 0
    socket.bind("inproc://zeromq.zap.01")
    return socket


def bound_address(socket: Socket) -> str:
    return socket.getsockopt_string(zmq.LAST_ENDPOINT)


def dialler(context: zmq.Context[Socket], kind: int, address: str, key: Key | None, server: str | None) -> Socket:
    """A socket to `connect` to this address, whose owner has the public key `server`."""
    socket = _new(context, kind, address)
    socket.immediate = True  # a send fails while there is no connection, and does not pile up
    socket.reconnect_ivl, socket.reconnect_ivl_max = 20, 500
    if key and server:
        socket.curve_secretkey, socket.curve_publickey = key.secret.encode(), public_of(key.secret).encode()
        try:
            socket.curve_serverkey = server.encode()
        except zmq.ZMQError:
            socket.close()
            raise PoolError(f"the public key for {address} is not a valid one") from None
    return socket


def connect(socket: Socket, address: str) -> None:
    try:
        socket.connect(address)
    except zmq.ZMQError as error:
        raise PoolError(f"cannot connect to {address}: {zmq.strerror(error.errno or 0)}") from None


def try_send(socket: Socket, frame: bytes) -> bool:
    try:
        socket.send(frame, _DONTWAIT)
    except zmq.Again:
        return False
    return True


class Watched:
    """Calls `receive` for each message that waits on a socket, and `on_turn` after each turn."""

    def __init__(
        self, socket: Socket, receive: Callable[[Socket], None], on_turn: Callable[[], None] = lambda: None
    ) -> None:
        self.socket = socket
        self._receive, self._on_turn = receive, on_turn
        self._loop = asyncio.get_running_loop()
        self._look_is_due = False
        self._loop.add_reader(socket.fileno(), self._read)
        self._look_soon()

    def is_writable(self) -> bool:
        return bool(self._events() & _WRITABLE)

    def send(self, frame: bytes) -> bool:
        sent = try_send(self.socket, frame)
        self._events()
        return sent

    def close(self, linger_ms: int = 0) -> None:
        self._loop.remove_reader(self.socket.fileno())
        self.socket.close(linger_ms)

    def _events(self) -> int:
        """The descriptor signals only changes, and any use of the socket may swallow one."""
        events = int(self.socket.getsockopt(_EVENTS))
        if events & _READABLE:
            self._look_soon()
        return events

    def _look_soon(self) -> None:
        if not self._look_is_due:
            self._look_is_due = True
            self._loop.call_soon(self._read)

    def _read(self) -> None:
        self._look_is_due = False
        for _ in range(_FRAMES_A_TURN):
            if self.socket.closed:
                return
            if not int(self.socket.getsockopt(_EVENTS)) & _READABLE:
                break
            self._receive(self.socket)
        else:
            self._look_soon()
        self._on_turn()
