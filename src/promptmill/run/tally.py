"""The sum of many output rows: how many there are, why some failed, and how the others' answers are spread.

Its size does not grow with the rows, so a run keeps one as it goes, and `show` need not read them all.
"""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from promptmill.data.strict_json import as_text
from promptmill.terminal_text import counted, shortened, table

_ANSWER_KEYS = ("text", "reasoning", "choice", "score", "output_tokens", "finish_reason")
_MOST_COLUMNS = _MOST_CAUSES = 40
_MOST_LABELS, _SHOWN_LABELS, _LABEL_CHARS = 200, 10, 60
_MESSAGE_CHARS = 200
_LARGEST_NUMBER = 1e200  # A sum of larger ones might overflow.
_EXCEPTION = re.compile(r"\b[A-Z]\w{0,40}(?:Error|Exception)\b")


@dataclass
class Spread:
    """Of some numbers. They are counted to three digits, and so the median has no more."""

    counts: Counter[float] = field(default_factory=Counter)
    least: float | None = None
    most: float | None = None
    total: float = 0.0

    def add(self, numbers: Counter[float]) -> None:
        """Take in each of the numbers, as often as it is counted."""
        if not numbers:
            return
        self.least = min(numbers) if self.least is None else min(self.least, *numbers)
        self.most = max(numbers) if self.most is None else max(self.most, *numbers)
        for number, count in numbers.items():
            self.counts[float(f"{number:.3g}")] += count
            self.total += number * count

    def in_words(self) -> str:
        """Such as "3 to 512, median 80, mean 95.2"."""
        assert self.least is not None and self.most is not None
        if self.least == self.most:
            return f"always {_number(self.least)}"
        median, mean = min(max(self._median(), self.least), self.most), self.total / self.counts.total()
        return f"{_number(self.least)} to {_number(self.most)}, median {_number(median)}, mean {_number(mean)}"

    def _median(self) -> float:
        left = self.counts.total() / 2
        for number in sorted(self.counts):
            left -= self.counts[number]
            if left <= 0:
                break
        return number


@dataclass
class Column:
    """The values of one column of answers. Lists and objects are left out."""

    values: int = 0
    labels: Counter[str] = field(default_factory=Counter)  # the first few short values that differ
    numbers: Spread = field(default_factory=Spread)
    characters: Spread = field(default_factory=Spread)

    def add(self, values: Sequence[Any]) -> None:
        """Each kind is counted in one call, since this runs for every row of a run."""
        texts = [value for value in values if type(value) is str]
        numbers = Counter(value for value in values if type(value) in (int, float) and abs(value) < _LARGEST_NUMBER)
        truths = Counter(value for value in values if type(value) is bool)
        self.values += len(texts) + numbers.total() + truths.total()
        self.characters.add(Counter(map(len, texts)))
        self.numbers.add(numbers)
        is_full = len(self.labels) >= _MOST_LABELS
        short_texts = Counter(text for text in texts if (text in self.labels if is_full else len(text) <= _LABEL_CHARS))
        for value, count in [*short_texts.items(), *numbers.items(), *truths.items()]:
            label = as_text(value)
            if label in self.labels or len(self.labels) < _MOST_LABELS:
                self.labels[label] += count

    @property
    def has_labels(self) -> bool:
        """Whether a few values make up most of the column."""
        common = sum(count for _, count in self.labels.most_common(_SHOWN_LABELS))
        is_repeated = len(self.labels) < self.labels.total() or not (self.numbers.counts or self.characters.counts)
        return is_repeated and common > self.values / 2

    def in_words(self, *, may_have_labels: bool) -> list[str]:
        """A line for its labels, for its numbers and for its texts' lengths, as far as each says something."""
        has_labels = may_have_labels and self.has_labels
        lines = self._labels_in_words() if has_labels else []
        if self.numbers.counts and not (has_labels and len(self.labels) == 1):
            lines.append(self.numbers.in_words())
        if self.characters.counts and not has_labels:
            lines.append(f"characters: {self.characters.in_words()}")
        return lines

    def _labels_in_words(self) -> list[str]:
        shown = [(label or "(empty)", count) for label, count in self.labels.most_common(_SHOWN_LABELS)]
        if others := self.values - sum(count for _, count in shown):
            shown.append(("(others)", others))
        return [f"{label}: {count:,} ({count / self.values:.0%})" for label, count in shown]


