"""From the input's rows to a pipeline's. Each has an identity, under which its calls are kept."""

from collections.abc import Container, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from promptmill import data
from promptmill.client.cache.keys import Draw, content_of, digest_of
from promptmill.data.cells import RowError, is_unset
from promptmill.data.plain import plain
from promptmill.data.prompts.column_paths import find_path
from promptmill.data.read.table import Cells
from promptmill.errors import UsageError
from promptmill.protocol.bodies import unpack
from promptmill.protocol.rows import Row
from promptmill.repeats import Occurrences
from promptmill.run.functions.function_spec import Pipeline
from promptmill.run.packing import pack_plain
from promptmill.run.spec import Plan
from promptmill.scratch_db import scratch_db

# The last columns of one of our own outputs, in CSV and in the other formats.
_ERROR_COLUMNS = (["error.code", "error.message"], ["error"])


@dataclass(slots=True)
class PipelineRow:
    """A function gets `cells`, and a template's row has `request`. With `error`, it has failed already."""

    index: int
    where: str
    output_file: str
    input: Cells  # the plain form of the cells that go to the output
    size_bytes: int = 0
    error: dict[str, str] | None = None
    cells: Cells | None = None
    identity: bytes = b""
    request: Row | None = None
    draw: Draw | None = None
    params: dict[str, Any] | None = None
    conversation: data.InputRow | None = None  # with `--turns-column`, what its later requests are made from


class PipelineRows:
    """Iterating blocks. Making one checks the ids of an input that can be read twice."""

    def __init__(self, plan: Plan, pipeline: Pipeline, scratch: Path | None) -> None:
        self._plan, self._pipeline, self._scratch = plan, pipeline, scratch
        columns = plan.source.all_columns
        self._id = find_path(pipeline.id_column, columns, "--id") if pipeline.id_column and columns else None
        ends = [end for end in _ERROR_COLUMNS if columns[:1] == ["index"] and columns[-len(end) :] == end]
        self._bookkeeping = ["index", *ends[0]] if ends else []  # where the input is an earlier run's output
        self.columns = tuple(name for name in plan.source.columns if name not in self._bookkeeping)
        self._left_out: set[str] = set()
        self._ids_are_checked = not self._id or plan.source.can_read_again
        if self._id and plan.source.can_read_again:
            for _ in self._refusing_repeats(iter(plan.source)):
                pass

    def __iter__(self) -> Iterator[PipelineRow]:
        rows, occurrences = iter(self._plan.source), Occurrences(self._scratch)
        for row in rows if self._ids_are_checked else self._refusing_repeats(rows):
            yield self._prepared(row, occurrences)

    def only(self, positions: Container[int]) -> Iterator[PipelineRow]:
        """The rows that have these positions in the input."""
        occurrences = Occurrences(self._scratch)
        return (self._prepared(row, occurrences) for row in self._plan.source if row.index in positions)

    def _prepared(self, row: data.InputRow, occurrences: Occurrences) -> PipelineRow:
        plan, cells = self._plan, row.cells
        earlier_error = _error_in(cells) if self._bookkeeping else None
        if self._bookkeeping and not isinstance(cells.get("error"), str):
            cells = {name: value for name, value in cells.items() if name not in self._bookkeeping}
        values = self._plain_cells(cells)
        kept = values if row.input is row.cells else {name: values[name] for name in row.input if name in values}
        prepared = PipelineRow(row.index, row.where, plan.output_names.get(row.source, ""), kept)
        if earlier_error or row.error:
            prepared.error = earlier_error or {"code": "invalid_request", "message": row.error or ""}
        elif self._id and is_unset(self._id.of(values)):
            prepared.error = {"code": "invalid_request", "message": f"{row.where}: the row has no {self._id.name!r}"}
        elif self._pipeline.function is None:
            self._add_request(prepared, row, occurrences)
        else:
            # An empty cell is left out, since one format has it where another has none.
            packed = pack_plain(sorted(item for item in values.items() if item[1] is not None))
            digest = _digest_of_id(self._id.of(values)) if self._id else digest_of(packed)
            prepared.identity = digest if self._id else digest + b"%d" % occurrences.count(digest)
            prepared.cells, prepared.size_bytes = dict(cells), len(packed)
        return prepared

    def _add_request(self, prepared: PipelineRow, row: data.InputRow, occurrences: Occurrences) -> None:
        request = self._plan.recipe.encode(row, self._plan.source, None, None)
        if request.outcome is not None:
            code, message = unpack(request.body)["error"]
            prepared.error = {"code": code, "message": f"{row.where}: {message}"}
            return
        content = content_of(request)
        prepared.request, prepared.draw = request, Draw(content, occurrences.count(content.digest))
        prepared.params = self._plan.recipe.params_of(row)
        if self._plan.prompt.turns_column is not None:
            prepared.conversation = replace(row, cells={}, input={})
            prepared.size_bytes = sum(map(len, row.later_turns))

    def _plain_cells(self, cells: Cells) -> Cells:
        values = {}
        for name, value in cells.items():
            try:
                values[name] = plain(value)
            except RowError as error:
                if name not in self._left_out:
                    self._left_out.add(name)
                    self._plan.source.notes.append(f"column {name!r} is left empty in the output, since {error}")
        return values

    def _refusing_repeats(self, rows: Iterator[data.InputRow]) -> Iterator[data.InputRow]:
        assert self._id
        seen = scratch_db("create table ids (digest blob primary key, place blob) without rowid", self._scratch)
        for row in rows:
            value = self._id.of(self._plain_cells({self._id.column: row.cells.get(self._id.column)}))
            if not is_unset(value):
                # It gives the first row with this id, which is the row itself unless the id repeats.
                query = "insert into ids values (?, ?) on conflict do update set place = place returning place"
                own = f"{row.index} {row.where}".encode(errors="backslashreplace")
                [(first,)] = seen.execute(query, (_digest_of_id(value), own))
                if first != own:
                    places = f"{first.decode().partition(' ')[2]} and {row.where}"
                    raise UsageError(f"{places} have the same {self._id.name!r}, {str(value)[:200]!r}; ids must differ")
            yield row


def _digest_of_id(value: Any) -> bytes:
    """As text, so that an id is the same in CSV, where 7 is "7"."""
    return digest_of(pack_plain(["id", str(value)]))


def _error_in(cells: Cells) -> dict[str, str] | None:
    error = cells.get("error") or {"code": cells.get("error.code"), "message": cells.get("error.message")}
    is_ours = isinstance(error, dict) and error.get("code")
    return {"code": str(error["code"]), "message": str(error.get("message"))} if is_ours else None
