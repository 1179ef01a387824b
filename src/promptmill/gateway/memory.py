"""Bounding what requests hold in memory, and giving it back to the system once they have ended."""

import asyncio
import contextlib
import ctypes
import platform
from collections.abc import Callable, Iterator

from .errors import ApiError

_TRIM_EVERY_S = 2.0


class MemoryBudget:
    """The bytes that all of a gateway's requests may hold together."""

    def __init__(self, most_bytes: int) -> None:
        self._most_bytes = most_bytes
        self.held_bytes = 0

    @contextlib.contextmanager
    def for_request(self) -> Iterator[Callable[[int], None]]:
        """Yields a function that raises the request's part to a number of bytes, or refuses the request."""
        own_bytes = 0

        def hold(size_bytes: int) -> None:
            nonlocal own_bytes
            if size_bytes <= own_bytes:
                return
            others_bytes = self.held_bytes - own_bytes
            # One that is alone always fits, since trying again could not help it.
            if others_bytes and others_bytes + size_bytes > self._most_bytes:
                # Its room is free at once, or else all that are arriving together would be refused with it.
                self.held_bytes, own_bytes = others_bytes, 0
                hint = "try again, use a batch, or raise --max-held-bytes"
                raise ApiError(f"the gateway is full, with {others_bytes:,} bytes of requests; {hint}", "overloaded")
            self.held_bytes, own_bytes = others_bytes + size_bytes, size_bytes

        try:
            yield hold
        finally:
            self.held_bytes -= own_bytes


async def return_freed_memory() -> None:
    """Unless it is asked, glibc keeps whatever was freed below the last block that is still in use."""
    if platform.libc_ver()[0] != "glibc":
        return
    trim = ctypes.CDLL(None).malloc_trim
    while True:
        await asyncio.sleep(_TRIM_EVERY_S)
        trim(0)
