"""Reads a run's input into its job, a chunk at a time, and checks what an earlier try has read."""

import hashlib
import tempfile
import time
from collections.abc import Iterator
from itertools import islice

import msgpack

from promptmill import data
from promptmill.client.blocking_core import BlockingJob
from promptmill.errors import JobError, UsageError
from promptmill.protocol import limits
from promptmill.protocol.bodies import pack
from promptmill.protocol.rows import Row, row_size

from .resuming import differences
from .reusing import Drawn, RowKeys
from .spec import Plan
from .state import Chunk, Manifest, State

_SLOW_INPUT_S = 0.4  # a chunk does not wait longer than this to fill
_BYTES_A_TOKEN = 4
_UNCAPPED_TOKENS = 2000  # a guess at an answer that has no `max_tokens`


class InputLoader:
    def __init__(
        self, plan: Plan, state: State, manifest: Manifest, job: BlockingJob, row_keys: RowKeys | None
    ) -> None:
        self._plan, self._state, self._manifest = plan, state, manifest
        self._job, self._row_keys = job, row_keys
        self._rows = iter(plan.source)
        # The job's first row comes after those that are only in the output.
        self._first = manifest.kept_rows
        self._read = 0
        self.tokens = 0  # a guess at what the new rows will read and write
        self._watches_models = plan.source.is_openai_batch and plan.model is not None

    def check_known(self, stored: int) -> None:
        """Go through what was read before. The job has `stored` rows of it."""
        # No row is retried until the whole input has proved the same, so a refusal changes nothing.
        with tempfile.TemporaryFile(dir=self._state.folder) as spool:
            for retry in self._known_rows(stored):
                spool.write(pack(retry))
            if self._plan.options != self._manifest.asked and next(self._rows, None):
                self._refuse_new_parameters()
            spool.seek(0)
            retries = msgpack.Unpacker(spool, max_buffer_size=limits.MESSAGE_BYTES)
            for batch in limits.batches(((index, Row(*row)) for index, row in retries), lambda each: row_size(each[1])):
                self._job.retry_rows([*batch])

    def _known_rows(self, stored: int) -> Iterator[tuple[int, Row]]:
        """Yields those that are to be retried."""
        failed = self._job.failed_rows() if self._plan.retry_failed else iter(())
        next_failed = next(failed, None)
        for chunk in self._state.chunks():
            rows = list(islice(self._rows, chunk.rows))
            self._refuse_changes(rows, chunk)
            start = self._read - self._first
            self._read += len(rows)
            is_stored = start + len(rows) <= stored
            # A row's key depends on the equal requests before it, so even those that are stored are counted.
            drawn = [self._drawn(row) for row in rows] if self._row_keys or not is_stored else []
            while next_failed is not None and next_failed < start + len(rows):
                retry = self._request(rows[next_failed - start], self._manifest.retries)
                yield (
                    next_failed,
                    self._row_keys.with_key(retry, drawn[next_failed - start][1]) if self._row_keys else retry,
                )
                next_failed = next(failed, None)
            if not is_stored:
                self._refuse_new_parameters()
                self._job.load(self._to_store(drawn), start, same_weights=True)

    def add_new(self) -> None:
        """Store the rest of the input."""
        while True:
            rows, drawn, size_bytes, until = [], [], 0, time.monotonic() + _SLOW_INPUT_S
            for row in self._rows:
                rows.append(row)
                drawn.append(self._drawn(row))
                size_bytes += row_size(drawn[-1][0])
                if size_bytes >= limits.BATCH_BYTES or len(rows) >= limits.BATCH_ROWS or time.monotonic() > until:
                    break
            if not rows:
                return
            self._refuse_new_parameters()
            requests = self._to_store(drawn)
            self.tokens += sum(self._tokens_of(*pair) for pair in zip(rows, requests, strict=True))
            self._state.add_chunk(Chunk(len(rows), self._digest(rows)))
            try:
                self._job.load(requests, self._read - self._first, same_weights=True)
            except JobError as error:
                if error.code == "conflict":  # the pool has other weights, and took none of them
                    self._state.drop_last_chunk()
                raise
            self._read += len(rows)

    def _drawn(self, row: data.InputRow) -> Drawn:
        request = self._request(row)
        return self._row_keys.count(request) if self._row_keys else (request, None)

    def _to_store(self, drawn: list[Drawn]) -> list[Row]:
        return self._row_keys.to_store(drawn) if self._row_keys else [request for request, _ in drawn]

    def _request(self, row: data.InputRow, retries: int = 0) -> Row:
        if self._watches_models and row.prompt:
            named = row.prompt["body"].get("model")
            if named not in (None, self._plan.model):
                self._watches_models = False
                self._plan.source.notes.append(
                    f"{row.where} names the model {named!r}; all lines run on {self._plan.model}"
                )
        return self._plan.recipe.request(row, self._plan.source, self._plan.output_names.get(row.source, ""), retries)

    def _tokens_of(self, row: data.InputRow, request: Row) -> int:
        if request.outcome is not None:
            return 0
        params = (row.prompt or {}).get("body", {}) | self._plan.recipe.params_of(row)
        samples = params["n"] if isinstance(params.get("n"), int) else 1
        answer = (request.max_tokens or _UNCAPPED_TOKENS) if self._plan.recipe.task == "generate" else 0
        return len(request.body) // _BYTES_A_TOKEN + max(1, samples) * answer

    def _refuse_changes(self, rows: list[data.InputRow], chunk: Chunk) -> None:
        if len(rows) < chunk.rows:
            difference = f"it now ends after {self._read + len(rows):,} rows, and had more"
        elif self._digest(rows) != chunk.digest:
            difference = f"a row differs between {rows[0].where} and {rows[-1].where}"
        else:
            return
        raise UsageError(
            f"the input is not the one that {self._state.folder} holds: {difference}. "
            "Only appended rows continue a run. --update runs the rows that have changed, and --restart starts over"
        )

    def _refuse_new_parameters(self) -> None:
        if changes := differences(self._manifest.asked, self._plan.options):
            raise UsageError(
                f"the input has new rows, and a retry's parameters are only for failed rows: "
                f"{'; '.join(changes.values())}. Run it with the earlier values first, and then with --retry-failed"
            )

    def _digest(self, rows: list[data.InputRow]) -> str:
        """Of the cells and not the prompts, which also depend on image files and on this release."""
        digest = hashlib.sha256()
        for row in rows:
            facts = self._plan.output_names.get(row.source), sorted(row.cells.items())
            digest.update(msgpack.packb(facts, default=str, unicode_errors="surrogatepass"))
        return digest.hexdigest()[:32]
