"""One setting's pool, which runs rows of the sample against a clock."""

import asyncio
import copy
import math
import time
import uuid
from collections.abc import Coroutine, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from typing import Any, Self

from promptmill import data
from promptmill.client.cache.answer_cache import AnswerCache
from promptmill.client.cache.fingerprints import PoolFingerprints
from promptmill.client.cache.keys import AnswerKeys
from promptmill.client.controls import Controls
from promptmill.errors import PoolError, WaitTimeoutError
from promptmill.protocol.bodies import Answer, unpack
from promptmill.protocol.rows import FAILED, Row
from promptmill.run.answers import AnswerSources, Totals, seeded
from promptmill.run.row_store import RowStore
from promptmill.run.rows import RunRow
from promptmill.run.run_pool import RunPool
from promptmill.run.spec import PoolSpec, RunSpec
from promptmill.run.tasks import Function, Turns
from promptmill.worker.supervision.settings import Settings

_POLL_S = 0.25
_KEPT_REQUESTS = 512


@dataclass
class Run:
    """What happened to some rows."""

    rows: int
    seconds: float = 0.0
    most_running: int = 0  # sequences, on all workers together
    most_tokens: int = 0  # of one prompt with its answer
    most_tokens_allowed: float = 0  # the same, had each answer gone on to its limit
    prompt_tokens: int = 0
    computed_tokens: int = 0  # of the prompts, which the cache did not have
    lengths: list[tuple[int, int]] = field(default_factory=list)  # each sample's limit and its tokens
    requests: list[Row] = field(default_factory=list)  # the first few that were answered
    errors: list[str] = field(default_factory=list)  # one for each failed row
    refusals: list[str] = field(default_factory=list)  # one for each request that got no answer at all

    @property
    def output_tokens(self) -> int:
        """Count the tokens of all samples."""
        return sum(tokens for _, tokens in self.lengths)

    def write(self, index: int, model: str | None, request: Row, attempt: int, answer: Answer, is_reused: bool) -> None:
        """Note one call, as a pipeline's trace would."""
        prompt_tokens = answer.get("prompt_tokens", 0)
        self.prompt_tokens += prompt_tokens
        self.computed_tokens += prompt_tokens - answer.get("cached_tokens", 0)
        lengths = [len(sample["token_ids"]) for sample in answer.get("outputs", ())] or [answer.get("output_tokens", 0)]
        self.lengths += [(request.max_tokens, tokens) for tokens in lengths]
        limit = (request.max_tokens or math.inf) if any(lengths) else 0
        self.most_tokens = max(self.most_tokens, prompt_tokens + max(lengths))
        self.most_tokens_allowed = max(self.most_tokens_allowed, prompt_tokens + limit)
        if "prompt_tokens" not in answer:
            self.refusals.append(_cause(answer))
        elif len(self.requests) < _KEPT_REQUESTS:
            self.requests.append(request)


