"""Measuring a folder of kept answers, and removing the oldest. Runs may be using it meanwhile."""

import heapq
import sqlite3
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from promptmill.errors import StateError

from .answer_cache import MODEL_NOTE, ROW_NOTE
from .answer_file import AnswerFile
from .answer_folder import AnswerFolder

PRUNED = "pruned"  # A folder gets an empty file of this name, so that a run knows that its output may be the only copy.


class Measure(NamedTuple):
    """What a folder holds. The results of steps count as answers."""

    answers: int
    bytes: int  # of its files
    oldest: float | None  # when that answer was kept, in seconds since 1970


def measure(*folders: AnswerFolder) -> Measure:
    """This reads an entry for every answer."""
    answers, oldest = 0, None
    for kept_at, fingerprint, _ in _oldest_first(folders):
        if fingerprint not in (MODEL_NOTE, ROW_NOTE):
            answers += 1
            oldest = oldest or kept_at
    return Measure(answers, _bytes_of(folders), oldest)


def remove_up_to(folders: Sequence[AnswerFolder], kept_at: float) -> int:
    """Remove what was kept at this time or before it. Returns how many entries that was."""
    removed = 0
    for folder in folders:
        oldest = measure(folder).oldest
        try:
            if oldest is not None and oldest <= kept_at:
                (folder.path / PRUNED).touch()
            removed += sum(file.remove_up_to(kept_at) for file in folder.files())
        except (OSError, sqlite3.Error) as error:
            raise StateError(f"cannot prune {folder.path}: {error}") from None
    return removed


def shrink_to(folders: Sequence[AnswerFolder], size_bytes: int) -> None:
    """Remove the oldest answers until the files take no more than this, or are empty."""
    while (on_disk := _bytes_of(folders)) > size_bytes:
        # The files also hold keys and free space, which shrink roughly in step with the answers.
        to_remove, cut = sum(size for _, _, size in _oldest_first(folders)) * (1 - size_bytes / on_disk), None
        entries = _oldest_first(folders)
        while to_remove > 0 and (entry := next(entries, None)):
            cut, to_remove = entry[0], to_remove - entry[2]
        del entries  # An unfinished read holds a lock on its file.
        if cut is None or not remove_up_to(folders, cut):
            return


def _oldest_first(folders: Sequence[AnswerFolder]) -> Iterator[tuple[float, str, int]]:
    def entries(folder: AnswerFolder, file: AnswerFile) -> Iterator[tuple[float, str, int]]:
        with folder.tolerating_damage(file.path):
            yield from file.sizes()

    return heapq.merge(*(entries(folder, file) for folder in folders for file in folder.files()))


def _bytes_of(folders: Sequence[AnswerFolder]) -> int:
    return sum(file.path.stat().st_size for folder in folders for file in folder.files())