@dataclass
class Tally:
    """Of rows as a run makes them, where a function's columns are under `returned`."""

    rows: int = 0
    causes: Counter[str] = field(default_factory=Counter)
    first_messages: dict[str, str] = field(default_factory=dict)  # by cause
    columns: dict[str, Column] = field(default_factory=dict)

    @property
    def failed(self) -> int:
        """How many of the rows have an error."""
        return self.causes.total()

    def add(self, records: Sequence[dict[str, Any]]) -> None:
        """Many at once take less time."""
        self.rows += len(records)
        answers: list[dict[str, Any]] = []
        for record in records:
            if record.get("error"):
                self._add_failure(record["error"])
            else:
                answers += record.get("completions") or [record]
        returned = [_new_cells(answer) for answer in answers if "returned" in answer]
        parsed = [_fields_of(answer["parsed"]) for answer in answers if answer.get("parsed") is not None]
        self._add_columns(_names_in(returned), returned)
        self._add_columns(_names_in(parsed), parsed)
        keys = [key for key in _ANSWER_KEYS if any(key in answer for answer in answers)]
        # A parsed answer's fields say more than its text.
        self._add_columns([key for key in keys if not (key == "text" and parsed)], answers)

    def in_words(self) -> str:
        """The counts, and then a table of the failures and one of the answers."""
        counts = f"{counted(self.rows - self.failed, 'row')} done, {self.failed:,} failed."
        failures = [(f"{count:,}", cause, self.first_messages[cause]) for cause, count in self.causes.most_common()]
        spreads = []
        for name, column in self.columns.items():
            lines = column.in_words(may_have_labels=not name.endswith("_tokens"))
            spreads += [("" if number else name, line) for number, line in enumerate(lines)]
        paragraphs = [counts]
        if failures:
            paragraphs.append(table(("FAILED", "CAUSE", "FOR EXAMPLE"), failures))
        if spreads:
            paragraphs.append(table(("COLUMN", "VALUES"), spreads))
        return "\n\n".join(paragraphs)

    def _add_failure(self, error: dict[str, Any]) -> None:
        cause, message = as_text(error["code"]), as_text(error["message"])
        exception = _EXCEPTION.search(message) if cause == "function_error" else None
        if exception and (f"{cause} ({exception[0]})" in self.causes or len(self.causes) < _MOST_CAUSES):
            cause = f"{cause} ({exception[0]})"
        self.causes[cause] += 1
        self.first_messages.setdefault(cause, shortened(message, _MESSAGE_CHARS))

    def _add_columns(self, names: Iterable[str], rows: list[dict[str, Any]]) -> None:
        for name in names:
            if as_text(name) in self.columns or len(self.columns) < _MOST_COLUMNS:
                self.columns.setdefault(as_text(name), Column()).add([row.get(name) for row in rows])


def _new_cells(record: dict[str, Any]) -> dict[str, Any]:
    """A cell that a function only passes on is no answer."""
    inputs, returned = record.get("input", {}), record["returned"]
    return {name: value for name, value in returned.items() if name not in inputs or inputs[name] != value}


def _fields_of(parsed: Any) -> dict[str, Any]:
    if isinstance(parsed, dict):
        return {f"parsed.{name}": value for name, value in parsed.items()}
    return {"parsed": parsed}


def _names_in(rows: list[dict[str, Any]]) -> Iterable[str]:
    return dict.fromkeys(name for row in rows for name in row)


def _number(number: float) -> str:
    return f"{number:,.0f}" if 100 <= abs(number) < 1e15 else f"{number:.3g}"
