"""The input of a run: its files, checked before a model loads, then streamed as rows under one index."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

from promptmill.data.arrow_columns import ArrowColumns
from promptmill.data.cells import RowError
from promptmill.data.columns import LIKELY_COLUMNS, PROMPT_COLUMNS, find, fold
from promptmill.data.earlier_output import EarlierOutput, has_state_folder, numbering_of
from promptmill.data.prompts.advice import WrongFormError, refuse_unused_images
from promptmill.data.prompts.batch_lines import DuplicateIds, batch_request, is_batch_line
from promptmill.data.prompts.column_paths import root_of
from promptmill.data.prompts.maker import Prompt, PromptMaker
from promptmill.data.prompts.notices import Notices
from promptmill.data.prompts.prompt_options import PromptOptions
from promptmill.data.prompts.row_params import RowParams
from promptmill.data.prompts.template import Template, Templates, names_in
from promptmill.data.read.damage import DamagedFileError
from promptmill.data.read.formats import open_table
from promptmill.data.read.memory import labels_of, source_of
from promptmill.data.read.paths import resolve
from promptmill.data.read.read_options import ReadOptions
from promptmill.data.read.source import Source, size_chars
from promptmill.data.read.table import BatchStart, Cells, NumberedCells, RefusedLine, Table
from promptmill.data.storage import can_reopen
from promptmill.errors import UsageError
from promptmill.padding import unpadded, without_nulls

_FILES_DESCRIBED = 3
# The first rows of a few files are held if they are small. The others are read again, to bound the memory.
_HEADS_HELD = 8
_HELD_CHARS = 2**20
_PASSED_TO_CALLS = {"tools": unpadded, "chat_template_kwargs": unpadded, "sampling_params": without_nulls}


@dataclass(slots=True)
class InputRow:
    index: int
    source: str
    line: int
    cells: Cells
    input: Cells  # those of them that go to the output
    prompt: Prompt | None
    params: dict[str, Any]
    error: str | None = None
    place: str = "line"  # what `line` counts, after the file's name if there are several
    later_turns: Sequence[str] = ()  # what the user says after each answer, with `--turns-column`
    is_padded: bool = False  # its objects have other rows' keys as nulls
    refused_text: str = ""  # of a line that gave no cells

    def cells_for_function(self, cells: Cells) -> Cells:
        """A copy of these cells of the row. Those that are made to be passed to a call are as JSON Lines gives them."""
        cleaners = _PASSED_TO_CALLS if self.is_padded else {}
        return cells | {name: clean(cells[name]) for name, clean in cleaners.items() if name in cells}

    @property
    def where(self) -> str:
        return f"{self.place} {self.line}"


@dataclass(frozen=True)
class _Plan:
    """How one file's records become rows."""

    source: Source
    place: str
    make_prompt: Callable[[Cells], Prompt]
    make_params: Callable[[Cells], dict[str, Any]]
    binary_columns: frozenset[str] = frozenset()
    is_padded: bool = False
    maker: PromptMaker | None = None  # batch lines have none


