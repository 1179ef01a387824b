"""Where the answers are gone, an unchanged output is the only copy of its rows, and they are carried over from it.

A plain run that only adds rows needs none of this, since its writer copies the first rows as they are. Any other run
puts the output's rows into a folder of their own before the output changes, and finds them there by their keys.
"""

import asyncio
import json
import logging
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, suppress
from itertools import islice
from typing import Any

from promptmill import data
from promptmill.client.cache.answer_cache import ROW_NOTE, AnswerCache
from promptmill.client.cache.answer_file import CacheEntry
from promptmill.data.plain import pack_plain, unpack_plain
from promptmill.data.write.paths import output_format
from promptmill.data.write.reading_back import index_of, output_digest, read_output
from promptmill.errors import UsageError
from promptmill.protocol import limits
from promptmill.protocol.bodies import Answer
from promptmill.protocol.rows import OK
from promptmill.repeats import digest_of
from promptmill.scratch_db import failing_as_state_error, scratch_db

from .contents import NO_KEY, Contents, key_of, read_contents, read_keys, recipe_of
from .left_out_rows import set_aside
from .models import RunModels
from .output_files import OutputFiles
from .output_rows import OutputRow
from .row_store import RowStore
from .rows import RunRow
from .spec import RunSpec
from .state import Manifest, State

log = logging.getLogger("promptmill")

_TEXT_KEYS = ("text", "reasoning", "finish_reason", "choice")  # In CSV and Parquet, any other text is JSON.
_BATCH_ROWS = 256


