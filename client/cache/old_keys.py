"""The keys and the seeds of release 0.2, by which its answers are still found and its half-done runs finish."""

from promptmill.protocol.bodies import pack, unpack
from promptmill.protocol.rows import Row
from promptmill.repeats import digest_of

from ..jobs.encoding import row_seed
from .keys import AnswerId, AnswerKeys


def old_digest(request: Row) -> bytes:
    """It was of the request's bytes, so it told `1` from `1.0`, and had `n` and `max_tokens` in it."""
    body = unpack(request.body)
    return digest_of(pack({name: value for name, value in body.items() if name not in ("seed", "lora")}))


def old_key(keys: AnswerKeys, request: Row, answer_id: AnswerId) -> bytes | None:
    """None if that release cannot have kept this answer."""
    if answer_id.old is None or answer_id.round:
        return None
    is_volatile = answer_id.content.is_volatile
    parts = [keys.tenant, str(keys.seed), keys.run_id if is_volatile else "", *_old_id(request, answer_id)]
    return (b"r" if is_volatile else b"a") + digest_of(pack(parts))


def old_seed(keys: AnswerKeys, request: Row, answer_id: AnswerId) -> int | None:
    """None unless that release began the run, and with a seed."""
    if keys.seed is None or not (answer_id.old and answer_id.old.gives_the_seed):
        return None
    return row_seed(keys.seed, *_old_id(request, answer_id))


def _old_id(request: Row, answer_id: AnswerId) -> tuple[bytes, int, bytes, str, int]:
    assert answer_id.old
    earlier, row, branch, _ = answer_id.old
    return old_digest(request), earlier, row, branch, answer_id.attempt
