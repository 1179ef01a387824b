"""ZeroMQ sockets with our options, read by callbacks on an asyncio loop. Sending never blocks."""

import asyncio
import socket as stdlib_socket
import uuid
from collections.abc import Callable

import zmq

from promptmill.errors import PoolError

from . import addresses, limits
from .link import Dialler

Socket = zmq.Socket[bytes]

_FRAMES_A_TURN = 256  # so that a busy socket does not starve the loop
# Plain numbers, since arithmetic on enums is slow.
_EVENTS, _DONTWAIT = int(zmq.EVENTS), int(zmq.DONTWAIT)
_READABLE, _WRITABLE = int(zmq.POLLIN), int(zmq.POLLOUT)


def _new(context: zmq.Context[Socket], kind: int, address: str) -> Socket:
    socket = context.socket(kind)
    socket.linger = 0
    socket.ipv6 = "[" in address
    socket.maxmsgsize = limits.MESSAGE_BYTES
    # Credit and windows bound what we send in bytes. This count only has to hold a burst of small frames.
    socket.sndhwm = 100_000
    return socket


def bind(context: zmq.Context[Socket], kind: int, address: str) -> Socket:
    # ZeroMQ would take over another process's ipc path without a word.
    if address.startswith("ipc://"):
        with stdlib_socket.socket(stdlib_socket.AF_UNIX) as probe:
            if probe.connect_ex(address.removeprefix("ipc://")) == 0:
                raise PoolError(f"cannot listen on {address}: Address already in use")
    socket = _new(context, kind, address)
    if kind == zmq.ROUTER:
        socket.router_mandatory = socket.router_handover = True
    try:
        socket.bind(address.replace("//localhost:", "//127.0.0.1:"))
    except zmq.ZMQError as error:
        socket.close()
        raise PoolError(f"cannot listen on {address}: {zmq.strerror(error.errno or 0)}") from None
    return socket


def bound_address(socket: Socket) -> str:
    return socket.getsockopt_string(zmq.LAST_ENDPOINT)


def connect(context: zmq.Context[Socket], kind: int, address: str, identity: bytes = b"") -> Socket:
    socket = _new(context, kind, address)
    socket.immediate = True  # a send fails while there is no connection, and does not pile up
    socket.reconnect_ivl, socket.reconnect_ivl_max = 20, 500
    if identity:
        socket.routing_id = identity
    try:
        socket.connect(address)
    except zmq.ZMQError as error:
        socket.close()
        raise PoolError(f"cannot connect to {address}: {zmq.strerror(error.errno or 0)}") from None
    return socket


def try_send(socket: Socket, frame: bytes) -> bool:
    try:
        socket.send(frame, _DONTWAIT)
    except zmq.Again:
        return False
    return True


class Watched:
    """Calls `on_frame` for each frame that a socket receives, and `on_event` after each turn."""

    def __init__(self, socket: Socket, on_frame: Callable[[bytes], None], on_event: Callable[[], None]) -> None:
        self.socket = socket
        self._on_frame, self._on_event = on_frame, on_event
        self._loop = asyncio.get_running_loop()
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
        self._loop.call_soon(self._read)

    def _read(self) -> None:
        for _ in range(_FRAMES_A_TURN):
            if self.socket.closed:
                return
            if not int(self.socket.getsockopt(_EVENTS)) & _READABLE:
                break
            self._on_frame(self.socket.recv(_DONTWAIT))
        else:
            self._look_soon()
        self._on_event()


class Line:
    """A worker's or a client's socket to the broker. It keeps its identity when it is opened anew."""

    def __init__(
        self,
        context: zmq.Context[Socket],
        address: str,
        on_frame: Callable[[bytes], None],
        on_event: Callable[[], None],
    ) -> None:
        self._context, self._address = context, address
        self._callbacks = on_frame, on_event
        self._identity = uuid.uuid4().hex.encode()
        self._watched: Watched | None = None
        self.target: str | None = None
        self._reopen()

    def look_after(self, link: Dialler, now: float) -> None:
        """Start afresh if the broker has fallen silent, or a `file:` address now points elsewhere."""
        if link.is_open and not link.is_silent(now):
            return
        # A connection to a host that vanished can look alive for hours.
        if link.is_open or addresses.resolve(self._address) != self.target:
            link.is_open = False
            self._reopen()

    def _reopen(self) -> None:
        self.close()
        self.target = addresses.resolve(self._address)
        if self.target:
            socket = connect(self._context, zmq.DEALER, self.target, self._identity)
            self._watched = Watched(socket, *self._callbacks)

    def is_connected(self) -> bool:
        return self._watched is not None and self._watched.is_writable()

    def send(self, frame: bytes) -> bool:
        return self._watched is not None and self._watched.send(frame)

    def close(self, linger_ms: int = 0) -> None:
        if self._watched:
            self._watched.close(linger_ms)
            self._watched = None
