"""The task of rows that are one request each. They move in batches, and none has a coroutine of its own."""

import asyncio
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any, NamedTuple, TypeVar

from promptmill.client.cache.answer_cache import entry_for, outcome_of
from promptmill.client.cache.keys import AnswerId, AnswerKeys, content_of, with_seed
from promptmill.client.cache.old_keys import old_key
from promptmill.client.cache.top_ups import KeptFields, find_kept_samples, with_kept_samples, without_kept_samples
from promptmill.client.jobs.coverage import CoverageWatch
from promptmill.client.jobs.encoding import row_seed
from promptmill.client.jobs.live import LiveCall
from promptmill.data.plain import pack_plain, unpack_plain
from promptmill.errors import PoolError
from promptmill.protocol import limits
from promptmill.protocol.bodies import Answer, pack, unpack
from promptmill.protocol.rows import ABORTED, CUT, FAILED, Output, Row
from promptmill.scratch_db import failing_as_state_error

from .answers import AnswerSources, Totals, seeded
from .carrying import CarriedRows
from .history import History
from .one_model import OneModel
from .output_rows import OutputRow, output_row, validated
from .read_ahead import ReadAhead
from .row_store import RowSink
from .rows import RunRow
from .spec import RunSpec
from .waiting_rows import WaitingRows, rows_to_have_out

TURN_S = 0.05  # of reading, between two visits to the pool
_POLL_S = 0.01
# A commit rewrites pages all over the index, so in a large run a few large ones cost far less than many small ones.
# The next one therefore waits a few times as long as the last one took.
_PAUSE_A_COMMIT, _LONGEST_PAUSE_S = 2, 0.25
_MOST_UNKEPT_ROWS = 6000  # Answers wait in memory until they are kept, so beyond this no more requests go out.
GATHER_S = 2.0  # the first requests wait this long for the end of the input, to be sorted and counted with the rest
_BYTES_A_TOKEN = 4
_UNCAPPED_TOKENS = 2000  # a guess at an answer that has no `max_tokens`

T = TypeVar("T")


@dataclass(slots=True)
class _Search:
    """The search for one row's answer among those that are kept."""

    row: RunRow
    request: Row
    answer_id: AnswerId  # of the next attempt
    is_retry: bool = False
    answer: Answer | None = None  # of the last attempt that was found
    kept: KeptFields | None = None  # or else the samples of the same request with other limits


class _Arrival(NamedTuple):
    """An answer from the pool that is still to be kept."""

    output: Output
    checked_body: bytes  # the output's, or a copy with the error that a validator has found
    key: bytes
    first_key: bytes | None  # of the row's first request, if this answers a retry


class PlainRun(NamedTuple):
    """What ties a run that is no pipeline to its earlier tries."""

    history: History
    model: OneModel
    carried: CarriedRows


