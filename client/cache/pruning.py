"""Measuring a folder of kept answers, and removing the oldest. Runs may be using it meanwhile."""

import heapq
import sqlite3
from collections.abc import Iterator
from typing import NamedTuple

from promptmill.errors import StateError

from .answer_cache import MODEL_NOTE, ROW_NOTE
from .answer_file import AnswerFile
from .answer_folder import AnswerFolder


class Measure(NamedTuple):
    """What a folder holds. The results of steps count as answers."""

    answers: int
    bytes: int  # of its files
    oldest: float | None  # when that answer was kept, in seconds since 1970


def measure(folder: AnswerFolder) -> Measure:
    """This reads an entry for every answer."""
    answers, oldest = 0, None
    for kept_at, fingerprint, _ in _oldest_first(folder):
        answers += fingerprint not in (MODEL_NOTE, ROW_NOTE)
        oldest = oldest or kept_at
    return Measure(answers, _bytes_of(folder), oldest)


def remove_up_to(folder: AnswerFolder, kept_at: float) -> int:
    """Remove what was kept at this time or before it. Returns how many entries that was."""
    try:
        return sum(file.remove_up_to(kept_at) for file in folder.files())
    except sqlite3.Error as error:
        raise StateError(f"cannot prune {folder.path}: {error}") from None


def shrink_to(folder: AnswerFolder, size_bytes: int) -> None:
    """Remove the oldest answers until the files take no more than this, or are empty."""
    while (on_disk := _bytes_of(folder)) > size_bytes:
        # The files also hold keys and free space, which shrink roughly in step with the answers.
        to_remove, cut = sum(size for _, _, size in _oldest_first(folder)) * (1 - size_bytes / on_disk), None
        entries = _oldest_first(folder)
        while to_remove > 0 and (entry := next(entries, None)):
            cut, to_remove = entry[0], to_remove - entry[2]
        del entries  # An unfinished read holds a lock on its file.
        if cut is None or not remove_up_to(folder, cut):
            return


def _oldest_first(folder: AnswerFolder) -> Iterator[tuple[float, str, int]]:
    def entries(file: AnswerFile) -> Iterator[tuple[float, str, int]]:
        with folder.tolerating_damage(file.path):
            yield from file.sizes()

    return heapq.merge(*map(entries, folder.files()))


def _bytes_of(folder: AnswerFolder) -> int:
    return sum(file.path.stat().st_size for file in folder.files())
