"""Live calls that keep their answers, and that reuse kept ones."""

import asyncio
import uuid
from collections.abc import Sequence
from dataclasses import dataclass, field

from promptmill.protocol.bodies import pack, unpack
from promptmill.protocol.rows import FAILED, Output, Row
from promptmill.repeats import Repeats, digest_of

from ..jobs.live import LiveCall
from ..transport.connection import Connection
from .answer_cache import AnswerCache, entry_for
from .answer_folder import AnswerFolder
from .fingerprints import PoolFingerprints
from .keys import AnswerId, AnswerKeys, content_of, with_seed


class KeepingCall(LiveCall):
    """An answer is on the disk before its caller sees it."""

    def __init__(
        self, connection: Connection, model: str | None, priority: int, timeout_s: float | None, answers: AnswerCache
    ) -> None:
        super().__init__(connection, model, priority, timeout_s)
        self._answers = answers
        self.keys: dict[
            int, tuple[bytes, Sequence[str]]
        ] = {}  # by ticket, each with the fingerprints that were looked for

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


@dataclass
class ClientCache:
    """A client's cache counts equal requests over the client's life, so that a loop gets new samples each time."""

    folder: AnswerFolder
    tenant: str
    seed: int | None
    repeats: Repeats = field(default_factory=Repeats)

    def __post_init__(self) -> None:
        self.keys = AnswerKeys(self.tenant, self.seed, uuid.uuid4().hex)


class ReusingCall(KeepingCall):
    """A call such as `generate`, on a client that has a cache."""

    def __init__(
        self, connection: Connection, model: str | None, priority: int, timeout_s: float | None, cache: ClientCache
    ) -> None:
        super().__init__(connection, model, priority, timeout_s, AnswerCache(shared=cache.folder))
        self._cache, self._fingerprints = cache, PoolFingerprints(connection)
        cache.folder.refresh()

    async def feed(self, rows: list[Row], *, last: bool = False) -> None:
        """A row that has a kept answer goes in as finished."""
        keys, first = self._cache.keys, self.record.counts.queued
        answer_ids = await asyncio.to_thread(self._answer_ids, rows)
        async with self.within_timeout():
            loras = {answer_id.content.lora for answer_id in answer_ids.values()}
            fingerprints = {lora: await self._fingerprints.get(self.record.model, lora) for lora in loras}
        wanted = {
            number: (keys.key(answer_id), fingerprints[answer_id.content.lora])
            for number, answer_id in answer_ids.items()
        }
        found = await asyncio.to_thread(self._answers.find, [*wanted.values()])
        for (number, answer_id), kept in zip(answer_ids.items(), found, strict=True):
            # There is no `retry_failed` here, so a kept failure would stay for good.
            if kept and kept.outcome != FAILED:
                rows[number] = Row(b"", 0, kept.body, outcome=kept.outcome)
            else:
                rows[number], self.keys[first + number] = (
                    with_seed(rows[number], keys.seed_for(answer_id)),
                    wanted[number],
                )
        self.add(rows, last=last)

    def _answer_ids(self, rows: list[Row]) -> dict[int, AnswerId]:
        contents = {number: content_of(row) for number, row in enumerate(rows) if row.outcome is None}
        count, model = self._cache.repeats.count, self.record.model
        return {number: AnswerId(each, count(digest_of(pack([model, *each])))) for number, each in contents.items()}
