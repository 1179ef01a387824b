"""How often the same request, row or id has come before."""

import hashlib
from pathlib import Path

from promptmill.scratch_db import insert_rows, scratch_db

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
        self._db = scratch_db("create table seen (digest blob primary key, count, first_place) without rowid", folder)
        self._recent: dict[bytes, tuple[int, bytes]] = {}
        self._filter = bytearray(_FILTER_BITS // 8)

    def count(self, digest: bytes) -> int:
        """Note the digest, and return how many times it was seen before."""
        return self._see(digest, b"")[0]

    def earlier_place(self, name: str, place: str) -> str | None:
        """Note that a name stands at this place, and return where it first stood if it was seen before."""
        digest = digest_of(name.encode(errors="surrogatepass"))
        earlier, first_place = self._see(digest, place.encode(errors="backslashreplace"))
        return first_place.decode() if earlier else None

    def _see(self, digest: bytes, place: bytes) -> tuple[int, bytes]:
        byte, bit = divmod(int.from_bytes(digest[:4]) % _FILTER_BITS, 8)
        earlier, first_place = _NEVER_SEEN
        if self._filter[byte] & 1 << bit:
            earlier, first_place = self._recent.get(digest) or self._on_disk(digest)
        self._filter[byte] |= 1 << bit
        self._recent[digest] = earlier + 1, first_place or place
        if len(self._recent) == _RECENT_DIGESTS:
            # In order, each page of the table is read and written once for the whole batch.
            insert_rows(self._db, "replace into seen", [(key, *self._recent[key]) for key in sorted(self._recent)])
            self._recent.clear()
        return earlier, first_place

    def _on_disk(self, digest: bytes) -> tuple[int, bytes]:
        found = self._db.execute("select count, first_place from seen where digest = ?", (digest,)).fetchone()
        return found or _NEVER_SEEN
