"""Tells the frames of this account from those of the machine's others, on a ZeroMQ socket without keys.

The kernel is asked once for each connection, when the socket's monitor reports its descriptor. A frame names the
descriptor that it came through, but by the time that it is read, a later connection may have that number. So the
connections are counted, and each one's handshake is held until the count includes it. Its frames then carry that count.
"""

import ipaddress
import socket as stdlib_socket
import uuid
from typing import Literal, NamedTuple

import zmq
from zmq.utils.monitor import recv_monitor_message

from . import accounts
from .sockets import Socket, handshake_socket

_DESCRIPTOR = int(zmq.SRCFD)


class _Holder(NamedTuple):
    """Whose connections have had a descriptor, and from which count on."""

    is_own: bool
    since: int


class AccountDoor:
    """Give `guard` to `sockets.bind`, and call `answer_all` whenever one of the door's `sockets` is readable.

    A stranger is let in, so that it can be told why it is not served. With `hangs_up`, it is mostly turned away at
    its handshake. Either way, only `sender_of` says whether a frame may be used. A context can have one door.
    """

    def __init__(self, context: zmq.Context[Socket], *, hangs_up: bool = False) -> None:
        self._handshakes, self._monitor = handshake_socket(context), context.socket(zmq.PAIR)
        self._monitor.linger = self._monitor.rcvhwm = 0  # ZeroMQ would block on an event that does not fit.
        self.sockets = self._handshakes, self._monitor
        self._hangs_up = hangs_up
        self._guarded: Socket | None = None
        self._holders: dict[int, _Holder] = {}
        self._count = 0
        self._newest_is_own = False

    def guard(self, socket: Socket) -> None:
        address = f"inproc://door-{uuid.uuid4().hex}"
        socket.zap_domain, socket.zap_enforce_domain = b"promptmill", True
        socket.monitor(address, zmq.Event.ACCEPTED)
        self._monitor.connect(address)
        self._guarded = socket

    def answer_all(self) -> None:
        self._note_connections()
        while self._handshakes.poll(0):
            version, request, _, host, *_ = self._handshakes.recv_multipart()
            self._note_connections()
            # A handshake does not say which connection it is of. Without a host, its frames would lack a descriptor.
            may_enter = host and (self._newest_is_own or not self._hangs_up)
            status = b"200" if may_enter else b"400"
            self._handshakes.send_multipart([version, request, status, b"", b"%d" % self._count, b""])

    def sender_of(self, frame: zmq.Frame) -> Literal["own", "stranger", "gone"]:
        """It is gone if its connection has closed, and the descriptor has since passed to the other side."""
        holder = self._holders[int(frame.get(_DESCRIPTOR))]
        if int(frame.get("User-Id")) < holder.since:
            return "gone"
        return "own" if holder.is_own else "stranger"

    def close(self) -> None:
        if self._guarded and not self._guarded.closed:
            self._guarded.disable_monitor()
        for socket in self.sockets:
            socket.close()

    def _note_connections(self) -> None:
        while self._monitor.poll(0):
            descriptor = int(recv_monitor_message(self._monitor)["value"])
            self._count += 1
            self._newest_is_own = is_own = _is_own(descriptor)
            if descriptor not in self._holders or self._holders[descriptor].is_own != is_own:
                self._holders[descriptor] = _Holder(is_own, self._count)


def _is_own(descriptor: int) -> bool:
    """If the connection has closed already, the answer does not matter, since its handshake never ended."""
    try:
        connection = stdlib_socket.socket(fileno=descriptor)
    except OSError:
        return False
    try:
        if connection.family == stdlib_socket.AF_UNIX:
            return accounts.is_own_ipc_connection(connection)
        if connection.family not in (stdlib_socket.AF_INET, stdlib_socket.AF_INET6):
            return False
        local, peer = connection.getsockname(), connection.getpeername()
        # An address on a network is open to other machines, whose accounts cannot be known.
        is_loopback = ipaddress.ip_address(local[0].removeprefix("::ffff:")).is_loopback
        return accounts.is_own_connection(local, peer) if is_loopback else True
    except OSError:
        return False
    finally:
        connection.detach()  # ZeroMQ closes it.
