"""What every engine does with an OpenAI request before it runs it, and with the response after."""

import contextlib
import json
from typing import Any

from promptmill.errors import RequestError
from promptmill.protocol.bodies import Answer, Body, check_nesting
from promptmill.protocol.openai import ROUTES, TOKENIZE, read_response
from promptmill.protocol.rows import MOST_TOKENS

from .request_checks import truncation_length

DONE = "data: [DONE]\n\n"
LIMIT_NAMES = ("max_completion_tokens", "max_output_tokens", "max_tokens")  # the first that a request has counts
_COMPLETIONS_LIMIT = 16  # OpenAI's default on that route


def read_request(body: Body) -> dict[str, Any]:
    if body.url not in (*ROUTES, TOKENIZE):
        raise RequestError(f"url: {body.url!r:.200} is not one of {', '.join(ROUTES)}")
    try:
        request = json.loads(body.http_body or "")
        json.dumps(request, ensure_ascii=False).encode()
    except UnicodeEncodeError:
        raise RequestError("body: it has half a character (a lone surrogate)") from None
    except (ValueError, RecursionError) as error:
        raise RequestError(f"body: it is not JSON ({error})") from None
    if not isinstance(request, dict):
        raise RequestError("body: it is not a JSON object")
    check_nesting([request])
    if request.get("stream") and not body.stream:
        raise RequestError("stream: a batch cannot stream")
    if body.seed is not None and body.url.endswith(("completions", "responses")):
        request.setdefault("seed", body.seed)
    return request


def fit_to_context(request: dict[str, Any], body: Body, max_model_len: int) -> Answer:
    """Make a line of a file leave room for its answer. Returns the note for that answer, if its limit is too high."""
    if not (body.fit_to_context and (body.url or "").endswith(("completions", "responses"))):
        return Answer()
    default = _COMPLETIONS_LIMIT if body.url == "/v1/completions" else None
    limit = next((request[name] for name in LIMIT_NAMES if isinstance(request.get(name), int)), default)
    if "truncate_prompt_tokens" in request:
        request["truncate_prompt_tokens"] = truncation_length(request["truncate_prompt_tokens"], limit, max_model_len)
    return Answer(note="limit_lowered") if limit and limit >= max_model_len else Answer()


def to_answer(status: int, text: str) -> Answer:
    """With the token counts of its usage, if it has one. Another's server may have sent any text."""
    answer = Answer(response=(status, text))
    last_event = text.removesuffix(DONE).rpartition("\ndata: ")[2]
    with contextlib.suppress(ValueError, KeyError, TypeError, AttributeError, RecursionError):
        response = read_response(text if text.startswith("{") else last_event)
        reasons = [choice["finish_reason"] for choice in response.get("choices", ())]
        whole = response.get("response", response)  # in a stream of the Responses API, it is inside the last event
        answer["cut"] = "length" in reasons or whole.get("status") == "incomplete"
        usage = whole["usage"]
        answer["prompt_tokens"], answer["cached_tokens"], answer["output_tokens"] = token_counts(usage)
    return answer


def token_counts(usage: dict[str, Any]) -> tuple[int, int, int]:
    """Those of the prompt, of its cached part and of the output. The Responses API has other names for them."""
    details = usage.get("prompt_tokens_details") or usage.get("input_tokens_details") or {}
    return (
        _as_count(usage.get("prompt_tokens") or usage.get("input_tokens")),
        _as_count(details.get("cached_tokens")),
        _as_count(usage.get("completion_tokens") or usage.get("output_tokens")),
    )


def _as_count(value: object) -> int:
    """Anything that a message could not carry counts as none."""
    return int(value) if isinstance(value, int | float) and 0 <= value <= MOST_TOKENS else 0
