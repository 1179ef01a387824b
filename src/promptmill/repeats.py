"""How often the same request or row has come before. Equal ones are told apart by that count."""

from pathlib import Path

from promptmill.scratch_db import insert_rows, scratch_db

_FILTER_BITS = 2**25
_RECENT_DIGESTS = 1024


class Occurrences:
    """Counts digests on the disk, so that memory does not grow with the input.

    A query for each one would take longer than encoding its row. So they are written in batches, and a Bloom filter
    with one hash says of most that they are new.
    """

    def __init__(self, folder: Path | None = None) -> None:
        self._db = scratch_db("create table seen (digest blob primary key, count integer) without rowid", folder)
        self._recent: dict[bytes, int] = {}
        self._filter = bytearray(_FILTER_BITS // 8)

    def count(self, digest: bytes) -> int:
        """How many times it was seen before."""
        byte, bit = divmod(int.from_bytes(digest[:4]) % _FILTER_BITS, 8)
        may_be_known = self._filter[byte] & 1 << bit
        earlier = (self._recent.get(digest) or self._count_on_disk(digest)) if may_be_known else 0
        self._filter[byte] |= 1 << bit
        self._recent[digest] = earlier + 1
        if len(self._recent) == _RECENT_DIGESTS:
            insert_rows(self._db, "replace into seen", list(self._recent.items()))
            self._recent.clear()
        return earlier

    def _count_on_disk(self, digest: bytes) -> int:
        found = self._db.execute("select count from seen where digest = ?", (digest,)).fetchone()
        return int(found[0]) if found else 0