class Input:
    """Rows from files. Making one raises `UsageError` for whatever is missing or ambiguous.

    A folder or a glob leaves out `output`, so that a second run does not read the first one's results.
    """

    _columns_elsewhere: Sequence[str] | None = None

    def __init__(
        self, paths: Sequence[str], read: ReadOptions, prompt: PromptOptions, output: str | None = None
    ) -> None:
        notes: list[str] = []
        wanted = _header_names(prompt)
        sources = [
            Source(name, partial(open_table, name, read, wanted), can_reopen(name))
            for name in resolve(paths, output, notes)
        ]
        self._prepare(sources, read, prompt, notes)

    @classmethod
    def of_one_among_many(cls, name: str, read: ReadOptions, prompt: PromptOptions, columns: Sequence[str]) -> Self:
        """Of a file that is read apart from its fellows. The options may also name `columns`, which those have."""
        self = cls.__new__(cls)
        self._columns_elsewhere = columns
        self._prepare([Source(name, partial(open_table, name, read, _header_names(prompt)), True)], read, prompt, [])
        return self

    @classmethod
    def of_no_files(cls, read: ReadOptions, prompt: PromptOptions, notes: list[str]) -> Self:
        """It only holds the options, for files that are opened one by one."""
        self = cls.__new__(cls)
        self._prepare([], read, prompt, [])
        self.notes = notes
        return self

    @classmethod
    def of_prompts(cls, texts: Sequence[str], read: ReadOptions, prompt: PromptOptions) -> Self:
        records: list[NumberedCells] = [(number, {"prompt": text}) for number, text in enumerate(texts, 1)]
        source = Source("--prompt", lambda: nullcontext(Table("", iter(records), unit="prompt")), True)
        self = cls.__new__(cls)
        self._prepare([source], read, prompt, [])
        self.files = []
        # There is no file, so how it was read goes unsaid.
        self.notes[:] = [note for note in self.notes if not note.startswith(f"{source.label}: read as")]
        return self

    @classmethod
    def of_rows(cls, rows: Any, read: ReadOptions, prompt: PromptOptions, *, is_result: bool = False) -> Self:
        """Of a table or an iterable that a program has. `is_result` says that an earlier `map` returned it."""
        self = cls.__new__(cls)
        self._prepare([source_of(rows, typed=read.typed)], read, prompt, [], is_result=is_result)
        self.files, self.labels = [], labels_of(rows)
        return self

    @property
    def can_read_again(self) -> bool:
        """False for a pipe or an iterator."""
        return all(plan.source.can_reopen for plan in self._plans)

    def make_rereadable(self) -> None:
        """From now on, what a pipe gives is copied to the disk, so that the input can be read more than once."""
        for plan in self._plans:
            plan.source.make_rereadable()

    def __iter__(self) -> Iterator[InputRow]:
        return self.rows(self.read_options.shard)

    def rows(
        self, only_shard: tuple[int, int] | None, is_wanted: Callable[[str, Cells], bool] | None = None
    ) -> Iterator[InputRow]:
        """The rows of this shard, or of all. `is_wanted` sees a row's file and cells before its prompt is made."""
        limit, (shard, shards) = self.read_options.limit, only_shard or (0, 1)
        repeats = DuplicateIds(self.notes) if self.is_openai_batch else None
        index, has_turns = -1, self.prompt_options.turns_column is not None
        for plan in self._plans if limit != 0 else []:
            name, place = plan.source.name, plan.place
            make_prompt, make_params = plan.make_prompt, plan.make_params
            is_trimmed = self._keep is not None or plan.binary_columns
            with plan.source.records() as records:
                for line, cells in records:
                    index += 1
                    if type(cells) is BatchStart:
                        cells = self._without_batch(index, cells)
                    if index % shards != shard:  # noqa: SIM114
                        pass
                    elif is_wanted and not is_wanted(name, {} if isinstance(cells, str) else cells):
                        pass
                    elif isinstance(cells, str):
                        row = InputRow(index, name, line, {}, {}, None, {}, f"{place} {line}: {cells}", place)
                        row.refused_text = cells.text if isinstance(cells, RefusedLine) else ""
                        yield row
                    else:
                        kept = self._trimmed(cells, plan) if is_trimmed else cells
                        if repeats:
                            repeats.see(cells.get("custom_id"), f"{place} {line}")
                        try:
                            prompt, params, fault = make_prompt(cells), make_params(cells), None
                        except RowError as error:
                            prompt, params, fault = None, {}, f"{place} {line}: {error}"
                        later: Sequence[str] = ()
                        if prompt and plan.maker:
                            self._notices.see_row(cells, prompt, plan.maker, plan.source.label)
                            later = plan.maker.turns(cells)[1:] if has_turns else ()
                        yield InputRow(
                            index, name, line, cells, kept, prompt, params, fault, place, later, plan.is_padded
                        )
                    if index + 1 == limit:
                        return

    def gist(self, file: str, cells: Cells) -> str:
        """A text that rows with equal prompts share, and that is quicker to make than a prompt."""
        maker = self._makers[file]
        try:
            if maker:
                return str(maker.gist(cells))
            body = batch_request(cells)["body"]
        except RowError:
            return ""
        return str([body.get(name) for name in ("messages", "prompt", "input", "query")])

    def _without_batch(self, index: int, cells: BatchStart) -> Cells:
        if self.arrow_columns:
            self.arrow_columns.add(index, cells.batch)
        return dict(cells)

    def _trimmed(self, cells: Cells, plan: _Plan) -> Cells:
        names = cells if self._keep is None else self._keep
        return {name: cells[name] for name in names if name in cells and name not in plan.binary_columns}

    def _prepare(
        self,
        sources: list[Source],
        read: ReadOptions,
        options: PromptOptions,
        notes: list[str],
        *,
        is_result: bool | None = None,
    ) -> None:
        self.labels: Any = None  # a pandas index, with a label for each row
        self.files = [source.name for source in sources]
        self.notes = notes
        self.has_raw_text = self.has_document_lists = False
        self.read_options, self.prompt_options = read, options
        previews, damaged = _previews(sources)
        seen = list(dict.fromkeys(name for preview in previews for name in preview.table.columns))
        self.is_openai_batch = _is_batch(previews, options)
        # Over the columns of all the files, so that a file which lacks one is refused and not sent "{name}".
        nameable = list(dict.fromkeys([*seen, *(self._columns_elsewhere or ())])) if seen else []
        self._templates = _templates(options, nameable)
        notes += [note for template in self._templates if template for note in template.notes]
        self._notices = Notices(options, notes)
        self._keep: list[str] | None = None
        if self.is_openai_batch:
            self._keep = ["custom_id"]
        elif options.keep_columns is not None and seen:
            self._keep = [find(name, nameable, "--keep-columns") for name in options.keep_columns]
        binary = {name for preview in previews for name in preview.table.binary_columns}
        kept = seen if self._keep is None else self._keep
        self.columns = [name for name in kept if name not in binary]
        self.all_columns = seen
        self.label_columns = {name for preview in previews for name in preview.table.label_columns}
        self.arrow_columns = _arrow_columns(previews, kept, binary, read)
        is_known = all(map(has_state_folder, self.files)) if is_result is None else is_result
        self.earlier_output = EarlierOutput(seen, previews[0].numbering if previews else (), is_known=is_known)
        self._said: Counter[str] = Counter()
        plans = {preview.source: self._plan(preview) for preview in previews}
        plans |= {source: _Plan(source, f"{source.label}: row", _nothing, _nothing) for source in damaged}
        self._plans = [plans[source] for source in sources if source in plans]
        self._makers = {plan.source.name: plan.maker for plan in self._plans}
        for source in plans if len(sources) > 1 else ():
            source.fail_alone(notes, damaged.get(source))
        notes += [
            f"{count - _FILES_DESCRIBED} more files: {note}"
            for note, count in self._said.items()
            if count > _FILES_DESCRIBED
        ]
        if options.makes_prompts:
            self._notices.see_options(seen)
        if not previews:
            is_one_of_many = self._columns_elsewhere is not None
            notes.append(f"{sources[0].label if is_one_of_many else 'the input'} has no rows")

    def _plan(self, preview: "_Preview") -> _Plan:
        source, table, options = preview.source, preview.table, self.prompt_options
        make_prompt: Callable[[Cells], Prompt] = batch_request
        make_params: Callable[[Cells], dict[str, Any]] = _nothing
        maker: PromptMaker | None = None
        head: list[Cells] = []
        if not options.makes_prompts:
            make_prompt, notes = _nothing, [f"read as {table.kind}"]
        elif self.is_openai_batch:
            notes = [f"read as {table.kind}; the lines are OpenAI batch requests"]
            if table.pads_with_null:
                make_prompt = _unpadded_batch_request
        else:
            head = preview.head or _usable(source.preview()[1])
            with source.named_errors():
                maker = PromptMaker(options, self._templates, source.name, table, head)
                params = RowParams(options, table.columns)
            make_prompt, make_params = maker.make, params.of
            notes = [f"read as {table.kind}; {maker.describe(table.columns)}", *params.notes()]
        for note in notes + table.notes:
            self._said[note] += 1
            if self._said[note] <= _FILES_DESCRIBED:
                self.notes.append(f"{source.label}: {note}")
        if maker:
            with source.named_errors():
                self._see_head(head, maker, source)
        has_fellows = len(self.files) > 1 or self._columns_elsewhere is not None
        place = f"{source.label}: {table.unit}" if has_fellows else table.unit
        return _Plan(source, place, make_prompt, make_params, table.binary_columns, table.pads_with_null, maker)

    def _see_head(self, head: list[Cells], maker: PromptMaker, source: Source) -> None:
        """Give the notices and the errors that a file's first rows call for now, before a model loads."""
        options, misfits = self.prompt_options, []
        self.has_document_lists |= maker.has_document_lists
        if options.task == "generate" and options.image_column is None and not options.no_images:
            refuse_unused_images(head, maker.columns)
        for cells in head:
            try:
                prompt = maker.make(cells, with_images=False)
            except WrongFormError as error:
                misfits.append(error)
            except RowError:
                pass
            else:
                self.has_raw_text = self.has_raw_text or "prompt" in prompt
                self._notices.see_row(cells, prompt, maker, source.label)
        if head and len(misfits) == len(head):
            raise UsageError(f"none of its first rows gives a prompt: {misfits[0]}")


