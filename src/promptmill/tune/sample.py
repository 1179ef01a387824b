"""A seeded sample of the whole input, in which rows that share a prefix stay together."""

import heapq
import random
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass
from typing import NamedTuple

from promptmill.errors import UsageError
from promptmill.protocol.limits import MIB
from promptmill.protocol.prefix import BLOCK, covered_bytes, prefix_key, shared_blocks
from promptmill.run.rows import RunRow, RunRows
from promptmill.scratch_db import insert_rows, scratch_db

MOST_ROWS, MOST_BYTES = 65_536, 256 * MIB
_GROUP_ROWS = 64  # A longer run of rows with one prefix, such as a rubric, is sampled in parts of this size.
_UNCAPPED_TOKENS = 1024  # Only its ratio to other rows' limits matters.
_ROWS_A_WRITE = 1024
# The rows with the longest prompts, and those that are longest with their answers, at about four bytes to a token.
_LONGEST = """
    select * from (select position from shapes order by size_bytes desc limit 16)
    union select * from (select position from shapes order by size_bytes + 4 * max_tokens desc limit 16)
"""


class _Shape(NamedTuple):
    """All that is kept of each row of the input. Shapes sort by prefix, and then by chance."""

    key: bytes
    chance: float
    position: int
    size_bytes: int
    max_tokens: int


class Work(NamedTuple):
    """What some rows ask of an engine."""

    rows: int
    new_bytes: int  # of their prompts, where a shared prefix counts once
    max_tokens: int


@dataclass
class Sample:
    """Any first part of `rows` is a fair sample too."""

    rows: list[RunRow]
    whole: Work  # of all the input's rows that can run
    unusable_rows: int
    longest: list[RunRow]  # those of the whole input that need the most context

    def work_of(self, count: int) -> Work:
        """Return the work of the first `count` rows."""
        return _work(sorted(_shape(row, 0.0) for row in self.rows[:count]))


def draw_sample(rows: RunRows, seed: int) -> Sample:
    """Reads the input twice, and holds no more of it than the sample."""
    rng, unusable, first_error = random.Random(seed), 0, ""
    with closing(scratch_db("create table shapes (key, chance, position, size_bytes, max_tokens)")) as db:
        unwritten: list[_Shape] = []
        for row in rows:
            if row.error:
                unusable, first_error = unusable + 1, first_error or row.error["message"]
                continue
            unwritten.append(_shape(row, rng.random()))
            if len(unwritten) == _ROWS_A_WRITE:
                insert_rows(db, "insert into shapes", unwritten)
                unwritten = []
        insert_rows(db, "insert into shapes", unwritten)
        query = "select * from shapes order by key, chance"
        whole = _work(map(_Shape._make, db.execute(query)))
        chosen = _sample_groups(_groups(map(_Shape._make, db.execute(query))), rng)
        longest = [position for (position,) in db.execute(_LONGEST)]
    if not chosen:
        raise UsageError(f"no row of the input can run: {first_error}" if unusable else "the input has no rows")
    by_position = {row.index: row for row in rows.only({*chosen, *longest})}
    if by_position.keys() != {*chosen, *longest}:
        raise UsageError("the input changed while it was read")
    return Sample([by_position[each] for each in chosen], whole, unusable, [by_position[each] for each in longest])


def _shape(row: RunRow, chance: float) -> _Shape:
    """What a function will ask is unknown. Its row's longest text, such as a document, is probably in its prompts."""
    if request := row.request:
        return _Shape(request.key, chance, row.index, len(request.body), request.max_tokens or _UNCAPPED_TOKENS)
    longest = max((each for each in (row.cells or {}).values() if isinstance(each, str)), key=len, default="")
    return _Shape(prefix_key(longest.encode(errors="replace")), chance, row.index, row.size_bytes, _UNCAPPED_TOKENS)


def _with_shared_bytes(shapes: Iterable[_Shape]) -> Iterator[tuple[_Shape, int]]:
    """Each of these sorted shapes, with how much of its prompt it shares with the one before."""
    earlier = b""
    for shape in shapes:
        yield shape, covered_bytes(shape.key[: BLOCK * shared_blocks(shape.key, earlier)])
        earlier = shape.key


def _work(shapes: Iterable[_Shape]) -> Work:
    rows = new_bytes = max_tokens = 0
    for shape, shared_bytes in _with_shared_bytes(shapes):
        rows += 1
        new_bytes += max(1, shape.size_bytes - shared_bytes)
        max_tokens += shape.max_tokens
    return Work(rows, new_bytes, max_tokens)


def _groups(shapes: Iterable[_Shape]) -> Iterator[list[_Shape]]:
    """A row joins the one before it if they share more than half of its prompt."""
    group: list[_Shape] = []
    for shape, shared_bytes in _with_shared_bytes(shapes):
        if group and (2 * shared_bytes <= covered_bytes(shape.key) or len(group) == _GROUP_ROWS):
            yield group
            group = []
        group.append(shape)
    if group:
        yield group


def _sample_groups(groups: Iterable[list[_Shape]], rng: random.Random) -> list[int]:
    """The positions of the rows of as many groups as a sample may hold, with the groups in random order."""
    kept: list[tuple[float, list[_Shape]]] = []
    rows = size_bytes = 0
    for group in groups:
        heapq.heappush(kept, (rng.random(), group))
        rows, size_bytes = rows + len(group), size_bytes + sum(shape.size_bytes for shape in group)
        while len(kept) > 1 and (rows > MOST_ROWS or size_bytes > MOST_BYTES):
            _, dropped = heapq.heappop(kept)
            rows, size_bytes = rows - len(dropped), size_bytes - sum(shape.size_bytes for shape in dropped)
    return [shape.position for _, group in sorted(kept, reverse=True) for shape in group]
