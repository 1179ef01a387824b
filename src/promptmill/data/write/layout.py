"""The keys of a job's output rows, which are the same whether a row succeeded or failed."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any, Self

from promptmill.data.arrow_columns import ArrowColumns
from promptmill.data.read.table import Cells

_ALWAYS = ("index", "error")
_SPARE_COLUMNS = 12

_SAMPLE_KEYS = ("reasoning", "tool_calls", "parsed", "logprobs", "prompt_logprobs", "completions", "answers")
POOLING_KEYS = ("embedding", "choice", "probs", "coverage", "score", "scores", "ranks")


@dataclass(frozen=True)
class Flat:
    """The columns of flat rows, as far as they are known. A row may bring more."""

    inputs: tuple[str, ...] = ()
    results: tuple[str, ...] = ()  # the fields of the schema, or the columns that a function returned
    is_returned: bool = False  # records have a function's columns under `returned`, in place of an answer's keys
    is_sparse: bool = False  # most rows lack most columns, so a row has only its own

    def for_rows_of(self, most_cells: int) -> Self:
        """Where rows have keys of their own, giving each row all the others' would grow as the square of the rows."""
        columns = len({*self.inputs, *self.results})
        return replace(self, is_sparse=columns > 2 * most_cells + _SPARE_COLUMNS)


@dataclass(frozen=True)
class Layout:
    """Each flag adds the key of its name. Those of pooling and of choices replace the generated text's keys."""

    source: bool = False
    reasoning: bool = False
    tool_calls: bool = False
    parsed: bool = False
    logprobs: bool = False
    prompt_logprobs: bool = False
    completions: bool = False
    answers: bool = False
    embedding: bool = False
    choice: bool = False
    probs: bool = False  # a list by class, or with `choice` an object by choice
    coverage: bool = False
    score: bool = False
    scores: bool = False
    ranks: bool = False
    openai_batch: bool = False
    flat: "Flat | None" = None
    arrow_columns: ArrowColumns | None = None  # what a Parquet output keeps of an Arrow input

    @cached_property
    def keys(self) -> tuple[str, ...]:
        if self.openai_batch:
            return ("id", "custom_id", "response", "error")
        start = ("index", "source", "input") if self.source else ("index", "input")
        if pooled := [key for key in POOLING_KEYS if getattr(self, key)]:
            return (*start, *pooled, "prompt_tokens", "error")
        sampled = [key for key in _SAMPLE_KEYS if getattr(self, key)]
        return (*start, "text", *sampled, "finish_reason", "prompt_tokens", "output_tokens", "error")

    @property
    def flags(self) -> list[str]:
        return [each.name for each in fields(self) if getattr(self, each.name) is True]

    def widened(self, keys: Collection[str]) -> Self:
        """With a flag set for each of these keys that has one."""
        flags: dict[str, Any] = {each.name: True for each in fields(self) if each.name in keys}
        return replace(self, **flags)

    def fill(self, record: dict[str, Any]) -> dict[str, Any]:
        """The record with exactly these keys, in order. Or else as a flat row."""
        if self.flat is None:
            return {key: record.get(key) for key in self.keys}
        inputs = dict.fromkeys(() if self.flat.is_sparse else self.flat.inputs) | record.get("input", {})
        if self.flat.is_returned:
            returned = () if self.flat.is_sparse else self.flat.results
            absent = {name: None for name in returned if name not in inputs or name in _ALWAYS}
            return _returned_row(record, inputs, absent | record.get("returned", {}))
        results = {key: record.get(key) for key in self.keys if key not in ("index", "input", "error")}
        has_fields = self.parsed and self.flat.results
        return _flat_row(record, inputs, _with_fields(results, self.flat.results) if has_fields else results)

    def flat_columns(self, inputs: Sequence[str] | None = None) -> dict[str, str | None]:
        """Every known column of a flat row, in order, with the name of the input's column that it is, or None."""
        assert self.flat
        flat = replace(self.flat, inputs=tuple(self.flat.inputs if inputs is None else inputs), is_sparse=False)
        replaced = dict.fromkeys(flat.results if flat.is_returned else ())
        record = {"index": None, "input": {name: name for name in flat.inputs}, "returned": replaced}
        return replace(self, flat=flat).fill(record)


def _flat_row(record: Mapping[str, Any], inputs: Cells, results: Cells) -> Cells:
    """For an answer's own columns. An input column that has one of their names is kept as `input.NAME`."""
    inputs = _renamed(inputs, results.keys() | _ALWAYS, "input.")
    return {"index": record["index"], **inputs, **results, "error": record.get("error")}


def _returned_row(record: Mapping[str, Any], inputs: Cells, returned: Cells) -> Cells:
    """For what a function has returned, which replaces the input's columns of the same names."""
    cells = _renamed(inputs, _ALWAYS, "input.") | _renamed(returned, _ALWAYS, "result.")
    return {"index": record["index"], **cells, "error": record.get("error")}


def _with_fields(results: Cells, fields: Collection[str]) -> Cells:
    """The results with a column for each field of the parsed answer, in place of `parsed`."""
    parsed = results.pop("parsed")
    values = {name: parsed.get(name) if isinstance(parsed, dict) else None for name in fields}
    return results | _renamed(values, results.keys() | _ALWAYS, "parsed.")


def _renamed(cells: Cells, taken: Collection[str], prefix: str) -> Cells:
    if cells.keys().isdisjoint(taken):
        return cells
    renamed = {}
    for name, value in cells.items():
        free = name
        while free in taken or (free != name and free in cells):
            free = prefix + free
        renamed[free] = value
    return renamed
