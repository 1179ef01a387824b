"""A file's lines, a bounded group at a time."""

import codecs
from collections.abc import AsyncIterator
from typing import NamedTuple

_GROUP_LINES = 2048


class Line(NamedTuple):
    number: int
    data: bytes  # cut short if it is over the limit, but still over it


async def groups(chunks: AsyncIterator[bytes], most_bytes: int) -> AsyncIterator[list[Line]]:
    """The same file always gives the same groups. Blank lines are left out."""
    rest, next_number = b"", 1
    async for chunk in chunks:
        *whole, rest = (rest + chunk).split(b"\n")
        rest = rest[: most_bytes + 1]
        for start in range(0, len(whole), _GROUP_LINES):
            if group := _numbered(whole[start : start + _GROUP_LINES], next_number + start):
                yield group
        next_number += len(whole)
    if group := _numbered([rest], next_number):
        yield group


def _numbered(lines: list[bytes], first: int) -> list[Line]:
    return [Line(n, data) for n, data in enumerate(lines, first) if data.removeprefix(codecs.BOM_UTF8).strip()]
