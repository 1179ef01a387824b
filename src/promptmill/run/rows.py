"""From the input's rows to a run's. Each gets what its answers are kept under: a request's id, or its own identity."""

from collections.abc import Callable, Container, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgpack

from promptmill import data
from promptmill.client.cache.answer_cache import AnswerCache
from promptmill.client.cache.keys import AnswerId, OldPlace, content_of
from promptmill.client.cache.old_keys import old_digest
from promptmill.data.cells import RowError, is_unset
from promptmill.data.earlier_output import EarlierOutput
from promptmill.data.plain import pack_plain, plain
from promptmill.data.prompts.column_paths import find_path
from promptmill.data.read.table import Cells
from promptmill.data.strict_json import as_text
from promptmill.errors import UsageError
from promptmill.protocol.bodies import unpack
from promptmill.protocol.rows import Row
from promptmill.repeats import Repeats, digest_of

from .output_rows import OutputRow
from .spec import RunSpec
from .state import Manifest


@dataclass(slots=True)
class RunRow:
    """A function gets `cells`, and any other row has a `request`. With `error`, the row cannot be run."""

    index: int
    where: str
    start: OutputRow  # what its output rows have before any answer: `index`, `input` and the files' names
    size_bytes: int = 0
    error: dict[str, str] | None = None
    group: int = 0  # The rows of a lower group start first, so that a folder's files finish one after another.

    cells: Cells | None = None
    identity: bytes = b""
    old_place: OldPlace | None = None  # with the identity that release 0.2 gave it
    # With these, a seeded function's call can get the id of a template's row. `functions/call_ids.py` says when.
    texts: dict[str, bool] | None = None  # its cells' texts, each with whether only equal rows have had it before
    equal_rows_before: int = 0
    counted_in: bytes = b""  # its file's name, if equal rows are counted within each file

    given: data.InputRow | None = None  # from which a later turn's request is made, or a retry's
    request: Row | None = None
    answer_id: AnswerId | None = None
    output_keys: list[str] | None = None  # the optional keys that its output row has, even if it fails


