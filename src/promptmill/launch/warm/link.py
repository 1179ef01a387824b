"""A connection between a command and a keeper. It ends with either process, however that one dies."""

import json
import os
import socket
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

SOCKET_NAME = "warm"  # in the keeper's private folder


class Link:
    """Each message is a JSON object. It takes the socket over."""

    def __init__(self, connected: socket.socket) -> None:
        self._connection = Connection(connected.detach())
        self.has_ended = False

    def fileno(self) -> int:
        return self._connection.fileno()

    def send(self, **message: Any) -> None:
        """If the other end has gone, the next `receive` finds that out."""
        with suppress(OSError):
            self._connection.send_bytes(json.dumps(message, default=os.fspath).encode())

    def receive(self, timeout_s: float = 0.0) -> dict[str, Any] | None:
        """None if nothing has come in time, or if the link has ended."""
        try:
            return dict(json.loads(self._connection.recv_bytes())) if self._connection.poll(timeout_s) else None
        except (EOFError, OSError):
            self.has_ended = True
            return None

    def close(self) -> None:
        self._connection.close()
