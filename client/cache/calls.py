"""Live calls that keep their answers, and that reuse kept ones."""

import asyncio
import uuid
from collections.abc import Sequence
from dataclasses import dataclass, field

from promptmill.protocol.bodies import pack, unpack
from promptmill.protocol.rows import FAILED, Output, Row
from promptmill.repeats import Occurrences

from ..jobs.live import LiveCall
from ..transport.connection import Connection
from .answer_cache import KeptAnswers, to_keep
from .answer_folder import AnswerFolder
from .fingerprints import PoolStamps
from .keys import Draw, Keys, content_of, with_seed


class KeepingCall(LiveCall):
    """An answer is on the disk before its caller sees it."""

    def __init__(
        self, connection: Connection, model: str | None, priority: int, timeout_s: float | None, kept: KeptAnswers
    ) -> None:
        super().__init__(connection, model, priority, timeout_s)
        self._kept = kept
        self.keys: dict[int, tuple[bytes, Sequence[str]]] = {}  # by ticket, each with the stamps that were looked for

    async def next_outputs(self, wait_s: float | None = None) -> list[Output] | None:
        """As `LiveCall.next_outputs`."""
        outputs = await super().next_outputs(wait_s)
        await self.keep(outputs or [])
        return outputs

    async def keep(self, outputs: list[Output]) -> None:
        """Keep the answers of those outputs that have a key."""
        keyed = [(*self.keys.pop(output.ticket), output.body) for output in outputs if output.ticket in self.keys]
        if keyed:
            answers = (to_keep(key, unpack(body), body, stamps) for key, stamps, body in keyed)
            await asyncio.shield(asyncio.to_thread(self._kept.add, answers))


@dataclass
class ClientCache:
    """A client's cache. It counts equal requests over the client's life, so that a loop gets new samples each time."""

    folder: AnswerFolder
    tenant: str
    seed: int | None
    occurrences: Occurrences = field(default_factory=Occurrences)

    def __post_init__(self) -> None:
        self.keys = Keys(self.tenant, self.seed, uuid.uuid4().hex)


class ReusingCall(KeepingCall):
    """A call such as `generate`, on a client that has a cache."""

    def __init__(
        self, connection: Connection, model: str | None, priority: int, timeout_s: float | None, cache: ClientCache
    ) -> None:
        super().__init__(connection, model, priority, timeout_s, KeptAnswers(shared=cache.folder))
        self._cache, self._stamps = cache, PoolStamps(connection)
        cache.folder.refresh()

    async def feed(self, rows: list[Row], *, last: bool = False) -> None:
        """A row that has a kept answer goes in as finished."""
        keys, first = self._cache.keys, self.record.counts.queued
        draws = await asyncio.to_thread(self._draws, rows)
        async with self.within_timeout():
            loras = {draw.content.lora for draw in draws.values()}
            stamps = {lora: await self._stamps.get(self.record.model, lora) for lora in loras}
        wanted = {number: (keys.key(draw), stamps[draw.content.lora]) for number, draw in draws.items()}
        found = await asyncio.to_thread(self._kept.find, [*wanted.values()])
        for (number, draw), kept in zip(draws.items(), found, strict=True):
            # There is no `retry_failed` here, so a kept failure would stay for good.
            if kept and kept.outcome != FAILED:
                rows[number] = Row(b"", 0, kept.body, outcome=kept.outcome)
            else:
                rows[number], self.keys[first + number] = with_seed(rows[number], keys.seed_for(draw)), wanted[number]
        self.add(rows, last=last)

    def _draws(self, rows: list[Row]) -> dict[int, Draw]:
        contents = {number: content_of(row) for number, row in enumerate(rows) if row.outcome is None}
        count, model = self._cache.occurrences.count, self.record.model
        return {number: Draw(each, count(pack([model, *each]))) for number, each in contents.items()}
