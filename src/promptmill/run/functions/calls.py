"""Gets a call its answer: a kept one if there is one, and otherwise from the pool."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from itertools import count
from typing import NamedTuple

from promptmill.client.cache.answer_cache import AnswerCache
from promptmill.client.cache.answer_file import CacheEntry
from promptmill.client.cache.drawn_samples import DrawnSamples
from promptmill.client.cache.keys import AnswerId, Lora
from promptmill.client.cache.old_keys import old_key
from promptmill.client.cache.top_ups import KeptFields, find_kept_samples, with_kept_samples
from promptmill.client.jobs.coverage import CoverageWatch
from promptmill.protocol.bodies import Answer, unpack
from promptmill.protocol.rows import Row

from ..answers import AnswerSources, Totals, seeded
from .admission import Admission
from .background_work import BackgroundWork, Batcher
from .reused_prompts import ReusedPrompts
from .row_state import Call, RowState
from .tokenizing import Tokenizing
from .trace import CallLog

_Keys = tuple[bytes, bytes | None]  # today's, and that of release 0.2


class _Lookup(NamedTuple):
    entry: CacheEntry | None = None
    fingerprints: Sequence[str] = ()  # that were looked for
    kept: KeptFields | None = None  # without an entry: the samples of the same request with other limits


class Question(NamedTuple):
    """A request, with how many more attempts may follow an answer that is not accepted."""

    model: str | None
    request: Row
    answer_id: AnswerId
    samples: int = 1
    retries: int = 0
    # For a call in one of a row's concurrent branches, this gives the id to use if there is no answer under its own.
    without_branch: Callable[[], AnswerId] | None = None


class Calls:
    """Use it on the rows' loop."""

    def __init__(
        self,
        sources: AnswerSources,
        admission: Admission,
        background: BackgroundWork,
        totals: Totals,
        trace: CallLog | None,
        *,
        retry_failed: bool,
    ) -> None:
        self._sources, self._admission, self._background = sources, admission, background
        self._totals, self._trace, self._retry_failed = totals, trace, retry_failed
        self.coverage = CoverageWatch()
        self.drawn, self.reused_prompts = DrawnSamples(), ReusedPrompts(sources, background)
        self.tokenizing = Tokenizing(sources, admission, background)
        self._finders: dict[tuple[str | None, Lora | None], Batcher[_Keys, _Lookup]] = {}

    async def answer(self, row: RowState, question: Question, accept: Callable[[Answer], Awaitable[bool]]) -> Answer:
        """Return the first answer that is accepted, or else the last one.

        Kept attempts are tried also beyond `retries`, since `retry_failed` may have added them.
        """
        # A seed has to follow from the branch's name, since no kept answer may be there to go by.
        if question.without_branch and self._sources.cache and self._sources.keys.seed is None:
            named = await self._look_up(row, question, question.answer_id._replace(old=None))
            if not (named.entry or named.kept):
                question = question._replace(answer_id=question.without_branch())
        last: Answer = {}
        made = 0
        for attempt in count():
            may_retry = self._retry_failed and made <= (0 if _has_crashed(last) else question.retries)
            may_run = may_retry or (attempt <= question.retries and not _has_crashed(last))
            answer_id = question.answer_id._replace(attempt=attempt)
            if (found := await self._attempt(row, question, answer_id, may_run=may_run)) is None:
                break
            last, is_reused = found
            made += not is_reused
            self.coverage.note(last)
            self._sources.on_answer(question.model, answer_id.content.lora, last)
            if self._trace:
                request = seeded(question.request, answer_id, self._sources.keys)
                self._trace.write(row.row.start["index"], question.model, request, attempt, last, is_reused)
            if await accept(last):
                return last
            was_sampled = "outputs" in last and not last.get("aborted")
            if not (was_sampled or _has_crashed(last)):
                break  # It was refused, and another attempt would be too.
        return last

    async def _attempt(
        self, row: RowState, question: Question, answer_id: AnswerId, *, may_run: bool
    ) -> tuple[Answer, bool] | None:
        """Return the answer with whether it was reused, or None if none is kept and it may not run."""
        sources = self._sources
        entry, fingerprints, kept = await self._look_up(row, question, answer_id) if sources.cache else _Lookup()
        if entry:
            self._totals.reused += 1
            return unpack(entry.body), True
        if row.is_over:
            raise asyncio.CancelledError
        if not may_run:
            return None
        request = with_kept_samples(seeded(question.request, answer_id, sources.keys), kept)
        model, key = question.model or sources.core.model, sources.keys.key(answer_id)
        future = asyncio.get_running_loop().create_future()
        output = await self._admission.run(Call(row, model, request, question.samples, key, fingerprints, future))
        answer = unpack(output.body)
        self._totals.count_made(output, answer)
        return answer, False

    async def _look_up(self, row: RowState, question: Question, answer_id: AnswerId) -> _Lookup:
        keys, model = self._sources.keys, question.model or self._sources.core.model
        finder = self._finder(model, answer_id.content.lora)
        with self._admission.asking_about(row, model):
            return await finder.add((keys.key(answer_id), old_key(keys, question.request, answer_id)))

    def _finder(self, model: str | None, lora: Lora | None) -> Batcher[_Keys, _Lookup]:
        async def find(keys: list[_Keys]) -> list[_Lookup]:
            sources = self._sources
            fingerprints = await sources.on_connection(sources.fingerprints.get(model, lora))
            return await asyncio.to_thread(_look_up_all, sources.cache, keys, fingerprints)

        if (model, lora) not in self._finders:
            self._finders[model, lora] = Batcher(self._background, find)
        return self._finders[model, lora]


def _look_up_all(cache: AnswerCache, keys: list[_Keys], fingerprints: Sequence[str]) -> list[_Lookup]:
    entries = cache.find([(key, fingerprints) for key, _ in keys], [old for _, old in keys])
    missing = [key for (key, _), entry in zip(keys, entries, strict=True) if entry is None]
    kept = dict(zip(missing, find_kept_samples(cache, missing, fingerprints), strict=True))
    return [_Lookup(entry, fingerprints, kept.get(key)) for (key, _), entry in zip(keys, entries, strict=True)]


def _has_crashed(answer: Answer) -> bool:
    return "error" in answer and answer["error"][0] == "engine_crash"
