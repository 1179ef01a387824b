"""The rows of an output file that is about to be made again, by the keys of its input's rows."""

from pathlib import Path

from promptmill.data.plain import pack_plain, unpack_plain
from promptmill.data.write.paths import output_format
from promptmill.data.write.reading_back import index_of, read_output
from promptmill.scratch_db import scratch_db

from ..carrying import without_input
from ..output_rows import OutputRow
from .ledger import Ledger
from .records import KEY_BYTES, FileRecord

_SCHEMA = """
    create table keys (key, position, primary key (key, position)) without rowid;
    create table rows (position, record);
    create index by_position on rows (position);
"""


class OldRows:
    """The output may be their only copy. Always `close` it."""

    def __init__(self, ledger: Ledger, record: FileRecord, scratch: Path | None) -> None:
        keys, path = ledger.row_keys(record), ledger.path_of(record.name)
        self._db = scratch_db(_SCHEMA, scratch)
        placed = ((keys[n * KEY_BYTES : (n + 1) * KEY_BYTES], n) for n in range(record.source_rows))
        self._db.executemany("insert into keys values (?, ?)", placed)
        for row in read_output(path):
            results = without_input(row, record.answer_keys, record.returned, output_format(path))
            self._db.execute(
                "insert into rows values (?, ?)", (index_of(row) - record.first_index, pack_plain(results))
            )

    def take(self, key: bytes) -> list[OutputRow] | None:
        """What the next row with this key gave, which is nothing if it was dropped. None if there is no such row."""
        (position,) = self._db.execute("select min(position) from keys where key = ?", (key,)).fetchone()
        if position is None:
            return None
        self._db.execute("delete from keys where key = ? and position = ?", (key, position))
        found = self._db.execute("select record from rows where position = ? order by rowid", (position,))
        return [unpack_plain(record) for (record,) in found]

    def close(self) -> None:
        """Let go of the rows."""
        self._db.close()
