"""Sorts a template's rows by prefix on the disk, so that rows from all over a large input run together."""

import pickle
from collections.abc import Iterable, Iterator
from contextlib import closing
from itertools import islice
from pathlib import Path

from promptmill.run.rows import PipelineRow
from promptmill.scratch_db import scratch_db

# The engines wait while the first part is read, so it is small. Each later one is read while the one before runs.
_FIRST_ROWS = 4096
_GROWTH = 8


def sorted_by_prefix(rows: Iterable[PipelineRow], scratch: Path | None) -> Iterator[PipelineRow]:
    """In parts that grow, each of which is sorted. Only this function reads what it pickles."""
    remaining, size = iter(rows), _FIRST_ROWS
    while True:
        with closing(
            scratch_db("create table rows (key blob, row blob); create index keys on rows (key)", scratch)
        ) as db:
            keyed = ((row.request.key if row.request else b"", pickle.dumps(row)) for row in islice(remaining, size))
            if not db.executemany("insert into rows values (?, ?)", keyed).rowcount:
                return
            yield from (pickle.loads(row) for (row,) in db.execute("select row from rows order by key"))
        size *= _GROWTH
