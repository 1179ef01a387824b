"""The kept answers of a run that has no function.

Each row carries its key in its metadata, and its answer is kept when it is read from the store. A row that has a kept
answer goes into the store as finished.
"""

from collections.abc import Callable, Sequence
from pathlib import Path

from promptmill.client.cache.answer_cache import KeptAnswers, to_keep
from promptmill.client.cache.keys import Draw, Keys, content_of, with_seed
from promptmill.client.jobs.encoding import row_seed
from promptmill.client.jobs.stored_result import FinishedRow
from promptmill.protocol import limits
from promptmill.protocol.bodies import pack, unpack
from promptmill.protocol.job_creator import FileRow
from promptmill.protocol.rows import FAILED, Row
from promptmill.repeats import Occurrences

Drawn = tuple[Row, Draw | None]  # a request that cannot run has no draw


class RowKeys:
    """`stamps` gives the model's, and is None if the run is only to keep answers and reuses none.

    With `retries` above 0, a kept answer that failed is drawn again.
    """

    def __init__(
        self, keys: Keys, kept: KeptAnswers, stamps: Callable[[], list[str]] | None, retries: int, scratch: Path | None
    ) -> None:
        self._keys, self._kept, self._stamps, self._retries = keys, kept, stamps, retries
        self._occurrences = Occurrences(scratch)
        self.reused = 0

    def count(self, request: Row) -> Drawn:
        """Call it once for every row of the input, in order."""
        if request.outcome is not None:
            return request, None
        content = content_of(request)
        return request, Draw(content, self._occurrences.count(content.digest))

    def with_key(self, request: Row, draw: Draw | None) -> Row:
        """The request, in a form whose answer will be kept."""
        if draw is None:
            return request
        return request._replace(
            metadata=pack(FileRow(*unpack(request.metadata))._replace(answer_key=self._keys.key(draw)))
        )

    def to_store(self, rows: Sequence[Drawn]) -> list[Row]:
        """Each as a finished row if it has a kept answer, and otherwise with its key."""
        if self._stamps is None:
            return [self.with_key(*row) for row in rows]
        stamps = self._stamps()
        found = iter(self._kept.find([(self._keys.key(draw), stamps) for _, draw in rows if draw]))
        stored = []
        for request, draw in rows:
            kept = draw and next(found)
            is_retried = kept and kept.outcome == FAILED and self._retries
            if kept and not is_retried and len(kept.body) <= limits.REQUEST_BYTES:
                self.reused += 1
                stored.append(Row(b"", 0, kept.body, request.metadata, kept.outcome))
            else:
                seed = draw and self._keys.seed_for(draw)
                seed = row_seed(seed, self._retries) if is_retried and seed is not None else seed
                stored.append(self.with_key(with_seed(request, seed), draw))
        return stored


class Keeper:
    """Keeps the answers of a job's finished rows."""

    def __init__(self, kept: KeptAnswers) -> None:
        self._kept = kept
        self._stamps: list[str] = []  # the last one seen, for a row that killed the engine and so has none

    def keep(self, page: list[FinishedRow]) -> None:
        """They are on the disk when this returns."""
        answers = [(key, row.answer(), row.body) for row in page if (key := _key_of(row))]
        self._stamps = [answer["made_by"] for _, answer, _ in answers if "made_by" in answer][-1:] or self._stamps
        self._kept.add(to_keep(*each, self._stamps) for each in answers)


def _key_of(row: FinishedRow) -> bytes | None:
    file_row = row.file_row()
    return file_row.answer_key if file_row else None
