"""The socket on which a client takes outputs straight from the workers."""

import shutil
from collections.abc import Callable
from pathlib import Path

import zmq

from promptmill.protocol import addresses, curve_auth, keys, sockets

from .pending_calls import PendingCalls


class Inbox:
    """In a pool with keys it has a key of its own, and lets in only the workers that the broker has named."""

    def __init__(
        self,
        context: zmq.Context[sockets.Socket],
        pending: PendingCalls,
        on_turn: Callable[[], None],
        *,
        has_keys: bool,
    ) -> None:
        self._context, self._pending, self._on_turn = context, pending, on_turn
        self._secret = keys.new_secret() if has_keys else None
        self._socket: sockets.Watched | None = None
        self._door: sockets.Watched | None = None
        self._folder: Path | None = None

    def open(self, listen: str, broker: str) -> None:
        if self._socket:
            return
        if listen == "auto" and broker.startswith("ipc://"):
            self._folder = addresses.private_folder()
            listen = f"ipc://{self._folder}/outputs"
        elif listen == "auto":
            try:
                listen = addresses.beside(broker)
            except OSError:
                return  # the outputs come through the broker
        if self._secret and not self._door:
            authenticator = curve_auth.Authenticator(self._context, lambda public: public in self._pending.worker_keys)
            self._door = sockets.Watched(authenticator.socket, lambda _: authenticator.answer())
            self._pending.public = keys.public_of(self._secret)
        socket = sockets.bind(self._context, zmq.PULL, listen, self._secret)
        self._pending.address = addresses.public_form(sockets.bound_address(socket))
        self._socket = sockets.Watched(socket, self._receive, self._on_turn)

    def close(self) -> None:
        for watched in filter(None, (self._socket, self._door)):
            watched.close()
        if self._folder:
            shutil.rmtree(self._folder, ignore_errors=True)

    def _receive(self, socket: sockets.Socket) -> None:
        frame = socket.recv(copy=False)
        # Checked again, since a key may have been revoked while its connection stayed open.
        if not self._secret or curve_auth.sender_of(frame) in self._pending.worker_keys:
            self._pending.receive_direct(frame.bytes)
