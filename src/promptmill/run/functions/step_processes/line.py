"""The two ends of a connection from the run to the host or to a process."""

import asyncio
from collections import deque
from contextlib import suppress
from multiprocessing.connection import Connection
from multiprocessing.reduction import send_handle
from typing import Any


def serve(connection: Connection, server: object) -> None:
    """A request is the name of one of the server's methods, with the arguments. Returns once the run has hung up."""
    with suppress(EOFError, ConnectionError):
        while True:
            method, *arguments = connection.recv()
            connection.send(getattr(server, method)(*arguments))


class Line:
    """The run's end. Each request gets one reply, in order. If the other end has gone, the reply is an `EOFError`."""

    def __init__(self, connection: Connection) -> None:
        self._connection, self._loop = connection, asyncio.get_running_loop()
        self._replies: deque[asyncio.Future[Any]] = deque()
        self._loop.add_reader(connection.fileno(), self._read)

    @property
    def is_closed(self) -> bool:
        """By either end."""
        return self._connection.closed

    @property
    def has_reply(self) -> bool:
        """Also if the loop has not got round to reading it."""
        return not self._replies or self._connection.poll()

    def ask(self, *request: Any, enclosed: Connection | None = None) -> asyncio.Future[Any]:
        """Cancel the future if the reply is of no interest."""
        reply = self._loop.create_future()
        self._replies.append(reply)
        try:
            self._connection.send(request)
            if enclosed:
                send_handle(self._connection, enclosed.fileno(), None)
        except OSError:
            self.close()
        return reply

    def close(self) -> None:
        """It may be called again."""
        if not self.is_closed:
            self._loop.remove_reader(self._connection.fileno())
            self._connection.close()
        while self._replies:
            with suppress(asyncio.InvalidStateError):
                self._replies.popleft().set_exception(EOFError())

    def _read(self) -> None:
        try:
            value = self._connection.recv()
        except (EOFError, OSError):
            self.close()
            return
        with suppress(asyncio.InvalidStateError):
            self._replies.popleft().set_result(value)