class RunRows:
    """Iterating blocks. Making one checks the ids of an input that can be read twice.

    Equal rows are told apart by how many came before. Those of other shards count too, or else two shards would draw
    the same samples. From a folder to a folder, a row is counted within its file, whose name is part of its id.

    `noted_id` gives the id that a row had in an earlier try, if no request can be made of it now.
    """

    def __init__(self, spec: RunSpec, scratch: Path | None = None, *, checks_ids_first: bool = True) -> None:
        self._spec, self._scratch, source, pipeline = spec, scratch, spec.source, spec.pipeline
        self._shard = source.read_options.shard
        self._finds_old_answers = self._has_old_seeds = self._counted_in_shard = False
        self.noted_id: Callable[[RunRow], AnswerId | None] = lambda row: None
        columns = source.all_columns
        self._id = find_path(pipeline.id, columns, "--id") if pipeline and pipeline.id and columns else None
        self._earlier = source.earlier_output if pipeline else EarlierOutput()
        self.columns = tuple(name for name in source.columns if name not in self._earlier.left_out)
        # Only a program's own rows, and a table's types, may be what no output can hold.
        self._is_plain = bool(source.files) and not source.read_options.typed
        self._earlier_maps = pipeline.earlier_maps if pipeline else None
        self._names_sources = spec.names_sources
        self._usual_keys = spec.request.output_keys(spec.request.params_of(None), source)
        self._left_out: set[str] = set()
        self._watches_models = source.is_openai_batch and spec.pool.model is not None
        self._ids_are_checked = not self._id or (checks_ids_first and source.can_read_again)
        if self._id and self._ids_are_checked:
            for _ in self._refusing_repeats(iter(source)):
                pass

    def go_on_from(self, manifest: Manifest, cache: AnswerCache) -> None:
        """Also give the rows the ids of release 0.2, if that began the run or has kept any of the answers."""
        self._has_old_seeds, self._counted_in_shard = manifest.old_seeds, manifest.counts_in_shard
        self._finds_old_answers = manifest.old_seeds or cache.has_old_keys()

    def __iter__(self) -> Iterator[RunRow]:
        spec, rows, repeats = self._spec, self._input_rows(), Repeats(self._scratch)
        for row in rows if self._ids_are_checked else self._refusing_repeats(rows):
            prepared = self._prepared(row, repeats)
            if not self._is_own(prepared):
                continue
            if self._earlier_maps and prepared.answer_id:
                prepared.answer_id = self._earlier_maps.in_next_round(spec.pool.model, prepared.answer_id)
            yield prepared

    def beside_their_inputs(self) -> Iterator[tuple[data.InputRow, RunRow]]:
        """Every row of a file that can be read twice, and that no option picks rows from."""
        repeats = Repeats(self._scratch)
        return ((row, self._prepared(row, repeats)) for row in self._spec.source)

    def only(self, positions: Container[int]) -> Iterator[RunRow]:
        """The rows that have these positions in the input."""
        repeats = Repeats(self._scratch)
        return (self._prepared(row, repeats) for row in self._spec.source if row.index in positions)

    def _input_rows(self) -> Iterator[data.InputRow]:
        """The run's own rows, among the others that count for their ids."""
        return self._spec.source.rows(self._counted_shard)

    @property
    def _counted_shard(self) -> tuple[int, int] | None:
        """Where nothing is sampled, equal rows may as well have one answer, so other shards' rows need not be read."""
        may_sample = self._spec.has_function or self._spec.request.task == "generate"
        return None if may_sample else self._shard

    def _is_own(self, row: RunRow) -> bool:
        shard, shards = self._shard or (0, 1)
        return row.index % shards == shard

    def _prepared(self, row: data.InputRow, repeats: Repeats) -> RunRow:
        cells, earlier_error = self._earlier.own_cells(row.cells, row.index), self._earlier.error_in(row.cells)
        values = cells if self._is_plain else self._plain_cells(cells)
        shown = values if row.input is row.cells else {name: values[name] for name in row.input if name in values}
        start = {"index": row.index, "input": shown, "output_file": self._spec.output_names.get(row.source, "")}
        if self._names_sources:
            start["source"] = as_text(row.source)  # A file's name need not be valid UTF-8.
        prepared = RunRow(row.index, as_text(row.where), start, error=earlier_error)
        prepared.counted_in = self._spec.counted_names.get(row.source, "").encode()
        if self._id and not (earlier_error or row.error) and is_unset(self._id.of(values)):
            prepared.error = {"code": "invalid_request", "message": f"{row.where}: the row has no {self._id.name!r}"}
        if prepared.error:
            return prepared
        if not self._spec.has_function:
            self._add_request(prepared, row, repeats)
        elif row.error:
            prepared.error = {"code": "invalid_request", "message": row.error}
        else:
            prepared.cells = row.cells_for_function(cells)
            self._add_identity(prepared, row, values, repeats)
        return prepared

    def _add_identity(self, prepared: RunRow, row: data.InputRow, values: Cells, repeats: Repeats) -> None:
        ignored = self._spec.source.label_columns.union(self._earlier.outside_identity(row.cells))
        # An empty cell is left out, since one format has it where another has none.
        own = {name: value for name, value in values.items() if value is not None and name not in ignored}
        packed = pack_plain(sorted(own.items()))
        prepared.size_bytes, counted_in = len(packed), prepared.counted_in
        if self._id:
            digest = _digest_of_id(self._id.of(values))
            prepared.identity = digest + counted_in
            if self._finds_old_answers:
                prepared.old_place = OldPlace(0, digest, gives_the_seed=self._has_old_seeds)
            return
        digest = digest_of(packed)
        prepared.equal_rows_before = earlier = repeats.count(digest + counted_in)
        prepared.identity = b"%b%d/%b" % (digest, earlier, counted_in)
        if self._finds_old_answers and (old := self._old_place(row, digest, repeats)):
            prepared.old_place = old._replace(row=digest + b"%d" % old.earlier)
        if self._spec.request.seed is not None:
            digests = {text: digest_of(pack_plain([text, counted_in])) for text in texts_in(own) if text}
            prepared.texts = {text: repeats.count(each) == earlier for text, each in digests.items()}

    def _add_request(self, prepared: RunRow, row: data.InputRow, repeats: Repeats) -> None:
        spec, source = self._spec.request, self._spec.source
        prepared.given, prepared.request = row, spec.encode(row, source)
        prepared.size_bytes = sum(map(_size_of, row.cells.values()))
        prepared.output_keys = spec.output_keys(spec.params_of(row), source) if row.params else self._usual_keys
        if spec.task == "score" and "documents" in (row.prompt or ()):  # It may be a first list, far down the file.
            prepared.output_keys = ["scores", "ranks"]
        if prepared.request.outcome is not None:
            code, message = unpack(prepared.request.body)["error"]
            prepared.error = {"code": code, "message": f"{prepared.where}: {message}"}
            prepared.answer_id = self.noted_id(prepared)
            if prepared.answer_id:  # It still counts, so that the equal rows after it keep their ids.
                repeats.count(prepared.answer_id.content.digest + prepared.counted_in)
            return
        content = content_of(prepared.request)
        old = self._old_place(row, old_digest(prepared.request), repeats) if self._finds_old_answers else None
        earlier = repeats.count(content.digest + prepared.counted_in)
        prepared.answer_id = AnswerId(content, earlier, prepared.counted_in, old=old)
        if self._watches_models and row.prompt:
            self._note_other_model(row.where, row.prompt["body"].get("model"))

    def _old_place(self, row: data.InputRow, digest: bytes, repeats: Repeats) -> OldPlace | None:
        """Release 0.2 counted over all the files, and only the rows of its own shard."""
        shard, shards = self._shard or (0, 1)
        if self._counted_in_shard and row.index % shards != shard:
            return None
        return OldPlace(repeats.count(digest + b"/old"), gives_the_seed=self._has_old_seeds)

    def _note_other_model(self, where: str, named: object) -> None:
        if named not in (None, model := self._spec.pool.model):
            self._watches_models = False
            self._spec.source.notes.append(f"{where} names the model {named!r}; all lines run on {model}")

    def _plain_cells(self, cells: Cells) -> Cells:
        values = {}
        for name, value in cells.items():
            try:
                values[name] = plain(value)
            except RowError as error:
                if name not in self._left_out:
                    self._left_out.add(name)
                    self._spec.source.notes.append(f"column {name!r} is left empty in the output, since {error}")
        return values

    def _refusing_repeats(self, rows: Iterator[data.InputRow]) -> Iterator[data.InputRow]:
        """From a folder to a folder, each file may have the same ids as another."""
        assert self._id
        repeats = Repeats(self._scratch)
        for row in rows:
            value = self._id.of(self._plain_cells({self._id.column: row.cells.get(self._id.column)}))
            file = self._spec.counted_names.get(row.source, "")
            if not is_unset(value) and (first := repeats.earlier_place(f"{file}\0{value}", row.where)):
                raise UsageError(
                    f"{first} and {row.where} have the same {self._id.name!r}, {str(value)[:200]!r}; ids must differ"
                )
            yield row


def facts_of(row: RunRow) -> bytes:
    """The row's cells and not its prompt, which also depends on image files and on this release."""
    assert row.given
    facts = row.start["output_file"] or None, sorted(row.given.cells.items())
    packed: bytes = msgpack.packb(facts, default=str, unicode_errors="surrogatepass")
    return packed


def texts_in(value: Any) -> Iterator[str]:
    """Every string in a cell or a prompt, however deeply it is nested."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for each in value.values() if isinstance(value, Mapping) else value:
            yield from texts_in(each)


def _size_of(cell: Any) -> int:
    """About how much memory a cell takes."""
    if isinstance(cell, str | bytes):
        return len(cell)
    return len(repr(cell)) if isinstance(cell, list | dict) else 0


def _digest_of_id(value: Any) -> bytes:
    """As text, so that an id is the same in CSV, where 7 is "7"."""
    return digest_of(pack_plain(["id", str(value)]))
