"""Live calls that keep their answers, and that reuse kept ones."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from promptmill.fingerprint import ModelIdentity
from promptmill.protocol.bodies import Answer, pack, unpack
from promptmill.protocol.rows import FAILED, Output, Row

from ..jobs.live import LiveCall
from ..transport.connection import Connection
from .answer_cache import AnswerCache, entry_for
from .answer_folder import AnswerFolder
from .drawn_samples import DrawnSamples
from .fingerprints import PoolFingerprints
from .keys import AnswerId, AnswerKeys, with_seed
from .old_keys import old_key
from .prompts import rebuilt_prompts, shows_its_prompt


class KeepingCall(LiveCall):
    """An answer is on the disk before its caller sees it."""

    def __init__(
        self, connection: Connection, model: str | None, priority: int, timeout_s: float | None, answers: AnswerCache
    ) -> None:
        super().__init__(connection, model, priority, timeout_s)
        self._answers = answers
        # These are by ticket, each with the fingerprints that were looked for.
        self.keys: dict[int, tuple[bytes, Sequence[str]]] = {}

    async def next_outputs(self, wait_s: float | None = None) -> list[Output] | None:
        """As `LiveCall.next_outputs`."""
        outputs = await super().next_outputs(wait_s)
        await self.keep(outputs or [])
        return outputs

    async def keep(self, outputs: list[Output]) -> None:
        """Keep the answers of those outputs that have a key."""
        keyed = [(*self.keys.pop(output.ticket), output.body) for output in outputs if output.ticket in self.keys]
        if keyed:
            entries = (entry_for(key, unpack(body), body, fingerprints) for key, fingerprints, body in keyed)
            await asyncio.shield(asyncio.to_thread(self._answers.add, entries))


@dataclass(frozen=True)
class ClientCache:
    """A client's cache, with what the client finds its answers by."""

    folder: AnswerFolder
    keys: AnswerKeys
    drawn: DrawnSamples


class ReusingCall(KeepingCall):
    """A call such as `generate`, on a client that has a cache."""

    def __init__(
        self, connection: Connection, model: str | None, priority: int, timeout_s: float | None, cache: ClientCache
    ) -> None:
        answers = AnswerCache(shared=cache.folder, admits=self._is_recent_enough)
        super().__init__(connection, model, priority, timeout_s, answers)
        self._not_before: dict[str, float] = {}  # by fingerprint
        self._cache, self._fingerprints = cache, PoolFingerprints(connection)
        cache.folder.refresh()

    async def feed(self, rows: list[Row], *, last: bool = False) -> None:
        """A row that has a kept answer goes in as finished."""
        keys, first = self._cache.keys, self.record.counts.queued
        answer_ids = await asyncio.to_thread(self._answer_ids, rows)
        async with self.within_timeout():
            loras = {answer_id.content.lora for answer_id in answer_ids.values()}
            models = {lora: await self._fingerprints.identity(self.record.model, lora) for lora in loras}
        fingerprints = {lora: self._to_look_for(model) for lora, model in models.items()}
        wanted = {
            number: (keys.key(answer_id), fingerprints[answer_id.content.lora])
            for number, answer_id in answer_ids.items()
        }
        old_keys = [old_key(keys, rows[number], answer_id) for number, answer_id in answer_ids.items()]
        found = await asyncio.to_thread(self._answers.find, [*wanted.values()], old_keys)
        reused = {}
        for (number, answer_id), kept in zip(answer_ids.items(), found, strict=True):
            # There is no `retry_failed` here, so a kept failure would stay for good.
            if kept and kept.outcome != FAILED:
                reused[number] = kept
            else:
                rows[number] = with_seed(rows[number], keys.seed_for(answer_id))
                self.keys[first + number] = wanted[number]
        prompts = await self._prompts_of({number: rows[number] for number in reused})
        for number, kept in reused.items():
            body = pack(unpack(kept.body) | prompts[number]) if number in prompts else kept.body
            rows[number] = Row(b"", 0, body, outcome=kept.outcome)
        self.add(rows, last=last)

    def _to_look_for(self, model: ModelIdentity) -> list[str]:
        """Release 0.2 knew a model by samples of its files, so its answers stand only if no file is newer than they."""
        old = [each for each in model.old_fingerprints if each not in model.fingerprints]
        self._not_before |= dict.fromkeys(old, model.files_changed_at)
        return [*model.fingerprints, *old]

    def _is_recent_enough(self, fingerprint: str, kept_at: float) -> bool:
        return kept_at >= self._not_before.get(fingerprint, 0.0)

    def _answer_ids(self, rows: list[Row]) -> dict[int, AnswerId]:
        next_id = partial(self._cache.drawn.next_id, self.record.model, with_old_place=self._answers.has_old_keys())
        return {number: next_id(row) for number, row in enumerate(rows) if row.outcome is None}

    async def _prompts_of(self, requests: dict[int, Row]) -> dict[int, Answer]:
        """They are fetched now, since the outputs may be read after the pool has ended."""
        shown = {number: request for number, request in requests.items() if shows_its_prompt(request)}
        if not shown:
            return {}
        call = LiveCall(self._connection, self.record.model, self.record.priority, None)
        async with self.within_timeout():
            return dict(zip(shown, await rebuilt_prompts(call, [*shown.values()]), strict=True))
