"""The samples that a client has drawn, so that a loop gets new ones each time and a new process replays them."""

import threading
from functools import cached_property

from promptmill.protocol.rows import Row
from promptmill.repeats import Repeats, digest_of

from .keys import AnswerId, AnswerKeys, OldPlace, content_of, with_seed
from .old_keys import old_digest


class DrawnSamples:
    """Only a seed or a cache could give the same sample twice, so only they need this. Any thread may use it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()

    def next_id(self, model: str | None, request: Row, *, with_old_place: bool = False) -> AnswerId:
        """The id for one prompt of a call such as `generate`, which counts equal ones over the client's life."""
        content = content_of(request)
        answer_id = AnswerId(content, self._count(model, content.lora, content.digest) if content.is_sampled else 0)
        if with_old_place:
            answer_id = answer_id._replace(old=OldPlace(self._count(model, content.lora, old_digest(request))))
        return self.in_next_round(model, answer_id)

    def in_next_round(self, model: str | None, answer_id: AnswerId) -> AnswerId:
        """The id of a sample that has not been drawn yet. A request that has one right answer keeps its id."""
        content = answer_id.content
        if not content.is_sampled:
            return answer_id
        rounds = self._count(model, content.lora, content.digest, answer_id.earlier, answer_id.row)
        return answer_id._replace(round=rounds) if rounds else answer_id

    def seeded(self, keys: AnswerKeys, model: str | None, request: Row) -> Row:
        """The request with the seed that it would get under a cache."""
        if keys.seed is None or request.outcome is not None:
            return request
        answer_id = self.next_id(model, request)
        return with_seed(request, keys.seed_for(answer_id)) if answer_id.content.is_sampled else request

    def _count(self, *parts: object) -> int:
        digest = digest_of(repr(parts).encode())
        with self._lock:
            return self._repeats.count(digest)

    @cached_property
    def _repeats(self) -> Repeats:
        return Repeats()
