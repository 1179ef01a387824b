"""An output that is the only copy may have rows that the input no longer has. They are set aside before it changes."""

import logging
import os
from collections.abc import Iterable, Iterator
from contextlib import closing
from itertools import chain

from promptmill.data.strict_json import dump_line
from promptmill.data.write.reading_back import index_of
from promptmill.scratch_db import failing_as_state_error, scratch_db

from .contents import read_keys
from .output_rows import OutputRow
from .state import State

log = logging.getLogger("promptmill")

_FILE = "left-out-rows.jsonl"
_SCHEMA = "create table old (position integer primary key, key); create index by_key on old (key)"


def set_aside(state: State, old_rows: Iterable[OutputRow], new_keys: Iterable[bytes]) -> None:
    """Add to a file in the state those rows of the finished output whose keys are not among the new ones."""
    assert state.folder
    with failing_as_state_error(), closing(scratch_db(_SCHEMA, state.folder)) as db:
        db.executemany("insert into old values (?, ?)", read_keys(state))
        db.executemany("delete from old where key = ?", ((key,) for key in new_keys))

        def left_out() -> Iterator[OutputRow]:
            for row in old_rows:
                if db.execute("select 1 from old where position = ?", (index_of(row),)).fetchone():
                    yield row

        add_left_out(state, left_out())


def add_left_out(state: State, rows: Iterator[OutputRow]) -> None:
    """Add these rows to the state's file, if there are any."""
    assert state.folder
    if (first := next(rows, None)) is None:
        return
    with state.writing(), (state.folder / _FILE).open("ab") as file:
        file.writelines(map(dump_line, chain([first], rows)))
        file.flush()
        os.fsync(file.fileno())
    log.warning("The output was the only copy of rows that this input lacks. They are now in %s.", state.folder / _FILE)
