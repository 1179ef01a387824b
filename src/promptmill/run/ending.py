"""What a run notes in its state once it has reached its end, whether or not rows have failed."""

import logging
import uuid
from collections.abc import Iterable, Iterator
from dataclasses import replace

from promptmill.errors import UsageError

from .contents import NO_KEY, Contents, Maker, NewContents, key_of, read_keys, result_columns
from .continuing import Opened
from .history import History
from .row_store import RowStore
from .rows import RunRow
from .spec import OutputSpec, RunSpec
from .state import State
from .writing import Writer

log = logging.getLogger("promptmill")


def ask_about_a_missing_return(output: OutputSpec, *, replaces_rows: bool) -> None:
    """For a function that has dropped every row. Only with `--overwrite` may that take the place of good rows."""
    question = "function has dropped every row. Is a `return` missing?"
    if replaces_rows and not output.overwrite:
        raise UsageError(f"the {question} {output.output} is as it was, and --overwrite replaces it all the same")
    log.warning("The %s", question)


class Ending:
    """Pass the rows through `noting_keys`, call `note` once the output is written, and always `close`."""

    def __init__(self, spec: RunSpec, state: State, opened: Opened, history: History | None) -> None:
        self._spec, self._state, self._opened, self._history = spec, state, opened, history
        self._manifest, self._outputs, self._carried = opened.manifest, opened.outputs, opened.carried
        self._contents: NewContents | None = None

    def noting_keys(self, rows: Iterable[RunRow]) -> Iterator[RunRow]:
        """The same rows. A plain run's images are compared on the way."""
        self.close()
        if not self._state.folder:
            return iter(rows)
        self._contents = NewContents(self._state)
        return self._noting_keys(rows, self._contents)

    def question_dropped_rows(self, store: RowStore) -> None:
        """Call this before the output is replaced. A function that forgets to return drops every row."""
        if store.rows == store.failed and store.dropped > store.failed:
            replaces_rows = not self._opened.leaves_output and self._outputs.have_answers()
            ask_about_a_missing_return(self._spec.output, replaces_rows=replaces_rows)

    def count_rows(self, store: RowStore) -> tuple[int, int]:
        """How many rows are done and how many have failed, with those that the output had already."""
        failed = store.failed + self._manifest.written_failures
        return store.rows + self._manifest.written_rows - failed, failed

    def note(self, writer: Writer, store: RowStore, failed: int, makers: list[Maker]) -> None:
        """The answers of `--no-cache` go last, when nothing can make the run begin again."""
        spec, state, manifest = self._spec, self._state, self._manifest
        if self._opened.leaves_output:
            log.warning("%s has rows beyond this --limit, so it is left as it is.", spec.output.output)
        else:
            if self._history:
                self._history.note_progress()
            self._note_contents(writer, store, makers)
            self._note_in_the_manifest(writer, failed)
            self._outputs.tidy_notes()
            self._outputs.remove_leftovers()
            if state.carried:
                state.carried.discard()
        # A plain run keeps its id while its output stands, so that a retry finds the answers of the other rows.
        if not manifest.written and (spec.pipeline or not self._opened.leaves_output):
            manifest.run_id = uuid.uuid4().hex
        state.save(manifest)
        if spec.reuse.no_cache and state.passing_answers:
            state.passing_answers.discard()
        if not failed:
            state.remove_logs()

    def close(self) -> None:
        """Let go of the keys that were collected."""
        if self._contents:
            self._contents.close()

    def _noting_keys(self, rows: Iterable[RunRow], contents: NewContents) -> Iterator[RunRow]:
        history, earlier = self._history, self._carried.contents
        has_ids = self._spec.has_ids
        is_same_input = earlier and earlier.run == self._manifest.name and not self._manifest.is_update
        finished_keys = (key for _, key in read_keys(self._state)) if is_same_input else iter(())
        for row in rows:
            key = key_of(row, has_ids=has_ids)
            if history and history.images:
                finished_key = next(finished_keys, None)
                history.refuse_another_image(row, finished_key)
                if key == NO_KEY and finished_key:  # Its image can no longer be read.
                    key = finished_key
                    if self._carried.is_ready:
                        self._carried.keys_without_request[row.index] = key
            contents.add(row.index, key)
            yield row

    def _note_contents(self, writer: Writer, store: RowStore, makers: list[Maker]) -> None:
        # A writer that appends has begun before a function's columns were known.
        carried, layout = self._carried, replace(writer.layout, flat=store.layout.flat)
        if carried.count and carried.contents:
            makers = [*{*makers, *carried.contents.makers}] if self._spec.pipeline else makers
            rows = "1 row was" if carried.count == 1 else f"{carried.count:,} rows were"
            log.info("%s carried over from the output, as the answers are gone. --restart gives new ones.", rows)
        if self._contents and writer.rows:
            digests, (answer_keys, returned) = self._outputs.digests, result_columns(layout)
            contents = Contents(
                run=self._manifest.name,
                recipe=None if self._manifest.retry_options else carried.recipe,
                makers=makers,
                files={self._state.place_of(path): digests[name] for name, path in self._outputs.paths.items()},
                answer_keys=answer_keys,
                returned=returned,
            )
            self._contents.save(contents)

    def _note_in_the_manifest(self, writer: Writer, failed: int) -> None:
        manifest = self._manifest
        has_rows_without_answers = manifest.lacks_answers and bool(manifest.written or self._carried.count)
        manifest.lacks_answers = has_rows_without_answers or self._spec.reuse.no_cache
        if self._history and writer.rows:
            written = {name: rows for name, rows in writer.rows.items() if rows}
            manifest.written = {name: self._outputs.written_rows(name, rows) for name, rows in written.items()}
            manifest.written_keys, manifest.written_failures = writer.layout.flags, failed
        manifest.is_update = manifest.is_restart = manifest.seeds_by_position = manifest.old_seeds = False
        manifest.migrated_at = None
