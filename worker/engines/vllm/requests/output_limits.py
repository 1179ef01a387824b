"""Lets vLLM's server lower a request's limit on tokens to the room that its prompt leaves, in place of refusing it.

The server lowers the limit by itself, but only after its tokenizer's own check, which refuses a limit above the
context (or in 0.26, above that room). So for the requests that ask for this, that check is not shown the limit.
"""

from contextvars import ContextVar
from functools import cache
from typing import Any

from ...openai_shapes import LIMIT_NAMES

# Set by the task that serves a request, and inherited by the server's own tasks.
may_lower: ContextVar[bool] = ContextVar("may_lower", default=False)


@cache
def install() -> None:
    """Make the server's request classes heed `may_lower`."""
    from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
    from vllm.entrypoints.openai.completion.protocol import CompletionRequest
    from vllm.entrypoints.openai.responses.protocol import ResponsesRequest

    for request_class in (ChatCompletionRequest, CompletionRequest, ResponsesRequest):
        _hide_limit(request_class)


def _hide_limit(request_class: Any) -> None:
    original = request_class.build_tok_params
    no_limit = {name: None for name in LIMIT_NAMES if name in request_class.model_fields}

    def build_tok_params(request: Any, model_config: Any) -> Any:
        return original(request.model_copy(update=no_limit) if may_lower.get() else request, model_config)

    request_class.build_tok_params = build_tok_params
