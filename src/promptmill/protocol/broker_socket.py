"""A worker's or a client's socket to the broker, and keeping a session open on it."""

import asyncio
import time
import uuid
from collections.abc import Callable
from typing import NamedTuple

import zmq
from zmq.utils.monitor import recv_monitor_message

from promptmill.errors import PoolError

from . import addresses, curve_auth, sockets
from .keys import Key, public_of
from .session import DiallingSession
from .sockets import Socket, Watched

_HANDSHAKES = (
    zmq.Event.HANDSHAKE_SUCCEEDED
    | zmq.Event.HANDSHAKE_FAILED_AUTH
    | zmq.Event.HANDSHAKE_FAILED_PROTOCOL
    | zmq.Event.HANDSHAKE_FAILED_NO_DETAIL
)
_HANG_UPS = 4  # in a row; fewer may be a broker that is restarting


class Endpoint(NamedTuple):
    """The worker or the client that uses the socket: its session and its callbacks."""

    session: DiallingSession
    receive: Callable[[bytes], None]  # raises a PoolError if the broker will never serve it
    flush: Callable[[], None]  # sends what it has gathered
    refused: Callable[[PoolError], None]


class BrokerSocket:
    """The socket keeps its identity when it is opened anew, so the broker knows it as the same peer."""

    def __init__(self, context: zmq.Context[Socket], address: str, key: Key | None) -> None:
        self._context, self._address, self._key = context, address, key
        self._loop = asyncio.get_running_loop()
        # The broker checks that an identity starts with its sender's key, and from then on goes by that alone.
        self._identity = f"{public_of(key.secret) if key else ''}{uuid.uuid4().hex}".encode()
        self._watched: tuple[Watched, Watched] | None = None  # the socket, and the monitor of its handshakes
        self._probe: asyncio.Task[None] | None = None
        self._hang_ups = 0
        self._flush_is_due = False
        self.target: str | None = None

    def open(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        self._reopen()

    def look_after(self, now: float) -> None:
        """Start afresh if the broker has fallen silent, or a `file:` address now points elsewhere."""
        session = self._endpoint.session
        if session.is_open and not session.is_silent(now):
            return
        # A connection to a host that vanished can look alive for hours.
        if session.is_open or addresses.resolve(self._address) != self.target:
            self.start_afresh()

    def start_afresh(self) -> None:
        """End the session, and dial whichever broker the address now leads to."""
        self._endpoint.session.is_open = False
        self._reopen()

    def send(self, frame: bytes) -> bool:
        return self._watched is not None and self._watched[0].send(frame)

    def flush_soon(self) -> None:
        """Once for each turn of the loop, so that what happens together travels together."""
        if not self._flush_is_due:
            self._flush_is_due = True
            self._loop.call_soon(self._flush)

    def close(self, linger_ms: int = 0) -> None:
        if self._probe:
            self._probe.cancel()
        if self._watched:
            (watched, monitor), self._watched = self._watched, None
            watched.socket.disable_monitor()  # ZeroMQ would block on an event that nobody reads
            monitor.close()
            watched.close(linger_ms)

    def _reopen(self) -> None:
        self.close()
        self.target, self._probe, self._hang_ups = addresses.resolve(self._address), None, 0
        if self.target is None:
            return
        server = self._key.broker if self._key else None
        socket = sockets.dialler(self._context, zmq.DEALER, self.target, self._key, server)
        socket.routing_id = self._identity
        monitor = socket.get_monitor_socket(_HANDSHAKES, f"inproc://monitor-{uuid.uuid4().hex}")
        self._watched = Watched(socket, self._receive, self.flush_soon), Watched(monitor, self._note_handshake)
        sockets.connect(socket, self.target)

    def _receive(self, socket: Socket) -> None:
        try:
            self._endpoint.receive(socket.recv())
        except PoolError as error:
            self._give_up(error)

    def _flush(self) -> None:
        self._flush_is_due = False
        if not self._endpoint.session.is_open and self._watched and self._watched[0].is_writable():
            self._endpoint.session.dial(time.monotonic())
        self._endpoint.flush()

    def _note_handshake(self, monitor: Socket) -> None:
        event = recv_monitor_message(monitor)["event"]
        self._hang_ups = 0 if event == zmq.Event.HANDSHAKE_SUCCEEDED else self._hang_ups + 1
        if event == zmq.Event.HANDSHAKE_FAILED_AUTH and self._key:
            self._give_up(curve_auth.not_admitted(self._key, self._address))
        elif (event == zmq.Event.HANDSHAKE_FAILED_PROTOCOL or self._hang_ups >= _HANG_UPS) and not self._probe:
            self._probe = asyncio.create_task(self._find_out_why(self.target or ""))

    async def _find_out_why(self, target: str) -> None:
        error = await curve_auth.why_it_fails(target, self._key)
        if error and self._hang_ups:
            self._give_up(error)
        else:
            self.target = None  # after some failures ZeroMQ tries no more, so `look_after` starts afresh

    def _give_up(self, error: PoolError) -> None:
        self._endpoint.session.is_open = False
        self.close()
        self._endpoint.refused(error)