class OneRequest:
    """Each row finds a kept answer, or else waits on the disk, goes to a live job, and has its answer kept.

    `on_checked` is called once the input has proved to be that of a plain run's earlier tries.
    """

    def __init__(
        self,
        spec: RunSpec,
        rows: Iterable[RunRow],
        sources: AnswerSources,
        store: RowSink,
        totals: Totals,
        plain: PlainRun | None,
        on_checked: Callable[[], None],
    ) -> None:
        self._spec, self._rows, self._sources, self._store, self._totals = spec, rows, sources, store, totals
        history = plain.history if plain else None
        self._plain, self._history, self._on_checked = plain, history, on_checked
        # A retry may have other parameters, but the rows are still known by the requests that they first made.
        self._first = history.first_request if history else spec.request
        self._first_keys = replace(sources.keys, seed=self._first.seed)
        self._fingerprints: Sequence[str] = ()  # of the model, as far as they are known
        self._waiting = WaitingRows(spec.output.state_folder)
        self._live = LiveCall(sources.core.connection, spec.pool.model, spec.pool.priority, None)
        self._sent: dict[int, tuple[int, Row]] = {}  # by ticket, each with its number among the waiting rows
        self._sent_bytes = self._tokens = 0
        self._is_stopping = False
        self._aborted: list[tuple[int, Row]] = []
        self._coverage = CoverageWatch()
        self._disk = ThreadPoolExecutor(1, "promptmill-rows")  # One thread, so that its jobs never overlap.
        self._committer = ThreadPoolExecutor(1, "promptmill-answers")

    async def run(self) -> None:
        """However this ends, the answers that have arrived are kept."""
        reader = ReadAhead(self._history.checked(self._rows) if self._history else self._rows)
        keeping = asyncio.create_task(self._keep_answers())
        try:
            await self._send_rows(reader, keeping)
        except Exception:
            await self._sources.wait_for_apis()
            raise
        finally:
            reader.stop()
            self._is_stopping = True
            await keeping
            self._disk.submit(self._waiting.close)
            self._disk.shutdown(wait=False)
            self._committer.shutdown(wait=False)
        self._coverage.finish()

    async def _send_rows(self, reader: ReadAhead, keeping: asyncio.Task[None]) -> None:
        is_reading = True
        while is_reading and self._history and self._totals.rows_read < self._history.known_rows:
            is_reading = await self._read(reader, self._history.known_rows)
        await self._on_disk(self._on_checked)
        while is_reading and not self._waiting.count:
            is_reading = await self._read(reader)
        gather_until = time.monotonic() + GATHER_S
        while is_reading and time.monotonic() < gather_until and self._gains_by_gathering():
            is_reading = await self._read(reader)
        if self._waiting.count:
            await asyncio.to_thread(self._sources.start_workers, None if is_reading else self._tokens)
        while (is_reading or self._totals.rows_finished < self._totals.rows_read) and not keeping.done():
            if is_reading:
                is_reading = await self._read(reader)
            else:
                await asyncio.sleep(_POLL_S)
            requests = await self._on_disk(self._take_requests, is_reading)
            if requests or not self._live.record.closed:
                await self._sources.on_connection(self._send(requests, is_reading))

    def _gains_by_gathering(self) -> bool:
        """Engines that are still to be started must be told whether the job is small."""
        return self._spec.pool.settings is not None or not self._waiting.first_rows.need_no_sorting

    async def _keep_answers(self) -> None:
        """This is never cancelled, and ends once the live job is closed and its last answers are kept."""
        due_at, record = 0.0, self._live.record
        try:
            while not self._is_stopping:
                await asyncio.sleep(_POLL_S)
                is_due = time.monotonic() > due_at or record.paused or record.is_complete
                if record.error or (record.unread and is_due):
                    commit_s = await self._keep(await self._sources.on_connection(self._take_outputs()))
                    due_at = time.monotonic() + min(_PAUSE_A_COMMIT * commit_s, _LONGEST_PAUSE_S)
        finally:
            with suppress(PoolError):  # The client may be closed already.
                await self._keep(await self._sources.on_connection(self._close()))

    async def _keep(self, outputs: list[Output]) -> float:
        """A row counts as finished only once its answer is on the disk. Returns how long that commit took."""
        if not (arrivals := await self._on_disk(self._arrivals, outputs)):
            return 0.0
        started = time.monotonic()
        await asyncio.get_running_loop().run_in_executor(self._committer, self._commit, arrivals.values())
        commit_s = time.monotonic() - started
        await self._on_disk(self._store.add, self._rows_of(arrivals))
        return commit_s

    def _commit(self, arrivals: Iterable[_Arrival]) -> None:
        """This has a thread to itself, so that rows are read and sent while it waits for the disk."""
        history, entries, own_entries, made_by = self._history, [], [], set()
        for output, checked_body, key, first_key in arrivals:
            answer = unpack(output.body)
            made_by.add(answer.get("made_by"))
            entries.append(entry := entry_for(key, answer, output.body, self._fingerprints))
            if history and (first_key or entry is None or checked_body != output.body):
                own_entries.append(history.own_entry(first_key or key, unpack(checked_body)))
        self._sources.cache.add(entries)
        if self._plain:
            # The run's own entries count only if the answers beside them are of the run's model.
            self._accept(self._plain, sorted(made_by - {None}))
            self._sources.cache.add_own(own_entries)

    def _accept(self, plain: PlainRun, fingerprints: Sequence[str]) -> None:
        plain.model.accept(fingerprints)
        plain.history.note_progress()
        self._fingerprints = [*dict.fromkeys([*self._fingerprints, *plain.model.fingerprints])]

    async def _read(self, reader: ReadAhead, up_to_row: int = limits.JOB_ROWS) -> bool:
        """Take in rows for one turn. Returns whether there may be more."""
        until = time.monotonic() + TURN_S
        while (left_s := until - time.monotonic()) > 0 and self._totals.rows_read < up_to_row:
            if not await reader.has_news_within(left_s):
                break
            rows = await reader.take()
            if not rows:
                return False
            written = max(0, self._history.written_rows - self._totals.rows_read) if self._history else 0
            self._totals.rows_read += len(rows)
            self._totals.rows_finished += min(written, len(rows))
            if new_rows := list(rows)[written:]:
                await self._learn_fingerprints()
                await self._on_disk(self._sort_out, new_rows)
        return True

    async def _learn_fingerprints(self) -> None:
        """A plain run that has nothing to look for does not wait for its model."""
        plain, sources = self._plain, self._sources
        if sources.cache and (plain is None or plain.history.looks_beyond_itself or plain.model.has_answered):
            asking = sources.fingerprints.get(self._spec.pool.model, self._spec.request.adapter)
            self._fingerprints = await sources.on_connection(asking)
            if plain:
                await self._on_disk(self._accept, plain, self._fingerprints[:1])

    async def _on_disk(self, work: Callable[..., T], *arguments: Any) -> T:
        with failing_as_state_error():
            return await asyncio.get_running_loop().run_in_executor(self._disk, work, *arguments)

    # These run on the connection's loop.

    async def _send(self, requests: list[Row], is_reading: bool) -> None:
        self._live.record.work_to_come = None if is_reading else self._waiting.work
        self._live.add(requests, last=not (is_reading or self._waiting.count))
        self._totals.live_jobs = [self._live.record]

    async def _take_outputs(self) -> list[Output]:
        return await self._live.next_outputs(0) or []

    async def _close(self) -> list[Output]:
        self._live.close()
        return self._live.record.read()

    # These run on the thread for the disk.

    def _sort_out(self, rows: list[RunRow]) -> None:
        """Finish the rows that have a kept answer or cannot run, and queue the others."""
        migrated: dict[int, Answer] = {}
        if images := self._history and self._history.images:
            images.note_ids(rows)
            migrated = images.answers_without_id(rows)
        searches = [_Search(row, row.request, row.answer_id) for row in rows if row.request and row.answer_id]
        may_find_answers = self._sources.cache and (self._history is None or self._history.may_find_answers)
        if may_find_answers:
            self._look_up(searches)
            migrated |= self._carry_over(rows, searches, migrated)
            failed = [each for each in searches if each.answer and outcome_of(each.answer) == FAILED]
            if isinstance(self._first.answer_schema, type):
                # A retry may bring another class, and then nothing could tell that these have failed a validator.
                self._keep_as_own(failed)
            if self._spec.reuse.retry_failed:
                self._retry(failed)
        answers = {search.row.index: search.answer for search in searches if search.answer} | migrated
        finished = [self._unusable(row) for row in rows if row.error and row.index not in answers]
        for row in rows:
            if row.index in answers:
                self._totals.reused += 1
                finished.append(self._finished(answers[row.index], *self._luggage(row)))
        self._store.add(finished)
        missing = [search for search in searches if not (search.row.index in answers or search.row.error)]
        if may_find_answers and self._first.task == "generate":
            self._find_kept_samples([search for search in missing if not search.is_retry])
        for group, its_searches in groupby(missing, key=lambda search: search.row.group):
            some = list(its_searches)
            luggage = [pack_plain(self._luggage(search.row)) for search in some]
            self._waiting.add([self._to_send(search) for search in some], luggage, group)

    def _carry_over(self, rows: list[RunRow], searches: list[_Search], known: dict[int, Answer]) -> dict[int, Answer]:
        """Give the searches that found nothing what the output has. Returns that of the rows which have no search."""
        if not (self._plain and self._plain.carried.is_ready):
            return {}
        answered = known.keys() | {search.row.index for search in searches if search.answer}
        carried = self._plain.carried.answers_for([row for row in rows if row.index not in answered])
        for search in searches:
            search.answer = search.answer or carried.pop(search.row.index, None)
        return carried

    def _look_up(self, searches: list[_Search]) -> None:
        """Go through each row's kept attempts, until one has succeeded or the next one is missing."""
        own = [self._history.name] if self._history else []
        of_models, of_any = self._fingerprints, [*own, *self._fingerprints]
        while searches:
            wanted = [(self._key(each), of_models if each.is_retry else of_any) for each in searches]
            old_keys = [old_key(self._keys_of(each), each.request, each.answer_id) for each in searches]
            failed = []
            for search, entry in zip(searches, self._sources.cache.find(wanted, old_keys), strict=True):
                if entry is None:
                    continue
                search.answer = unpack(entry.body)
                if entry.fingerprint in own:
                    continue  # What a run has kept under its own name is its last word on the row.
                search.answer = validated(search.answer, self._schema(search.is_retry))
                if outcome_of(search.answer) == FAILED:
                    search.answer_id = search.answer_id._replace(attempt=search.answer_id.attempt + 1)
                    failed.append(search)
            searches = failed

    def _find_kept_samples(self, searches: list[_Search]) -> None:
        found = find_kept_samples(self._sources.cache, [*map(self._key, searches)], self._fingerprints)
        for search, kept in zip(searches, found, strict=True):
            search.kept = kept

    def _retry(self, failed: list[_Search]) -> None:
        """Give each row the request of this command. Without a good answer to that, it gets one more attempt."""
        for search in failed:
            assert search.row.given
            request = self._spec.request.encode(search.row.given, self._spec.source)
            if request.outcome is None:
                search.request, search.is_retry, search.answer = request, True, None
                search.answer_id = search.answer_id._replace(content=content_of(request), attempt=0)
            elif search.row.error:
                search.answer = None  # The row now fails with what keeps it from being retried.
        retries = [search for search in failed if search.is_retry]
        self._look_up(retries)
        for search in retries:
            if search.answer and outcome_of(search.answer) == FAILED:
                search.answer = None
        self._keep_as_own(retries)

    def _keep_as_own(self, searches: list[_Search]) -> None:
        """Make the answers that these have found a plain run's last word on their rows."""
        if self._history:
            found = [(self._first_key(each), each.answer) for each in searches if each.answer]
            self._sources.cache.add_own(self._history.own_entry(key, answer) for key, answer in found)

    def _to_send(self, search: _Search) -> Row:
        """The request with its seed. Its metadata has its answer's key, and the row's own key if it is a retry."""
        row, request = search.row, search.request
        request = seeded(request, search.answer_id, self._keys_of(search))
        if self._history and self._history.seeds_by_position and not search.is_retry:
            request = with_seed(request, row_seed(self._first.seed, row.index))
        if not self._totals.live_jobs:
            self._tokens += len(request.body) // _BYTES_A_TOKEN + self._answer_tokens(search)
        keys = self._key(search), self._first_key(search) if search.is_retry else None
        return Row(request.key, request.max_tokens, with_kept_samples(request, search.kept).body, pack(keys))

    def _take_requests(self, is_reading: bool) -> list[Row]:
        record = self._live.record
        out = record.counts.queued - record.counts.finished
        unkept = len(self._sent) - out
        is_held = record.paused or unkept > _MOST_UNKEPT_ROWS
        # The pool sorts what it is given, so a folder's rows must wait here for its files to finish in turn.
        keeps_back = is_reading or self._spec.share is not None
        room = 0 if is_held else rows_to_have_out(record.window, is_reading=keeps_back) - out
        taken = self._aborted + self._waiting.take(room, limits.WINDOW_BYTES - self._sent_bytes)
        self._aborted = []
        self._sent.update(enumerate(taken, record.counts.queued))
        self._sent_bytes += sum(len(request.body) for _, request in taken)
        return [request for _, request in taken]

    def _arrivals(self, outputs: list[Output]) -> dict[int, _Arrival]:
        """Those of the outputs that are answers, by their rows' numbers."""
        arrivals = {}
        for output in outputs:
            number, request = self._sent.pop(output.ticket)
            self._sent_bytes -= len(request.body)
            # Text that a pause or a sleep cut short is never a row's output, and neither is text from two models.
            if _spans_new_weights(output.body):
                self._aborted.append((number, without_kept_samples(request)))
            elif output.outcome == ABORTED:
                self._aborted.append((number, request))
            else:
                key, first_key = unpack(request.metadata)
                checked_body = self._checked(output.body, is_retry=first_key is not None)
                arrivals[number] = _Arrival(output, checked_body, key, first_key)
        return arrivals

    def _checked(self, body: bytes, *, is_retry: bool) -> bytes:
        if not isinstance(schema := self._schema(is_retry), type):
            return body
        answer = validated(unpack(body), schema)
        return pack(answer) if "error" in answer else body

    def _rows_of(self, arrivals: dict[int, _Arrival]) -> Iterator[tuple[OutputRow, bool]]:
        for number, luggage in self._waiting.luggage_of(list(arrivals)):
            answer = unpack(arrivals[number].checked_body)
            self._totals.count_made(arrivals[number].output, answer)
            yield self._finished(answer, *unpack_plain(luggage))

    def _finished(self, answer: Answer, start: OutputRow, where: str, keys: list[str]) -> tuple[OutputRow, bool]:
        """The output row, and whether it has failed."""
        outcome = outcome_of(answer)
        self._totals.cut_off += outcome == CUT
        self._coverage.note(answer)
        if not self._plain:
            self._sources.on_answer(self._spec.pool.model, self._spec.request.adapter, answer)
        return self._counted(output_row(answer, start, where, keys), failed=outcome == FAILED)

    def _unusable(self, row: RunRow) -> tuple[OutputRow, bool]:
        if row.request:
            return self._finished(unpack(row.request.body), row.start, row.where, row.output_keys or [])
        return self._counted(row.start | {"error": row.error}, failed=True)

    def _counted(self, record: OutputRow, *, failed: bool) -> tuple[OutputRow, bool]:
        totals = self._totals
        totals.rows_finished += 1
        totals.rows_seen += 1
        if failed and record.get("error"):
            totals.count_failure(record["error"])
        return record, failed

    def _luggage(self, row: RunRow) -> tuple[OutputRow, str, list[str]]:
        """What `_finished` needs of a row."""
        retry_keys = self._history.retry_keys if self._history else []
        return row.start, row.where, [*(row.output_keys or ()), *retry_keys]

    def _key(self, search: _Search) -> bytes:
        return self._keys_of(search).key(search.answer_id)

    def _keys_of(self, search: _Search) -> AnswerKeys:
        return self._sources.keys if search.is_retry else self._first_keys

    def _first_key(self, search: _Search) -> bytes:
        assert search.row.answer_id
        return self._first_keys.key(search.row.answer_id)

    def _schema(self, is_retry: bool) -> Any:
        return (self._spec.request if is_retry else self._first).answer_schema

    def _answer_tokens(self, search: _Search) -> int:
        """A guess, by which the workers tell a small run."""
        given = search.row.given
        if self._first.task != "generate" or not (given and given.prompt):
            return 0
        samples = (given.prompt.get("body", {}) | self._first.params_of(given)).get("n")
        return (search.request.max_tokens or _UNCAPPED_TOKENS) * (max(1, samples) if isinstance(samples, int) else 1)


def _spans_new_weights(body: bytes) -> bool:
    """Searching the bytes first saves unpacking nearly every answer."""
    return b"earlier_weights" in body and bool(unpack(body).get("earlier_weights"))
