"""The broker's loop: drain the socket, apply what came, commit once, then send."""

import gc
import os
import threading
import time
from collections.abc import Callable
from pathlib import Path

import zmq

from promptmill.errors import StateError, UsageError
from promptmill.protocol import addresses, sockets

from .core import Broker
from .database import open_database
from .store import Store

_IDLE_MS = 50
_DRAIN_S = 0.02  # the longest that it reads before it answers
_DONTWAIT, _MORE = int(zmq.DONTWAIT), int(zmq.SNDMORE)


def check_bind(address: str, *, insecure: bool) -> None:
    if addresses.check(address).startswith("file:"):
        raise UsageError(f"cannot listen on {address}: give tcp://HOST:PORT or ipc://PATH")
    if not insecure and not addresses.is_private(address):
        raise UsageError(
            f"anyone who can reach {address} could run and read jobs. On a network that you trust, add --insecure"
        )


def serve(
    bind: str, state: Path, stop: threading.Event, on_ready: Callable[[str], None], address_file: Path | None = None
) -> None:
    """Run until `stop` is set. `on_ready` gets the address that was bound."""
    with (
        open_database(state) as database,
        zmq.Context[sockets.Socket]() as context,
        sockets.bind(context, zmq.ROUTER, bind) as socket,
    ):
        # Expiry needs the date, but a clock that is set must not make every peer look silent.
        epoch = time.time() - time.monotonic()
        broker = Broker(Store(database), epoch + time.monotonic())
        address = sockets.bound_address(socket)
        if address_file:
            _write_address(address_file, addresses.public_form(address))
        on_ready(address)
        gc.freeze()
        gc.set_threshold(50_000)
        while not stop.is_set():
            idle_from = time.monotonic()
            socket.poll(0 if broker.has_chores else _IDLE_MS)
            busy_from = time.monotonic()
            turn(broker, socket, epoch + busy_from)
            period = time.monotonic() - idle_from
            broker.load += (1 - (busy_from - idle_from) / period - broker.load) * min(1.0, period)


def turn(broker: Broker, socket: sockets.Socket, now: float) -> None:
    deadline = time.monotonic() + _DRAIN_S
    while time.monotonic() < deadline:
        try:
            peer, frame, *_ = socket.recv_multipart(_DONTWAIT)
        except zmq.Again:
            break
        broker.receive(peer, frame, now)
    gone = []
    for peer, frame in broker.flush(now):
        try:
            socket.send(peer, _DONTWAIT | _MORE)
            socket.send(frame, _DONTWAIT)
        except zmq.ZMQError:  # it has disconnected, or reads nothing
            gone.append(peer)
    for peer in dict.fromkeys(gone):
        broker.drop(peer, now)


def _write_address(path: Path, address: str) -> None:
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        draft.write_text(address + "\n")
        draft.replace(path)
    except OSError as error:
        raise StateError(f"cannot write the address file {path}: {error.strerror}") from None
