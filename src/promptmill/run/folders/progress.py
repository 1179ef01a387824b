"""How far an output folder has come."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from .ledger import Ledger
from .records import FileRecord


@dataclass
class FileTotals:
    """Of some finished files."""

    files: int = 0
    rows: int = 0
    failed: int = 0
    dropped: int = 0

    def add(self, records: Iterable[FileRecord]) -> None:
        """Count these files too."""
        for record in records:
            self.files, self.rows = self.files + 1, self.rows + record.rows
            self.failed, self.dropped = self.failed + record.failed, self.dropped + record.dropped


class FolderProgress(NamedTuple):
    """Of all the tasks together."""

    finished: FileTotals
    files: int  # of the input
    unreadable: list[str]  # why each of those cannot be read


def progress_of_folder(output: str, names: Iterable[str]) -> FolderProgress | None:
    """`names` are those of the output files that are there. None if the folder is not filled a file at a time."""
    ledger = Ledger(output)
    if (settings := ledger.settings()) is None:
        return None
    finished = FileTotals()
    finished.add(record for record in ledger.finished(names) if settings.fit(record) and not record.is_discarded)
    return FolderProgress(finished, max(settings.files, finished.files), ledger.causes_of_unreadable())
