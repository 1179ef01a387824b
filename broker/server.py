"""The broker's loop: drain the socket, apply what came, commit once, then send."""

import contextlib
import gc
import sqlite3
import threading
import time
from collections.abc import Callable
from pathlib import Path

import zmq

from promptmill.durable import replace_file
from promptmill.errors import StateError
from promptmill.protocol import accounts, addresses, curve_auth, sockets
from promptmill.protocol.account_door import AccountDoor
from promptmill.protocol.codec import encode
from promptmill.protocol.messages import Refused

from .core import Broker
from .peers.access import Access, KeyFileWatch
from .storage.database import open_database
from .storage.reserve import Reserve
from .storage.store import Store

_IDLE_MS = 50
_KEYS_EVERY_S = 0.25
_FILES_EVERY_S = 1.0
_DRAIN_S = 0.02  # the longest that it reads before it answers
_DONTWAIT, _MORE = int(zmq.DONTWAIT), int(zmq.SNDMORE)


def serve(
    bind: str,
    state: Path,
    stop: threading.Event,
    on_ready: Callable[[str], None],
    address_file: Path | None,
    key: Path | None,
    *,
    insecure: bool = False,
    outlasts_full_disk: bool = True,
) -> None:
    """Run until `stop` is set. `on_ready` gets the address that was bound.

    Without a `key` it serves only this account, unless it is `insecure`.
    Without `outlasts_full_disk`, no space is set aside, and a full disk raises a StateError.
    """
    watch = KeyFileWatch(key) if key else None
    with open_database(state) as database, zmq.Context[sockets.Socket]() as context, contextlib.ExitStack() as stack:
        door = None if key or insecure else AccountDoor(context)
        authenticator = door or curve_auth.Authenticator(context, lambda public: admits(public))
        stack.callback(authenticator.close)
        secret, guard = watch.secret if watch else None, door.guard if door else None
        socket = stack.enter_context(sockets.bind(context, zmq.ROUTER, bind, secret, before_bind=guard))
        # Expiry needs the date, but a clock that is set must not make every peer look silent.
        epoch = time.time() - time.monotonic()
        reserve = Reserve(state, database) if outlasts_full_disk else None

        def start_from_disk() -> Broker:
            """To its peers this is a restart, so they say again whatever was not committed."""
            store = Store(database, disk_is_full=bool(reserve and reserve.disk_is_full))
            return Broker(store, epoch + time.monotonic(), watch.access if watch else Access())

        broker = start_from_disk()

        def follow_keys() -> None:
            if watch:
                broker.change_access(watch.refresh(), epoch + time.monotonic())

        def admits(public: str) -> bool:
            follow_keys()  # a key works from the moment that it is made
            return public in broker.access.members

        address = sockets.bound_address(socket)
        if address_file:
            _write_address(address_file, addresses.public_form(address))
        on_ready(address)
        gc.freeze()
        gc.set_threshold(50_000)
        poller, keys_at, files_at = zmq.Poller(), 0.0, 0.0
        for each in (socket, *authenticator.sockets):
            poller.register(each, zmq.POLLIN)
        while not stop.is_set():
            idle_from = time.monotonic()
            ready = dict(poller.poll(0 if broker.has_chores else _IDLE_MS))
            busy_from = time.monotonic()
            if not ready.keys().isdisjoint(authenticator.sockets):
                authenticator.answer_all()
            if busy_from > keys_at:
                keys_at = busy_from + _KEYS_EVERY_S
                follow_keys()
            if busy_from > files_at:
                files_at = busy_from + _FILES_EVERY_S
                _bind_again_if_removed(socket, address)
                if reserve and reserve.look_for_room():
                    broker = start_from_disk()
            try:
                turn(broker, socket, epoch + busy_from, door)
            except sqlite3.OperationalError as error:
                if reserve is None:
                    raise
                reserve.recover_from(error)
                broker = start_from_disk()
            period = time.monotonic() - idle_from
            busy = 1 - (busy_from - idle_from) / period
            broker.registry.broker_load += (busy - broker.registry.broker_load) * min(1.0, period)


def turn(broker: Broker, socket: sockets.Socket, now: float, door: AccountDoor | None = None) -> None:
    _read(broker, socket, now, door)
    gone = {}
    for peer, reply in broker.flush(now):
        try:
            socket.send(peer, _DONTWAIT | _MORE)
            socket.send(reply, _DONTWAIT)
        except zmq.ZMQError:  # it has disconnected, or reads nothing
            gone[peer] = broker.session_of(peer)
    if gone:
        # Last words, such as that an engine died, count only while their session lasts.
        _read(broker, socket, now, door)
    for peer, session in gone.items():
        if broker.session_of(peer) is session:
            broker.drop(peer, now)


def _read(broker: Broker, socket: sockets.Socket, now: float, door: AccountDoor | None) -> None:
    deadline = time.monotonic() + _DRAIN_S
    while time.monotonic() < deadline:
        try:
            peer = socket.recv(_DONTWAIT)
        except zmq.Again:
            break
        frame = socket.recv(copy=False)
        if frame.more:
            socket.recv_multipart()  # no peer of ours sends several
        if broker.access.has_keys:
            if peer.startswith(curve_auth.sender_of(frame).encode()):
                broker.receive(peer, frame.bytes, now, curve_auth.host_of(frame))
        elif door is None or door.sender_of(frame) == "own":
            broker.receive(peer, frame.bytes, now)
        elif door.sender_of(frame) == "stranger":
            with contextlib.suppress(zmq.ZMQError):  # It has left, or reads nothing.
                socket.send_multipart([peer, encode(Refused(accounts.REFUSAL, "unauthorized"))], _DONTWAIT)


def _bind_again_if_removed(socket: sockets.Socket, address: str) -> None:
    """Once a cleaner has removed an ipc socket's file, the peers that are connected stay, but no other can join."""
    if (
        address.startswith("ipc://")
        and not address.startswith("ipc://@")
        and not Path(address.removeprefix("ipc://")).exists()
    ):
        with contextlib.suppress(zmq.ZMQError):  # its folder has yet to be made again
            socket.bind(address)


def _write_address(path: Path, address: str) -> None:
    try:
        replace_file(path, f"{address}\n".encode())
    except OSError as error:
        raise StateError(f"cannot write the address file {path}: {error.strerror}") from None
