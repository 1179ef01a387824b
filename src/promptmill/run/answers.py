"""Where a run's answers come from, and the counts of them."""

import asyncio
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Coroutine
from dataclasses import dataclass, field
from typing import Any, TypeVar

from promptmill.client.blocking_core import BlockingCore
from promptmill.client.cache.answer_cache import AnswerCache
from promptmill.client.cache.fingerprints import PoolFingerprints
from promptmill.client.cache.keys import AnswerId, AnswerKeys, Lora, redrawn, with_seed
from promptmill.client.cache.old_keys import old_seed
from promptmill.client.core import ClientCore
from promptmill.client.transport.live_job_state import LiveJobState
from promptmill.protocol.bodies import Answer
from promptmill.protocol.rows import Output, Row

T = TypeVar("T")


@dataclass(frozen=True)
class AnswerSources:
    """An answer comes from the `cache` if that has one under its key, and otherwise from the pool."""

    core: ClientCore
    cache: AnswerCache
    fingerprints: PoolFingerprints
    keys: AnswerKeys
    # It is called before a request goes to the pool, with about how many tokens the whole run takes if that is known.
    start_workers: Callable[[int | None], None] = lambda tokens: None
    # It is told of each answer that a row's call gets, kept or new, with the call's model and adapter.
    on_answer: Callable[[str | None, Lora | None, Answer], None] = lambda model, lora, answer: None
    # A task that stops early awaits it first, since an API charges for the requests under way.
    wait_for_apis: Callable[[], Awaitable[None]] = lambda: asyncio.sleep(0)

    async def on_connection(self, work: Coroutine[Any, Any, T]) -> T:
        """Run it on the connection's loop, which may be another thread's."""
        if isinstance(self.core, BlockingCore) and self.core.connection.loop is not asyncio.get_running_loop():
            return await self.core.background.run_from_another_loop(work)
        return await work


def seeded(request: Row, answer_id: AnswerId, keys: AnswerKeys) -> Row:
    """The request as it is sent for this answer. This is the one rule for seeds."""
    seed = old_seed(keys, request, answer_id) or keys.seed_for(answer_id)
    return with_seed(redrawn(request, answer_id.attempt), seed)


@dataclass
class Totals:
    """Counts what one run has done so far. Any thread may read it."""

    rows_read: int = 0
    rows_finished: int = 0
    rows_seen: int = 0  # of those, the ones whose outcome this run has seen, and not an earlier one
    cut_off: int = 0  # rows
    failures: Counter[str] = field(default_factory=Counter)  # rows, by their error's code
    first_messages: dict[str, str] = field(default_factory=dict)  # for each of those codes
    reused: int = 0  # answers
    made: int = 0
    topped_up: int = 0  # of those, from kept samples
    not_continued: int = 0  # of those, in place of kept samples that cannot continue
    # The tokens are of the answers that were made.
    prompt_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    accepted_drafts: int = 0
    running_since: float | None = None  # when a worker was first there to take a request
    # There is one for each model. The first stands for the run in the pool's lists.
    live_jobs: list[LiveJobState] = field(default_factory=list)

    def count_failure(self, error: dict[str, str]) -> None:
        """Count a row that has this under `error`."""
        self.first_messages.setdefault(error["code"], error["message"])
        self.failures[error["code"]] += 1

    def count_made(self, output: Output, answer: Answer) -> None:
        """Count an output from the pool. `answer` is its body."""
        self.made += 1
        self.topped_up += "kept_tokens" in answer
        self.not_continued += "cannot_continue" in answer
        self.accepted_drafts += answer.get("accepted_drafts", 0)
        self.running_since = self.running_since or time.monotonic()
        self.prompt_tokens += output.prompt_tokens
        self.cached_tokens += output.cached_tokens
        self.output_tokens += output.output_tokens
