"""A worker's sockets to clients, which keep live outputs off the broker."""

from dataclasses import dataclass
from typing import Literal

import zmq

from promptmill.errors import PoolError
from promptmill.protocol import sockets
from promptmill.protocol.codec import encode
from promptmill.protocol.keys import Key
from promptmill.protocol.messages import Outputs, Route

CONNECT_S = 1.0  # outputs wait this long for a first connection
DISTRUST_S = 60.0
IDLE_S = 120.0
MOST_CLIENTS = 256  # each costs descriptors, and the others are served through the broker


@dataclass
class _Client:
    socket: sockets.Socket | None
    opened_at: float
    used_at: float
    relay_until: float = 0.0


class ClientSockets:
    def __init__(self, context: zmq.Context[sockets.Socket], key: Key | None) -> None:
        self._context, self._key = context, key
        self._clients: dict[tuple[str, str | None], _Client] = {}

    def prepare(self, route: Route, now: float) -> None:
        if _name(route) not in self._clients and len(self._clients) < MOST_CLIENTS:
            self._clients[_name(route)] = _Client(self._connect(route), now, now)

    def _connect(self, route: Route) -> sockets.Socket | None:
        if self._key and not route.public:
            return None  # nothing leaves in the clear
        socket = None
        try:
            socket = sockets.dialler(self._context, zmq.PUSH, route.address, self._key, route.public)
            sockets.connect(socket, route.address)
        except PoolError:
            if socket:
                socket.close()
            return None
        return socket

    def push(self, route: Route, outputs: Outputs, now: float) -> Literal["sent", "later", "relay"]:
        self.prepare(route, now)
        client = self._clients.get(_name(route))
        if client is None or client.socket is None:
            return "relay"
        client.used_at = now
        if now < client.relay_until:
            return "relay"
        if sockets.try_send(client.socket, encode(outputs)):
            return "sent"
        return "later" if now < client.opened_at + CONNECT_S else "relay"

    def distrust(self, route: Route, now: float) -> None:
        """What went this way was not acknowledged."""
        if client := self._clients.get(_name(route)):
            client.relay_until = now + DISTRUST_S

    def close_idle(self, now: float) -> None:
        for name, client in list(self._clients.items()):
            if now - client.used_at > IDLE_S:
                del self._clients[name]
                if client.socket:
                    client.socket.close()


def _name(route: Route) -> tuple[str, str | None]:
    """The next client to listen at an address has another key."""
    return route.address, route.public
