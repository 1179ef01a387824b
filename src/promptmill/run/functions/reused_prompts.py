"""Gives a reused answer its `prompt` and its `prompt_token_ids`, which were not kept with it.

Only a worker can make them. Few functions read them, and a rerun of the others should load no model. So they are first
fetched when a function reads one, which holds up the rows' loop once. From then on each call fetches its own.
"""

import threading
from collections import defaultdict
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from promptmill.client.blocking_core import BlockingCore
from promptmill.client.cache.prompts import rebuilt_prompts
from promptmill.client.core import ClientCore
from promptmill.client.jobs.outputs import PoolingRequestOutput, RequestOutput, defer_prompt, fill_prompt
from promptmill.protocol.bodies import Answer
from promptmill.protocol.rows import Row

from ..answers import AnswerSources
from .background_work import BackgroundWork, Batcher
from .row_state import RowState

_Output = RequestOutput | PoolingRequestOutput


class _Asked(NamedTuple):
    model: str | None
    request: Row
    row: RowState


class ReusedPrompts:
    """Use it on the rows' loop. An output's prompt may be read on any thread."""

    def __init__(self, sources: AnswerSources, background: BackgroundWork) -> None:
        self._sources, self._rows_thread = sources, threading.current_thread()
        self._fetcher: Batcher[_Asked, Answer] = Batcher(background, self._fetch_on_connection)
        self._lacking: WeakKeyDictionary[_Output, _Asked] = WeakKeyDictionary()
        self._are_read = False

    async def add_to(self, output: _Output, row: RowState, model: str | None, request: Row, given: object) -> None:
        """Afterwards the output has its prompt, or gets it when that is read. `given` is the call's prompt."""
        asked = _Asked(model, request, row)
        if self._are_read:
            fill_prompt(output, await self._fetcher.add(asked))
        else:
            self._lacking[output] = asked
            defer_prompt(output, self._fill_all)
            if isinstance(output, RequestOutput) and isinstance(given, str):
                output.prompt = given

    def _fill_all(self) -> None:
        self._are_read = True
        lacking = dict(self._lacking)
        on_the_loop = threading.current_thread() is self._rows_thread
        timed_rows = {each.row for each in lacking.values() if on_the_loop and each.row.remaining_s is None}
        for row in timed_rows:
            row.stop_clock()  # The model may have to load first.
        try:
            for output, prompt in zip(lacking, self._fetch_blocking([*lacking.values()]), strict=True):
                fill_prompt(output, prompt)
                self._lacking.pop(output, None)
        finally:
            for row in timed_rows:
                row.start_clock()

    def _fetch_blocking(self, asked: list[_Asked]) -> list[Answer]:
        core = self._sources.core
        self._sources.start_workers(None)
        if isinstance(core, BlockingCore):
            return core.background.run(_fetch(core, asked))
        # The connection's own loop may be the one that is waiting.
        with BlockingCore(core.address, core.model, core.key) as second:
            return second.background.run(_fetch(second, asked))

    async def _fetch_on_connection(self, asked: list[_Asked]) -> list[Answer]:
        return await self._sources.on_connection(_fetch(self._sources.core, asked))


async def _fetch(core: ClientCore, asked: list[_Asked]) -> list[Answer]:
    requests: dict[str | None, list[Row]] = defaultdict(list)
    for each in asked:
        requests[each.model].append(each.request)
    prompts: dict[str | None, Any] = {}
    for model, its_requests in requests.items():
        prompts[model] = iter(await rebuilt_prompts(core.live_call({"model": model}), its_requests))
    return [next(prompts[each.model]) for each in asked]
