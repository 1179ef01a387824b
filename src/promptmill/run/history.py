"""What ties a plain run to its earlier tries: the same input."""

import hashlib
import threading
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice

from promptmill.client.cache.answer_cache import outcome_of
from promptmill.client.cache.answer_file import CacheEntry
from promptmill.errors import UsageError
from promptmill.protocol import limits
from promptmill.protocol.bodies import Answer, pack

from .contents import NO_KEY, REQUEST_BYTES
from .continuing import differences
from .image_rows import ImageRows
from .rows import RunRow, facts_of
from .spec import RunSpec
from .state import Chunk, Manifest, State


class InputChangedError(UsageError):
    """The input does not begin with the rows that an earlier try has read."""


class History:
    """Checks this try against the earlier ones, and notes in the state what a later one will check.

    Nothing is noted until there is an answer to use, so a try that is refused leaves the state as it was.
    """

    def __init__(self, spec: RunSpec, state: State, manifest: Manifest) -> None:
        self._spec, self._state, self._manifest = spec, state, manifest
        self._chunks = state.chunks()
        self._noting = threading.Lock()
        self._new_chunks: deque[Chunk] = deque()
        self.seeds_by_position = manifest.seeds_by_position
        self.known_rows = sum(chunk.rows for chunk in self._chunks)
        self.written_rows = manifest.written_rows  # the first rows, which are taken from the output as they are
        if self.known_rows < self.written_rows:
            state.refuse_missing_chunks(self.known_rows, self.written_rows)
        self.looks_beyond_itself = manifest.is_update or spec.reuse.shared_cache is not None
        self.may_find_answers = manifest.started or self.looks_beyond_itself
        self.images = ImageRows(state, manifest) if spec.source.prompt_options.image_column else None
        self.first_request = spec.request.as_stored(manifest.options or {})
        is_a_retry = differences(manifest.options or {}, spec.compared)
        self._retry_options = spec.compared if is_a_retry else manifest.retry_options
        retry = spec.request.as_stored(self._retry_options or {})
        # A retry's parameters may call for more keys in the output, such as `parsed`.
        self.retry_keys = retry.output_keys(retry.params_of(None), spec.source) if self._retry_options else []

    @property
    def name(self) -> str:
        """The run's own entries have this in place of a fingerprint."""
        return self._manifest.name

    def own_entry(self, key: bytes, answer: Answer) -> CacheEntry:
        """An entry that only this run will find: a failure, an answer of no one model, or the outcome of a retry."""
        return CacheEntry(key, self.name, outcome_of(answer), pack(answer))

    def note_progress(self) -> None:
        """Call this before answers are used."""
        manifest = self._manifest
        with self._noting:
            if not manifest.started or differences(manifest.retry_options or {}, self._retry_options or {}):
                manifest.started, manifest.retry_options = True, self._retry_options
                self._state.save(manifest)
            self._state.add_chunks([self._new_chunks.popleft() for _ in range(len(self._new_chunks))])

    def checked(self, rows: Iterable[RunRow]) -> Iterator[RunRow]:
        """The rows. By the time that the last of the `known_rows` is given, they have all proved the same."""
        remaining = iter(rows)
        for number, row in enumerate(known_rows(remaining, self._chunks, self._state), 1):
            if number == self.known_rows:
                self._refuse_a_retrys_parameters_for(remaining)
            yield row
        digest, count = hashlib.sha256(), 0
        for row in remaining:
            digest.update(facts_of(row))
            count += 1
            if count == limits.BATCH_ROWS:
                self._new_chunks.append(Chunk(count, digest.hexdigest()[:32]))
                digest, count = hashlib.sha256(), 0
            yield row
        if count:
            self._new_chunks.append(Chunk(count, digest.hexdigest()[:32]))

    def refuse_another_image(self, row: RunRow, finished_key: bytes | None) -> None:
        """`finished_key` is the row's key in the finished output. A retry may bring images that have been mended."""
        is_retry = self._spec.reuse.retry_failed and not self.written_rows
        if is_retry or not (self.images and self.known_rows and row.answer_id):
            return
        if finished_key:
            before = None if finished_key == NO_KEY else finished_key
        else:
            noted = self.images.noted_id(row)
            before = noted.content.digest if noted else None
        if before and before[:REQUEST_BYTES] != row.answer_id.content.digest[:REQUEST_BYTES]:
            raise _changed(self._state, f"{row.where} or its image has changed")

    def _refuse_a_retrys_parameters_for(self, new_rows: Iterator[RunRow]) -> None:
        changes = differences(self._manifest.options or {}, self._spec.compared)
        if changes and next(new_rows, None) is not None:
            raise UsageError(
                f"the input has new rows, and a retry's parameters are only for failed rows: "
                f"{'; '.join(changes.values())}. Run it with the earlier values first, and then with --retry-failed"
            )


def known_rows(rows: Iterator[RunRow], chunks: Sequence[Chunk], state: State) -> Iterator[RunRow]:
    """As many rows as the chunks have. The last of each chunk comes only once the chunk has proved the same."""
    read = 0
    for chunk in chunks:
        digest, first_place, count = hashlib.sha256(), "", 0
        for count, row in enumerate(islice(rows, chunk.rows), 1):
            digest.update(facts_of(row))
            first_place = first_place or row.where
            if count == chunk.rows and digest.hexdigest()[:32] != chunk.digest:
                raise _changed(state, f"a row differs between {first_place} and {row.where}")
            yield row
        read += count
        if count < chunk.rows:
            raise _changed(state, f"it now ends after {read:,} rows, and had more")


def _changed(state: State, difference: str) -> InputChangedError:
    return InputChangedError(
        f"the input is not the one that {state.folder} holds: {difference}. "
        "Only appended rows continue a run. --update runs the rows that have changed, and --restart starts over"
    )
