"""A request whose `n` or `max_tokens` has changed takes its kept samples to the worker, which adds what they lack.

Which answer is taken depends only on the limits that it was made under. Going by how its samples ended would favour
short ones.
"""

import math
from collections.abc import Sequence
from typing import Any

from promptmill.protocol import limits
from promptmill.protocol.bodies import pack, unpack
from promptmill.protocol.rows import Row

from .answer_cache import AnswerCache
from .answer_file import CacheEntry
from .keys import SAMPLE_KEY_BYTES, max_tokens_in

KeptFields = dict[str, Any]  # of a `KeptSamples`


def find_kept_samples(
    cache: AnswerCache, keys: Sequence[bytes], fingerprints: Sequence[str]
) -> list[KeptFields | None]:
    """For keys that have no answer. `fingerprints` are as for `AnswerCache.find`, with today's two first."""
    related: dict[bytes, list[CacheEntry]] = {}
    for entry in cache.find_by_prefix([key[:SAMPLE_KEY_BYTES] for key in keys]) if keys and fingerprints else ():
        related.setdefault(entry.key[:SAMPLE_KEY_BYTES], []).append(entry)

    def best(key: bytes) -> KeptFields | None:
        newest_first = reversed(related.get(key[:SAMPLE_KEY_BYTES], ()))
        usable = filter(None, (_samples_for(key, entry, fingerprints) for entry in newest_first))
        return max(usable, key=lambda kept: (kept["cut_at"] or math.inf, len(kept["samples"])), default=None)

    return [*map(best, keys)]


def with_kept_samples(request: Row, kept: KeptFields | None) -> Row:
    """The request as it is, if there are none or if they would make it too large."""
    if kept is None:
        return request
    body = pack(unpack(request.body) | {"kept": kept})
    return request._replace(body=body) if len(body) <= limits.REQUEST_BYTES else request


def without_kept_samples(request: Row) -> Row:
    """For a request that goes to another model than made them."""
    return request._replace(body=pack({name: value for name, value in unpack(request.body).items() if name != "kept"}))


def _samples_for(key: bytes, entry: CacheEntry, fingerprints: Sequence[str]) -> KeptFields | None:
    """None unless the entry is of today's model, and neither its `max_tokens` nor its context was longer."""
    model, answer = fingerprints[0], unpack(entry.body)
    if "outputs" not in answer or "prompt_logprobs" in answer or "prompt_token_id_logprobs" in answer:
        return None
    lower_limits = []
    if entry.fingerprint not in fingerprints[:2]:
        # An answer that has met the end of the context has that length after its model's fingerprint.
        context = entry.fingerprint.removeprefix(f"{model}|")
        if not _is_lower(context, fingerprints[1].removeprefix(f"{model}|")):
            return None
        lower_limits.append(int(context) - answer["prompt_tokens"])
    if (max_tokens := max_tokens_in(entry.key)) != max_tokens_in(key):
        if not _is_lower(max_tokens, max_tokens_in(key)):
            return None
        lower_limits.append(int(max_tokens))
    cut_at = min(lower_limits, default=None)
    return {"samples": answer["outputs"], "cut_at": cut_at, "prompt_tokens": answer["prompt_tokens"], "made_by": model}


def _is_lower(limit: str, other: str) -> bool:
    """Text that is no number stands for no limit."""
    return limit.isdigit() and not (other.isdigit() and int(other) <= int(limit))