class Trial:
    """Within a `with` block its workers are ready. Whatever is unfinished at `deadline` raises a WaitTimeoutError."""

    def __init__(self, spec: RunSpec, settings: Settings, deadline: float) -> None:
        self._spec = replace(spec, pool=PoolSpec(settings.served_model, settings=settings))
        self.deadline = deadline

    def __enter__(self) -> Self:
        started = time.monotonic()
        with ExitStack() as stack:
            pool = stack.enter_context(RunPool(self._spec.pool_to_start))
            self._core, self._controls = pool.core, Controls(pool.core)
            keys = AnswerKeys(pool.core.own_tenant, self._spec.request.seed, uuid.uuid4().hex)
            self._sources = AnswerSources(pool.core, AnswerCache(), PoolFingerprints(pool.core.connection), keys)
            pool.start_workers(may_be_warm=False)  # The start is timed too.
            pool.wait_for_workers(self.deadline)
            self.start_s = time.monotonic() - started
            # No run waits for its side workers, but a long one has them nearly all the time.
            pool.wait_for_workers(self.deadline, with_side_workers=True)
            assert pool.engine_info
            self.info = pool.engine_info
            self.workers = self._wait(self._ready_workers())
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def run(self, rows: Sequence[RunRow]) -> Run:
        """Time these rows, starting from an empty cache. Raises a PoolError if an engine dies meanwhile."""
        self._wait(self._controls.reset_prefix_cache())
        run = Run(len(rows))
        asyncio.run(self._timed(run, rows))
        alive = {worker["pid"] for worker in self._wait(self._list_workers())}
        if {worker["pid"] for worker in self.workers} - alive:
            raise PoolError(f"an engine crashed on the sample{''.join(f': {each}' for each in run.errors[:1])}")
        return run

    def ask(self, requests: Sequence[Row]) -> list[Answer]:
        """An answer for each request."""
        return [answer for answer, _ in self._wait(self._answers(requests))]

    def tokenize(self, text: str) -> list[int]:
        """Return the text's tokens, from the model's tokenizer."""
        tokens: list[int] = self._wait(self._controls.tokenize(text))
        return tokens

    def detokenize(self, tokens: list[int]) -> str:
        """Return the text of these tokens."""
        return str(self._wait(self._controls.detokenize(tokens)))

    def _wait(self, work: Coroutine[Any, Any, Any]) -> Any:
        return self._core.background.run(self._until_the_deadline(work))

    async def _until_the_deadline(self, work: Coroutine[Any, Any, Any]) -> Any:
        try:
            return await asyncio.wait_for(work, self.deadline - time.monotonic())
        except TimeoutError:
            raise WaitTimeoutError("the time ran out") from None

    async def _timed(self, run: Run, rows: Sequence[RunRow]) -> None:
        work = self._run_function(run, copy.deepcopy(rows)) if self._spec.pipeline else self._run_requests(run, rows)
        watch = asyncio.create_task(self._watch(run))
        started = time.monotonic()
        try:
            await self._until_the_deadline(work)
        finally:
            watch.cancel()
        run.seconds = time.monotonic() - started

    async def _watch(self, run: Run) -> None:
        while True:
            workers = await self._sources.on_connection(self._list_workers())
            run.most_running = max(run.most_running, sum(worker["running"] for worker in workers))
            await asyncio.sleep(_POLL_S)

    async def _run_requests(self, run: Run, rows: Sequence[RunRow]) -> None:
        keys = self._sources.keys
        requests = [seeded(row.request, row.answer_id, keys) for row in rows if row.request and row.answer_id]
        answers = await self._sources.on_connection(self._answers(requests))
        for row, request, (answer, has_failed) in zip(rows, requests, answers, strict=True):
            run.write(row.index, None, request, 0, answer, False)
            if has_failed:
                run.errors.append(f"{row.where}: {_cause(answer)}")

    async def _run_function(self, run: Run, rows: Sequence[RunRow]) -> None:
        store = RowStore(data.Layout(flat=data.Flat(is_returned=True)), None)
        task = Function if self._spec.has_function else Turns
        await task(self._spec, rows, self._sources, store, Totals(), run).run()
        run.errors += [each["error"]["message"] for page in store.in_input_order(only_failed=True) for each in page]

    # These run on the connection's loop.

    async def _answers(self, requests: Sequence[Row]) -> list[tuple[Answer, bool]]:
        """Each with whether it has failed."""
        answers: dict[int, tuple[Answer, bool]] = {}
        with closing(self._core.live_call({})) as call:
            call.add(list(requests), last=True)
            while (outputs := await call.next_outputs()) is not None:
                answers |= {each.ticket: (unpack(each.body), each.outcome == FAILED) for each in outputs}
        return [answers[ticket] for ticket in range(len(requests))]

    async def _list_workers(self) -> list[dict[str, Any]]:
        return list((await self._core.overview())["workers"])

    async def _ready_workers(self) -> list[dict[str, Any]]:
        """The broker hears of a worker a moment after its supervisor does."""
        while not ((workers := await self._list_workers()) and all(each["state"] == "ready" for each in workers)):
            await asyncio.sleep(0.05)
        return workers


def _cause(answer: Answer) -> str:
    return (answer.get("error") or answer.get("response") or ("", "it was aborted"))[1][:500]
