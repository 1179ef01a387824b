"""Which rows a sample has, and which others must be looked at for them to get the ids that the whole run gives them.

A row's id counts the equal ones before it. Making every row's request for that is slow in a large input, so a cheap
likeness picks out the few rows that could be equal.
"""

import heapq
import random
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from itertools import takewhile

from promptmill import data
from promptmill.data.read.table import Cells

from .rows import RunRow, RunRows, texts_in
from .spec import RunSpec

_RowFilter = Callable[[str, Cells], bool]  # of a row's file and cells


class SampledRows(RunRows):
    """The rows of a spec that has a `sample`, in input order. It reads the input twice."""

    def __init__(self, spec: RunSpec) -> None:
        assert spec.sample
        spec.source.make_rereadable()
        super().__init__(spec, checks_ids_first=False)
        self._size, self._indices = spec.sample.size, set[int]()

    def _input_rows(self) -> Iterator[data.InputRow]:
        spec = self._spec
        drawn = _draw(spec.source, self._size)
        self._indices = {row.index for row in drawn}
        matters = _like_cells(spec, drawn) if spec.has_function else _like_prompts(spec.source, drawn)
        last = max(self._indices, default=-1)
        return takewhile(lambda row: row.index <= last, spec.source.rows(self._counted_shard, matters))

    def _is_own(self, row: RunRow) -> bool:
        return row.index in self._indices


def _draw(source: data.Input, size: int) -> list[data.InputRow]:
    """Each position has a lot, and the lowest win, so a larger sample has a smaller one's rows too."""
    lots, lot = random.Random(0), 0.0
    highest_first: list[tuple[float, int, data.InputRow]] = []

    def wins_so_far(file: str, cells: Cells) -> bool:
        nonlocal lot
        lot = lots.random()
        return len(highest_first) < size or lot < -highest_first[0][0]

    for row in source.rows(source.read_options.shard, wins_so_far):
        heapq.heappush(highest_first, (-lot, row.index, row))
        if len(highest_first) > size:
            heapq.heappop(highest_first)
    return [row for _, _, row in highest_first]


def _like_prompts(source: data.Input, drawn: Collection[data.InputRow]) -> _RowFilter:
    """A copy of an image under another name is missed. The whole run may then give the two rows each other's sample."""
    gists = {source.gist(row.source, row.cells) for row in drawn}
    return lambda file, cells: source.gist(file, cells) in gists


def _like_cells(spec: RunSpec, drawn: Collection[data.InputRow]) -> _RowFilter:
    source = spec.source
    not_of_the_identity = {*source.label_columns, "index", "error", "error.code", "error.message"}
    columns = [name for name in source.all_columns if name not in not_of_the_identity]

    def likeness(cells: Cells) -> str:
        return str([*map(cells.get, columns)])

    likenesses = {likeness(row.cells) for row in drawn}
    # With a seed, it also matters whether another row has had one of a row's texts. The first in each file is enough.
    texts = {text for row in drawn for text in texts_in(row.cells) if spec.request.seed is not None}
    unseen_in: defaultdict[str, set[str]] = defaultdict(texts.copy)

    def matters(file: str, cells: Cells) -> bool:
        if likeness(cells) in likenesses:
            return True
        shared = texts and unseen_in[file].intersection(texts_in(cells))
        if shared:
            unseen_in[file] -= shared
        return bool(shared)

    return matters
