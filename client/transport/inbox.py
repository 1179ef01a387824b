"""The socket on which a client takes outputs straight from the workers."""

import shutil
from collections.abc import Callable
from pathlib import Path

import zmq

from promptmill.protocol import addresses, curve_auth, keys, sockets
from promptmill.protocol.account_door import AccountDoor

from .pending_calls import PendingCalls


class Inbox:
    """In a pool with keys it has a key of its own, and lets in only the workers that the broker has named.

    Without keys it turns away this machine's other accounts, whose workers then send through the broker.
    """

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
        self._door: AccountDoor | curve_auth.Authenticator | None = None
        self._door_sockets: list[sockets.Watched] = []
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
        if self._door is None:
            self._open_door()
        guard = self._door.guard if isinstance(self._door, AccountDoor) else None
        socket = sockets.bind(self._context, zmq.PULL, listen, self._secret, before_bind=guard)
        self._pending.address = addresses.public_form(sockets.bound_address(socket))
        self._socket = sockets.Watched(socket, self._receive, self._on_turn)

    def close(self) -> None:
        for watched in filter(None, (self._socket, *self._door_sockets)):
            watched.close()
        if self._folder:
            shutil.rmtree(self._folder, ignore_errors=True)

    def _open_door(self) -> None:
        door: AccountDoor | curve_auth.Authenticator
        if self._secret:
            door = curve_auth.Authenticator(self._context, lambda public: public in self._pending.worker_keys)
            self._pending.public = keys.public_of(self._secret)
        else:
            door = AccountDoor(self._context, hangs_up=True)
        self._door = door
        self._door_sockets = [sockets.Watched(each, lambda _: door.answer_all()) for each in door.sockets]

    def _receive(self, socket: sockets.Socket) -> None:
        frame = socket.recv(copy=False)
        if isinstance(self._door, AccountDoor):
            is_admitted = self._door.sender_of(frame) == "own"
        else:
            # Checked again, since a key may have been revoked while its connection stayed open.
            is_admitted = curve_auth.sender_of(frame) in self._pending.worker_keys
        if is_admitted:
            self._pending.receive_direct(frame.bytes)
