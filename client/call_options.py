"""The options that every call takes."""

from collections.abc import Callable, Mapping
from typing import Any, TypedDict

from promptmill.errors import UsageError
from promptmill.protocol.params import SamplingParams

from .progress import QueueProgress

# Set by the calls themselves.
_OWN_FIELDS = ("task", "stream", "trace_headers", "fail_on_length", "is_json")


class RowOptions(TypedDict, total=False):
    lora_request: Any  # ours or vLLM's: one for the call, or one for each prompt
    tokenization_kwargs: Mapping[str, Any] | None
    truncate_prompt_tokens: int | None
    mm_processor_kwargs: Mapping[str, Any] | None


class RequestOptions(RowOptions, total=False):
    model: str | None
    priority: int | None


class StreamOptions(RequestOptions, total=False):
    timeout: float | None


class CallOptions(StreamOptions, total=False):
    use_tqdm: Any
    on_progress: Callable[[QueueProgress], None] | None
    progress_interval: float | None
    cache: bool  # False draws afresh, on a client that has a cache


class GenerateOptions(CallOptions, total=False):
    schema: Any  # a pydantic class or a JSON schema


class ScoreOptions(CallOptions, total=False):
    chat_template: str | None


class TemplateOptions(CallOptions, total=False):
    tools: list[dict[str, Any]] | None
    chat_template: str | None
    chat_template_kwargs: Mapping[str, Any] | None
    chat_template_content_format: str
    add_generation_prompt: bool
    continue_final_message: bool


class ChatOptions(GenerateOptions, TemplateOptions, total=False):
    pass


# A prompt may have these too.
CHAT_OPTIONS = ChatOptions.__optional_keys__ - GenerateOptions.__optional_keys__ | {"mm_processor_kwargs"}


def check_options(options: Mapping[str, Any], allowed: Any) -> None:
    if unknown := options.keys() - allowed.__optional_keys__:
        name = min(unknown)
        is_parameter = allowed in (GenerateOptions, ChatOptions, StreamOptions) and name in SamplingParams.model_fields
        advice = f". Give it in `sampling_params`, as in {{{name!r}: ...}}" if is_parameter else ""
        raise UsageError(f"{name}: this call has no such option{advice}")
    priority = options.get("priority")
    if priority is not None and not (isinstance(priority, int) and abs(priority) < 2**63):
        raise UsageError("priority: give one whole number for the call; lower goes first")
    check_text("model", options.get("model"))
    if not isinstance(options.get("tokenization_kwargs") or {}, Mapping):
        raise UsageError("tokenization_kwargs: give a dict")
    if not isinstance(options.get("cache", True), bool):
        raise UsageError("cache: on a call, give True or False. The folder is given to the Pool or the Client")
    for name in ("timeout", "progress_interval"):
        check_seconds(name, options.get(name))


def check_seconds(name: str, value: object) -> None:
    if value is not None and not (isinstance(value, int | float) and value >= 0):
        raise UsageError(f"{name}: give a number of seconds, from 0")


def check_text(name: str, value: object, most_chars: int = 1024) -> None:
    if value is not None and not (isinstance(value, str) and 0 < len(value) <= most_chars and value.isprintable()):
        raise UsageError(f"{name}: give a string of 1 to {most_chars} printable characters")


def body_fields(options: Mapping[str, Any]) -> dict[str, Any]:
    """What the options put into each request."""
    tokenization = dict(options.get("tokenization_kwargs") or {})
    if options.get("truncate_prompt_tokens") is not None:
        tokenization["truncate_prompt_tokens"] = options["truncate_prompt_tokens"]
    chat = {name: value for name, value in options.items() if name in CHAT_OPTIONS and value is not None}
    fields = {"tokenization": tokenization, "chat": chat, **{name: options.get(name) for name in _OWN_FIELDS}}
    return {name: value for name, value in fields.items() if value}
