"""A request whose `n` or `max_tokens` has changed takes its kept samples to the worker, which adds what they lack.

Which answer is taken depends only on the limits that it was made under. Going by how its samples ended would favour
short ones.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from promptmill.protocol import limits
from promptmill.protocol.bodies import pack, unpack
from promptmill.protocol.rows import Row

from .answer_cache import AnswerCache
from .answer_file import CacheEntry
from .keys import SAMPLE_KEY_BYTES, max_tokens_in

KeptFields = dict[str, Any]  # of a `KeptSamples`


class _Candidate(NamedTuple):
    """Of two, the greater saves more."""

    is_whole: bool  # it had the same `max_tokens`
    cut_at: int
    samples: int


def find_kept_samples(
    cache: AnswerCache, keys: Sequence[bytes], fingerprints: Sequence[str]
) -> list[KeptFields | None]:
    """For keys that have no answer. `fingerprints` are as for `AnswerCache.find`, with today's two first."""
    related: dict[bytes, list[CacheEntry]] = {}
    for entry in cache.find_by_prefix([key[:SAMPLE_KEY_BYTES] for key in keys]) if keys else ():
        if entry.fingerprint in fingerprints[:2]:
            related.setdefault(entry.key[:SAMPLE_KEY_BYTES], []).append(entry)
    return [_best(related.get(key[:SAMPLE_KEY_BYTES], ()), max_tokens_in(key)) for key in keys]


def with_kept_samples(request: Row, kept: KeptFields | None) -> Row:
    """The request as it is, if there are none or if they would make it too large."""
    if kept is None:
        return request
    body = pack(unpack(request.body) | {"kept": kept})
    return request._replace(body=body) if len(body) <= limits.REQUEST_BYTES else request


def without_kept_samples(request: Row) -> Row:
    """For a request that goes to another model than made them."""
    return request._replace(body=pack({name: value for name, value in unpack(request.body).items() if name != "kept"}))


def _best(entries: Sequence[CacheEntry], wanted: str) -> KeptFields | None:
    """`wanted` is the request's `max_tokens`, which is no number if it has none."""
    candidates: dict[_Candidate, KeptFields] = {}
    for entry in entries:
        answer, earlier = unpack(entry.body), max_tokens_in(entry.key)
        is_raised = earlier.isdigit() and not (wanted.isdigit() and int(wanted) <= int(earlier))
        scores_its_prompt = "prompt_logprobs" in answer or "prompt_token_id_logprobs" in answer
        if "outputs" in answer and (is_raised or earlier == wanted) and not scores_its_prompt:
            cut_at = int(earlier) if is_raised else None
            candidates[_Candidate(not is_raised, cut_at or 0, len(answer["outputs"]))] = {
                "samples": answer["outputs"],
                "cut_at": cut_at,
                "prompt_tokens": answer["prompt_tokens"],
                "made_by": entry.fingerprint,
            }
    return candidates[max(candidates)] if candidates else None
