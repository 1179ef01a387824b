"""The files of a run from a folder to a folder, and which of them are one task's."""

import heapq
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from promptmill.data.stamps import Stamp
from promptmill.data.storage import is_url
from promptmill.data.strict_json import as_text


class FilePair(NamedTuple):
    """An input file and its output."""

    source: str
    stamp: Stamp  # of the source, from before it was read
    name: str  # of the output, within its folder
    counted_name: str  # the name that goes into its rows' seeds, which no output format changes

    @property
    def full_source(self) -> str:
        """The same from any working folder, and fit to be stored."""
        return as_text(self.source if is_url(self.source) else os.path.abspath(self.source))  # noqa: PTH100, which leaves links alone


@dataclass(frozen=True)
class Share:
    """Both lists are in the order of the inputs' names."""

    own: list[FilePair]
    of_all_tasks: list[FilePair]


def divide(files: list[FilePair], task: int, tasks: int) -> Share:
    """Each file, from the largest down, goes to the task that has the fewest bytes so far.

    Tasks start at different times and must agree, so it does not matter here which files are finished.
    """
    loads = [(0, 0, number) for number in range(min(tasks, len(files)))]
    own = set()
    for file in _largest_first(files):
        size_bytes, count, number = loads[0]
        heapq.heapreplace(loads, (size_bytes + file.stamp.size_bytes, count + 1, number))
        if number == task:
            own.add(file.name)
    return Share([file for file in files if file.name in own], files)


def _largest_first(files: Sequence[FilePair]) -> list[FilePair]:
    return sorted(files, key=lambda file: (-file.stamp.size_bytes, file.name))