@dataclass(frozen=True)
class _Preview:
    """A file's first rows, without the bad ones."""

    source: Source
    table: Table
    has_rows: bool
    is_batch: bool
    head: list[Cells]  # empty unless it is held
    numbering: list[Cells]  # of each of those rows, the cells that one of our own outputs would have added

    @classmethod
    def of(cls, source: Source, *, hold: bool) -> Self:
        table, records = source.preview()
        head = _usable(records)
        if records and not head:
            number, fault = records[0]
            advice = "" if table.kind == "rows" else ". For another format, give --format"
            raise DamagedFileError(
                f"{source.label}: read as {table.kind}, none of its first rows can be used "
                f"({table.unit} {number}: {fault or 'empty'}){advice}"
            )
        is_batch = 2 * sum(map(is_batch_line, head)) >= len(head)
        is_held = not source.can_reopen or (hold and sum(map(size_chars, head)) <= _HELD_CHARS)
        return cls(source, table, bool(head), is_batch, head if is_held else [], [*map(numbering_of, head)])


def _previews(sources: list[Source]) -> tuple[list[_Preview], dict[Source, DamagedFileError]]:
    """Of the files that have rows, and the errors of the damaged ones. If there are only those, the first is raised."""
    previews, damaged = [], {}
    for number, source in enumerate(sources):
        try:
            previews.append(_Preview.of(source, hold=number < _HEADS_HELD))
        except DamagedFileError as error:
            # Its traceback would hold on to the file's buffers.
            damaged[source] = DamagedFileError(error.message)
    previews = [preview for preview in previews if preview.has_rows]
    if damaged and not previews:
        raise next(iter(damaged.values()))
    return previews, damaged


