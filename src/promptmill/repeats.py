"""How often the same request, row or id has come before."""

import hashlib
import weakref
from pathlib import Path

from promptmill.scratch_db import insert_rows, scratch_db

_SCHEMA = "create table seen (digest blob primary key, count, first_place) without rowid"
_FILTER_BITS = 2**25
_RECENT_DIGESTS = 8192
_NEVER_SEEN = 0, b""


def digest_of(data: bytes) -> bytes:
    """The digest is long enough that no two things in any input or cache have the same."""
    return hashlib.sha256(data).digest()[:16]


class Repeats:
    """Counts digests on the disk, so that memory does not grow with the input.

    A query for each one would take longer than encoding its row. So they are written in batches, and a Bloom filter
    with one hash says of most that they are new.
    """

    def __init__(self, folder: Path | None = None) -> None:
        self._folder = folder
        self._recent: dict[bytes, tuple[int, bytes]] = {}
        self._filter = bytearray()  # of those on the disk. A run of many small files makes neither it nor a database.

    def count(self, digest: bytes) -> int:
        """Note the digest, and return how many times it was seen before."""
        return self._see(digest, b"")[0]

    def earlier_place(self, name: str, place: str) -> str | None:
        """Note that a name stands at this place, and return where it first stood if it was seen before."""
        digest = digest_of(name.encode(errors="surrogatepass"))
        earlier, first_place = self._see(digest, place.encode(errors="backslashreplace"))
        return first_place.decode() if earlier else None

    def _see(self, digest: bytes, place: bytes) -> tuple[int, bytes]:
        earlier, first_place = self._recent.get(digest) or self._on_disk(digest)
        self._recent[digest] = earlier + 1, first_place or place
        if len(self._recent) == _RECENT_DIGESTS:
            self._write_recent()
        return earlier, first_place

    def _write_recent(self) -> None:
        if not self._filter:
            self._db, self._filter = scratch_db(_SCHEMA, self._folder), bytearray(_FILTER_BITS // 8)
            weakref.finalize(self, self._db.close)  # By itself it stays open until the next garbage collection.
        insert_rows(self._db, "replace into seen", [(key, *seen) for key, seen in self._recent.items()])
        for byte, bit in map(_place_in_filter, self._recent):
            self._filter[byte] |= 1 << bit
        self._recent.clear()

    def _on_disk(self, digest: bytes) -> tuple[int, bytes]:
        byte, bit = _place_in_filter(digest)
        if not (self._filter and self._filter[byte] & 1 << bit):
            return _NEVER_SEEN
        found = self._db.execute("select count, first_place from seen where digest = ?", (digest,)).fetchone()
        return found or _NEVER_SEEN


def _place_in_filter(digest: bytes) -> tuple[int, int]:
    return divmod(int.from_bytes(digest[:4]) % _FILTER_BITS, 8)
