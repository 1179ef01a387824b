"""How a plain run's row finds its answer once its image can no longer be read.

An answer's id is made from the image's bytes. So the run's own folder also notes each row's id under a key that needs
no image: the run's options, and the row's index and cells.
"""

import json
from collections.abc import Iterable, Sequence

from promptmill.client.cache.answer_cache import ROW_NOTE, AnswerCache, outcome_of
from promptmill.client.cache.answer_file import CacheEntry
from promptmill.client.cache.keys import AnswerId, Content
from promptmill.protocol.bodies import Answer, pack, unpack
from promptmill.protocol.rows import OK
from promptmill.repeats import digest_of

from .rows import RunRow, facts_of
from .state import Manifest, State


class ImageRows:
    """Only a run with `--image-column` has one. The methods block, and any thread may call them."""

    def __init__(self, state: State, manifest: Manifest) -> None:
        self._folder, self._name = state.answers, manifest.name
        self._cache = AnswerCache(state.answers)
        self._options = digest_of(json.dumps(manifest.options, sort_keys=True).encode())

    def note_ids(self, rows: Iterable[RunRow]) -> None:
        """Call this before the rows are sent, so that no answer is kept without its note."""
        self._cache.add_own(self.note_for(row) for row in rows if row.answer_id and not row.error)

    def note_for(self, row: RunRow) -> CacheEntry:
        """The entry that has the row's id."""
        assert row.answer_id
        return CacheEntry(self._key(row), ROW_NOTE, OK, pack([row.answer_id.content, row.answer_id.earlier]))

    def noted_id(self, row: RunRow) -> AnswerId | None:
        """The id that the row had when its image was last read."""
        found = self._folder.find([self._key(row)]) if self._folder else []
        if not (notes := [entry for entry in found if entry.fingerprint == ROW_NOTE]):
            return None
        content, earlier = unpack(notes[-1].body)
        return AnswerId(Content(*content)._replace(lora=None), earlier, row.counted_in)

    def entry_without_id(self, row: RunRow, answer: Answer) -> CacheEntry:
        """For a migration that finds the image gone. The row's id is then unknown, so the answer itself is noted."""
        return CacheEntry(self._key(row), self._name, outcome_of(answer), pack(answer))

    def answers_without_id(self, rows: Sequence[RunRow]) -> dict[int, Answer]:
        """Those that a migration has kept for these rows, by the rows' indices."""
        found = self._cache.find([(self._key(row), [self._name]) for row in rows])
        return {row.index: unpack(entry.body) for row, entry in zip(rows, found, strict=True) if entry}

    def _key(self, row: RunRow) -> bytes:
        return digest_of(pack([self._options, row.index, facts_of(row)]))
