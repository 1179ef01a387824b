"""Packing with msgpack, for what is packed several times for every row."""

import threading
from typing import Any

import msgpack

_BUFFER_BYTES = 2**18  # what msgpack begins with


class Packer(threading.local):
    """`msgpack.packb` spends most of its time on making a packer, so each thread keeps one."""

    def __init__(self, **options: Any) -> None:
        self._options, self._packer = options, msgpack.Packer(**options)

    def pack(self, value: object) -> bytes:
        """As `msgpack.packb`, with the options that this was made with."""
        packed: bytes = self._packer.pack(value)
        if len(packed) > _BUFFER_BYTES:  # Its buffer has grown, and would never shrink.
            self._packer = msgpack.Packer(**self._options)
        return packed
