"""The least CPU that a durable Python broker spends on a request.

Each request, with an indexed key, and then its output comes in over ZeroMQ, is decoded, committed to
SQLite, encoded and sent on. There is no scheduling at all.
"""

import contextlib
import os
import sqlite3
import tempfile
import time
from collections.abc import Callable

import msgpack
import zmq

BODY_BYTES = 1000
_SCHEMA = """
    pragma locking_mode = exclusive; pragma journal_mode = wal; pragma synchronous = full;
    pragma cache_size = -65536;
    create table requests(id integer primary key, key blob, body blob);
    create index by_key on requests(key);
    create table outputs(id integer primary key, body blob);
"""


def floor_rate(requests: int, batch: int) -> float:
    """Requests for each CPU-second."""
    body, cpu_s = os.urandom(BODY_BYTES), 0.0
    tables: dict[str, Callable[[int], tuple[object, ...]]] = {
        "requests values(?,?,?)": lambda index: (index, os.urandom(24), body),
        "outputs values(?,?)": lambda index: (index, body),
    }
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.closing(sqlite3.connect(f"{folder}/store.db", isolation_level=None)) as store,
        zmq.Context() as context,
        context.socket(zmq.ROUTER) as broker,
        context.socket(zmq.DEALER) as peer,
    ):
        peer.connect(f"tcp://127.0.0.1:{broker.bind_to_random_port('tcp://127.0.0.1')}")
        store.executescript(_SCHEMA)
        for table, row in tables.items():
            for first in range(0, requests, batch):
                peer.send(msgpack.packb([row(index) for index in range(first, first + batch)]))
                broker.poll()
                started = time.thread_time()
                sender, message = broker.recv_multipart()
                rows = msgpack.unpackb(message)
                store.execute("begin")
                store.executemany(f"insert into {table}", rows)
                store.execute("commit")
                broker.send_multipart([sender, msgpack.packb(rows)])
                cpu_s += time.thread_time() - started
                peer.recv()
    return requests / cpu_s