class CarriedRows:
    """Call `refuse_losses` before the state changes, and `prepare` before the first row."""

    def __init__(self, spec: RunSpec, state: State, outputs: OutputFiles) -> None:
        self._spec, self._state, self._outputs = spec, state, outputs
        self.recipe = recipe_of(spec) if state.folder and outputs.paths else None
        self.contents = None if spec.reuse.restart else read_contents(state)  # of the output that was last finished
        self._cache = AnswerCache(state.carried)
        self._has_ids = spec.has_ids
        self._is_needed = self._is_same_run = self._would_lose = self.is_ready = False
        self._has_same_recipe = bool(self.contents and self.recipe and self.contents.recipe == self.recipe)
        self._prefix = b""  # of the keys in the folder, which may also have rows of an earlier output
        self.keys_without_request: dict[int, bytes] = {}  # by index, of rows whose image can no longer be read
        self.count = 0  # of the input's rows that were carried over

    def refuse_losses(self, earlier: Manifest, manifest: Manifest, *, will_replace: bool) -> None:
        """Raises a UsageError if the run would replace rows that it can neither make again nor carry over."""
        contents, outputs = self.contents, self._outputs
        if not manifest.lacks_answers or manifest.written:
            return
        described = set(contents.files.values()) if contents else set()
        is_from_earlier_release = earlier.migrated_at is not None and earlier.options is None
        known = {name for name in outputs.own if outputs.digests.get(name) in described}
        unknown = {name for name in outputs.own.keys() - known if name in earlier.written or is_from_earlier_release}
        # A function under --no-cache is meant to run afresh after each edit.
        is_allowed = self._spec.output.overwrite or (self._spec.pipeline is not None and self._spec.reuse.no_cache)
        self._would_lose = will_replace and not is_allowed and bool(known or unknown) and outputs.have_answers()
        self._is_needed = self._has_same_recipe or self._was_written_by(manifest)
        if unknown:
            self._refuse("this run cannot tell which rows they are for")
        if not self._is_needed:
            self._refuse("the function or the options have changed")

    async def prepare(self, manifest: Manifest, models: RunModels, rows: Iterable[RunRow]) -> None:
        """Call this on the connection's loop. A plain run that goes on has compared its model by then."""
        contents, self._is_same_run = self.contents, self._was_written_by(manifest)
        if not (contents and self._is_needed):
            return
        if not self._is_same_run:
            is_same_model = self._spec.reuse.allow_mixed or await models.are_still(contents.makers)
            if not (self._has_same_recipe and is_same_model):
                self._refuse("the model has changed")
                return
        self._prefix = digest_of(contents.model_dump_json().encode())
        await asyncio.to_thread(self._take_from_the_output, contents)
        if self._would_lose:
            await asyncio.to_thread(self._set_aside_all_but, rows)
        self.is_ready = True

    def answers_for(self, rows: Sequence[RunRow]) -> dict[int, Answer]:
        """For a plain run, by the rows' indices. A failed row comes too, so that a retry knows it."""
        answers = {}
        for row, records in zip(rows, self._find(rows), strict=True):
            if records and (self._is_same_run or not error_of(records[0])):
                error = error_of(records[0])
                answers[row.index] = Answer(columns=records[0], error=error) if error else Answer(columns=records[0])
        self.count += len(answers)
        return answers

    def others(self, rows: Iterable[RunRow], store: RowStore) -> Iterator[RunRow]:
        """For a pipeline: the rows that must run. Those that are carried over go straight to the store."""
        remaining = iter(rows)
        self.count = 0  # The rows may be run a second time.
        while batch := list(islice(remaining, _BATCH_ROWS)):
            for row, records in zip(batch, self._find(batch), strict=True):
                if records is None or any(map(error_of, records)):
                    yield row
                else:
                    self.count += 1
                    store.add_results(row.start, records)

    def _was_written_by(self, manifest: Manifest) -> bool:
        """Whether this plain run wrote the output itself. A pipeline stays one run through any change."""
        return bool(self.contents and not self._spec.pipeline and self.contents.run == manifest.name)

    def _find(self, rows: Sequence[RunRow]) -> list[list[OutputRow] | None]:
        keys = [self.keys_without_request.pop(row.index, b"") or key_of(row, has_ids=self._has_ids) for row in rows]
        found = self._cache.find([(digest_of(self._prefix + key), [ROW_NOTE]) for key in keys])
        return [unpack_plain(entry.body) if entry else None for entry in found]

    def _refuse(self, reason: str) -> None:
        if self._would_lose:
            raise UsageError(
                f"{self._spec.output.output} may be the only copy of its rows, since {self._state.folder} no longer "
                f"has all their answers, and {reason}. Give another output to keep it, or --overwrite to replace it"
            )

    def _take_from_the_output(self, contents: Contents) -> None:
        """A file that has been written again since is left out. A try that did so has taken its rows before."""
        paths = self._unchanged_files(contents)
        schema = "create table rows (position, record); create index by_position on rows (position)"
        with failing_as_state_error(), closing(scratch_db(schema, self._state.folder)) as db:
            for path in paths:
                for row in read_output(path):
                    record = without_input(row, contents.answer_keys, contents.returned, output_format(path))
                    db.execute("insert into rows values (?, ?)", (index_of(row), pack_plain(record)))

            def entries() -> Iterator[CacheEntry]:
                for index, key in read_keys(self._state):
                    found = db.execute("select record from rows where position = ? order by rowid", (index,))
                    records = [unpack_plain(record) for (record,) in found]
                    # A row that gave no output row was dropped by its function, unless its file is missing.
                    if key != NO_KEY and (records or len(paths) == len(contents.files)):
                        yield CacheEntry(digest_of(self._prefix + key), ROW_NOTE, OK, pack_plain(records))

            for batch in limits.batches(entries(), lambda entry: len(entry.body)):
                self._cache.add(batch)

    def _set_aside_all_but(self, rows: Iterable[RunRow]) -> None:
        """This reads the input once more, since a file that is appended to changes before the last row is read."""
        assert self.contents
        self._spec.source.make_rereadable()
        outputs, described = self._outputs, self.contents.files.values()
        paths = [outputs.paths[name] for name, digest in outputs.digests.items() if digest in described]
        old_rows = (row for path in paths for row in read_output(path) if not error_of(row))
        set_aside(self._state, old_rows, (key_of(row, has_ids=self._has_ids) for row in rows))

    def _unchanged_files(self, contents: Contents) -> list[str]:
        """Each is where it was written, which may have been under another -o, or else it is this run's output."""
        ours = {digest: self._outputs.paths[name] for name, digest in self._outputs.digests.items()}
        paths = []
        for place, digest in contents.files.items():
            path = self._state.path_at(place)
            if digest in ours:
                paths.append(ours[digest])
            elif data.output_signature(path) and output_digest(path) == digest:
                paths.append(path)
        return paths


def without_input(row: OutputRow, answer_keys: list[str], returned: list[str] | None, format: str) -> OutputRow:
    """What the row's answer or its function gave it, in the form that it had before it was written."""
    if returned is not None:
        renamed = {"index": "result.index", "error": "result.error"}
        columns = {name: renamed.get(name, name) for name in returned}
        cells = {name: row[column] for name, column in columns.items() if column in row}
        return {"returned": cells, "error": row["error"]}
    record = {key: row.get(key) for key in answer_keys if key != "parsed"}
    if format != "jsonl":
        record = {key: value if key in _TEXT_KEYS else _from_json(value) for key, value in record.items()}
    if "parsed" in answer_keys:  # A flat row has its fields in place of it.
        record["parsed"] = None
        with suppress(ValueError, RecursionError):
            record["parsed"] = json.loads(record["text"] or "")
    return record


def _from_json(value: Any) -> Any:
    return json.loads(value) if isinstance(value, str) else value


def error_of(record: OutputRow) -> tuple[str, str] | None:
    """The code and the message of an output row that has failed."""
    if error := record.get("error"):
        return error["code"], error["message"]
    is_refused = record.get("response") and record["response"]["status_code"] >= 400
    return ("invalid_request", "") if is_refused else None
