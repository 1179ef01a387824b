"""Checks that every engine makes, in the same words, before a request can harm it."""

from collections.abc import Collection, Container
from typing import Any

from promptmill.errors import RequestError, UsageError
from promptmill.protocol.bodies import check_nesting, unpack
from promptmill.protocol.params import Params, SamplingParams, checked

_TOKEN_ID_FIELDS = (
    *("logit_bias", "stop_token_ids", "allowed_token_ids", "logprob_token_ids"),
    *("returned_token_ids", "trace_decode_token_ids"),
)
_CONSTRAINTS = ("json", "regex", "choice", "grammar", "structural_tag")


def read_params(
    packed: bytes, vocab_size: int, also_known: Container[str] = (), kind: type[Params] = SamplingParams
) -> dict[str, Any]:
    try:
        values = unpack(packed)
        check_nesting([values])
        return check_params(values, vocab_size, also_known, kind)
    except (ValueError, TypeError, AttributeError):
        raise RequestError("the parameters are not a mapping from names to values") from None


def check_params(
    values: dict[str, Any], vocab_size: int, also_known: Container[str], kind: type[Params]
) -> dict[str, Any]:
    try:
        params = checked(kind, values, also_known)
    except UsageError as error:
        raise RequestError(error.message) from None
    for name in _TOKEN_ID_FIELDS:
        check_token_ids(name, params.get(name) or (), vocab_size)
    structured = params.get("structured_outputs") or {}
    if not isinstance(structured, dict):
        raise RequestError("structured_outputs: input should be an object")
    for name in _CONSTRAINTS:
        if structured.get(name) is not None and not structured[name]:
            raise RequestError(f"structured_outputs.{name}: it is empty")
    return params


def check_token_ids(name: str, ids: Collection[int], vocab_size: int) -> None:
    if not (worst := min(ids, default=0)) >= 0 or (worst := max(ids, default=0)) >= vocab_size:
        raise RequestError(f"{name}: token id {worst} is outside the vocabulary of {vocab_size:,}")


def room_after(prompt_tokens: int, max_model_len: int) -> int:
    """How many tokens can follow the prompt."""
    if prompt_tokens == 0:
        raise RequestError("the prompt is empty")
    if prompt_tokens >= max_model_len:
        raise RequestError(
            f"the prompt has {prompt_tokens:,} tokens, and the context of {max_model_len:,} "
            "must hold it and at least one more",
            "context_length_exceeded",
        )
    return max_model_len - prompt_tokens


def truncation_length(asked: Any, max_tokens: int | None, max_model_len: int) -> Any:
    """The `truncate_prompt_tokens` of a request to generate. Where it means the whole context, the answer gets room.

    That room is `max_tokens`, or a quarter of the context if the answer has no limit that fits.
    """
    if asked not in (-1, max_model_len):
        return asked
    return max_model_len - (max_tokens if max_tokens and max_tokens < max_model_len else -(-max_model_len // 4))
