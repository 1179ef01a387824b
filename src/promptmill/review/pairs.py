"""Joining the rows of two outputs. They wait on the disk, so that memory is flat."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from itertools import islice

from promptmill.data.plain import pack_plain, unpack_plain
from promptmill.scratch_db import failing_as_state_error, insert_rows, scratch_db

from .row_forms import Row

_SCHEMA = """
    pragma temp_store = file;
    create table old (number integer primary key, position, key, row);
    create table new (number integer primary key, position, key, row);
    create table pairs (old integer primary key, new unique);
"""
# Of the rows that have no partner yet and agree in some columns, the first goes with the first, and so on.
_PAIR_BY = """
    with a as materialized (
        select number, position, key, row_number() over (partition by {columns} order by number) as turn
        from old where number not in (select old from pairs)
    ), b as materialized (
        select number, position, key, row_number() over (partition by {columns} order by number) as turn
        from new where number not in (select new from pairs)
    )
    insert into pairs select a.number, b.number from a join b using ({columns}, turn)
"""
_PAIRS = "select old.row, new.row from pairs join old on old.number = pairs.old join new on new.number = pairs.new"
_PAGE_ROWS = 256


class Pairs:
    """Each row goes with the one that has its key. If `by_index`, those that are left go by their index."""

    def __init__(self, old: Iterable[Row], new: Iterable[Row], key_of: Callable[[Row], bytes], *, by_index: bool):
        self._sides, self._key_of, self._by_index = {"old": iter(old), "new": iter(new)}, key_of, by_index
        self.rows = {"old": 0, "new": 0}  # how many each side has, once the first pair has come

    def __iter__(self) -> Iterator[tuple[Row, Row]]:
        with failing_as_state_error(), closing(scratch_db(_SCHEMA)) as db:
            for side, rows in self._sides.items():
                while page := list(islice(rows, _PAGE_ROWS)):
                    self.rows[side] += len(page)
                    values = [(None, row["index"], self._key_of(row), pack_plain(row)) for row in page]
                    insert_rows(db, f"insert into {side}", values)
            # Equal rows have one key, so those that have also stayed in their place go first.
            for columns in ["position, key", "key", *(["position"] if self._by_index else [])]:
                db.execute(_PAIR_BY.format(columns=columns))
            for old, new in db.execute(f"{_PAIRS} order by pairs.old"):
                yield unpack_plain(old), unpack_plain(new)
