"""What a case is given, what it finds, and the table that shows it."""

from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple


class Setup(NamedTuple):
    quick: bool = False
    data: Path | None = None

    def size(self, full: int, quick: int) -> int:
        return quick if self.quick else full


class Figure(NamedTuple):
    case: str
    figure: str
    baseline: str
    target: str
    met: bool | None  # None if it could not be measured


def table(figures: Iterable[Figure]) -> str:
    verdicts = {True: "yes", False: "**no**", None: "not run"}
    lines = ["| Case (simulated engine) | promptmill | Baseline | Target | Met |", "|---|---|---|---|---|"]
    lines += [f"| {' | '.join([*figure[:4], verdicts[figure.met]])} |" for figure in figures]
    return "\n".join(lines)