def _arrow_columns(
    previews: list[_Preview], kept: list[str], binary: set[str], read: ReadOptions
) -> ArrowColumns | None:
    """A column keeps its type if it has the same one in every file."""
    tables = [preview.table for preview in previews]
    first = tables[0].arrow_types if tables and read.keeps_types else {}
    types = {name: kind for name, kind in first.items() if all(kind == each.arrow_types.get(name) for each in tables)}
    if not types:
        return None
    return ArrowColumns(kept, types, binary, read.shard, is_in_memory=previews[0].source.is_in_memory)


def _usable(records: list[NumberedCells]) -> list[Cells]:
    return [cells for _, cells in records if isinstance(cells, dict) and cells]


def _header_names(options: PromptOptions) -> set[str]:
    """The names by which a table's header is told from a title above it."""
    paths = [
        path
        for path in (options.prompt_column, options.image_column, options.system_column, options.choices_column)
        if path
    ]
    named = {*paths, *map(root_of, paths), *names_in(options.template or ""), *names_in(options.system_template or "")}
    usual = ("query", "document", "documents") if options.task == "score" else (*PROMPT_COLUMNS, *LIKELY_COLUMNS)
    is_told = options.prompt_column is not None or options.template is not None
    return {fold(name) for name in (named if is_told else named.union(usual))} - {""}


def _is_batch(previews: list[_Preview], options: PromptOptions) -> bool:
    if options.prompt_column is not None or options.template is not None or not options.makes_prompts:
        return False
    kinds = {preview.is_batch: preview.source.label for preview in previews}
    if len(kinds) > 1:
        raise UsageError(f"{kinds[True]} has OpenAI batch lines and {kinds[False]} has not; run them apart")
    if True in kinds and options.chat_options:
        raise UsageError(f"OpenAI batch lines are whole requests; leave out {' and '.join(options.chat_options)}")
    return True in kinds


def _templates(options: PromptOptions, columns: Sequence[str]) -> Templates:
    def template(source: str | None, makes: str) -> Template | None:
        return Template(source, columns, makes) if source is not None and columns else None

    return Templates(template(options.template, "prompt"), template(options.system_template, "system message"))


def _unpadded_batch_request(cells: Cells) -> Prompt:
    return batch_request(unpadded(cells))


def _nothing(_: Cells) -> dict[str, Any]:
    return {}
