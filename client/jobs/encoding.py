"""From a caller's prompts and parameters to rows. A prompt that cannot be sent becomes a failed row."""

import dataclasses
import hashlib
import json
import os
from array import array
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from functools import cache, partial
from itertools import chain, count, islice, repeat
from typing import Any, NamedTuple, TypeAlias

import msgpack

from promptmill.errors import RequestError, UsageError
from promptmill.packing import Packer
from promptmill.protocol import limits, media, openai
from promptmill.protocol.bodies import SCORING_TASKS, error_body, unpack
from promptmill.protocol.choices import check_count, checked_choices
from promptmill.protocol.params import Params, PoolingParams, SamplingParams, checked, given
from promptmill.protocol.prefix import prefix_key
from promptmill.protocol.rows import FAILED, Row

from ..call_options import CHAT_OPTIONS, body_fields
from ..lora import check_lora
from .from_tables import cleaned_chat, cleaned_params, row_of_params

Prompt: TypeAlias = str | Sequence[int] | Mapping[str, Any]
Prompts: TypeAlias = Prompt | Iterable[Prompt]
# Or vLLM's own SamplingParams, which cannot be named here without importing vLLM.
ParamsLike: TypeAlias = SamplingParams | Mapping[str, Any] | Any | None

_PROMPT_KEYS = frozenset(
    {"prompt", "prompt_token_ids", "messages", "cache_salt", "multi_modal_data", "query", "document", "documents"}
)
# Fields of vLLM's parameters that are about its own workings.
_NOT_SENT = frozenset({"output_kind", "skip_clone", "output_text_buffer_length"})

HEAD_START_ROWS = 1024
_LONG_LIST = 4 * HEAD_START_ROWS
_SHORT_ROW_BYTES = 512


class Packed(NamedTuple):
    params: bytes
    model_defaults: bool
    max_tokens: int
    is_pooling: bool


@dataclasses.dataclass(slots=True)
class Continued:
    """A prompt with the continuations or the choices that are to be scored after it."""

    prompt: Any
    continuations: Any


def row_seed(*parts: object) -> int:
    """A seed for one row. It has 62 bits, since vLLM adds each sample's number to it."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()) >> 2


def seeds_from(seed: int | None, *context: object) -> Iterator[int] | None:
    """A seed for each row in turn. Unlike a generator, several threads may draw from it."""
    return None if seed is None else map(partial(row_seed, seed, *context), count())


def is_one_prompt(prompts: object) -> bool:
    if isinstance(prompts, list | tuple):
        return bool(prompts) and isinstance(prompts[0], int)
    return isinstance(prompts, str | Mapping)


def refuse_tables(name: str, given: Any) -> None:
    """Going through a table gives the names of its columns, which would run as if they were prompts."""
    if isinstance(given, Mapping):
        lists = [given[key] for key in given.keys() & {"messages", "prompt_token_ids", "multi_modal_data"}]
        is_prompt = any(not (isinstance(each, list) and each and isinstance(each[0], list)) for each in lists)
        has_columns = all(isinstance(each, Sized) and not isinstance(each, str | bytes) for each in given.values())
        is_table = bool(given) and has_columns and not is_prompt
    else:
        is_table = hasattr(type(given), "columns") or hasattr(type(given), "column_names")
    if is_table:
        raise UsageError(
            f'{name}: this {type(given).__name__} holds columns. Give one of them, such as table["prompt"], or a list'
        )


def rows_of(
    prompts: Prompts,
    params: ParamsLike | Iterable[ParamsLike],
    options: Mapping[str, Any],
    seeds: Iterable[int] | None = None,
    metadata: Any = None,
) -> Iterator[Row]:
    """A call's rows, made lazily. `metadata` is a value for each prompt, or one dict or text for them all."""
    fields = body_fields(options)
    is_pooling = "task" in options and options["task"] not in SCORING_TASKS
    pairs = _pair_up(prompts, params, PoolingParams if is_pooling else SamplingParams)
    if json_schema := options.get("json_schema"):
        pairs = ((prompt, _following(json_schema, its_params)) for prompt, its_params in pairs)
    lora = options.get("lora_request")
    loras: Any = (
        repeat(lora and check_lora(lora)) if not isinstance(lora, Iterable) else [x and check_lora(x) for x in lora]
    )
    if is_one_prompt(prompts) or isinstance(metadata, Mapping | str | bytes) or not isinstance(metadata, Iterable):
        metadata = repeat(metadata)
    for name, values in (("metadata", metadata), ("lora_request", loras)):
        _check_count(name, values, prompts)

    def rows() -> Iterator[Row]:
        each_seed: Iterator[int | None] = repeat(None) if seeds is None else iter(seeds)
        for ((prompt, its_params), its_lora), its_metadata in _with_each(
            _with_each(pairs, loras, "lora_request"), metadata, "metadata"
        ):
            own = {"seed": seed} if (seed := next(each_seed)) is not None else {}
            yield encode_row(prompt, its_params, fields | own | ({"lora": its_lora} if its_lora else {}), its_metadata)

    return rows()


def head_start(rows: Iterator[Row], total: int) -> tuple[list[Row], Iterator[Row]]:
    """Rows to keep the engines busy while a long list is encoded, and the rest.

    They miss the sort by prefix, so they go only if they are too short to have much to share.
    """
    head = list(islice(rows, HEAD_START_ROWS if total >= _LONG_LIST else 0))
    if sum(len(row.body) for row in head) <= _SHORT_ROW_BYTES * len(head):
        return head, rows
    return [], chain(head, rows)


def _check_count(name: str, values: Any, prompts: Any) -> None:
    wanted = 1 if is_one_prompt(prompts) else len(prompts) if isinstance(prompts, Sized) else None
    if wanted is not None and isinstance(values, Sized) and len(values) != wanted:
        raise UsageError(f"{name}: there are {len(values)} for {wanted} prompts")


def _pair_up(prompts: Prompts, params: Any, kind: type[Params]) -> Iterator[tuple[Any, Any]]:
    """Each prompt with its parameters. Whatever is wrong with the call as a whole is raised at once."""
    refuse_tables("prompts", prompts)
    many: Any = [prompts] if is_one_prompt(prompts) else prompts
    if isinstance(many, bytes) or not isinstance(many, Iterable):
        raise UsageError(f"prompts: give a prompt or an iterable of them, not {type(prompts).__name__}")
    name = "pooling_params" if kind is PoolingParams else "sampling_params"
    if isinstance(params, Params | Mapping | str) or not isinstance(params, Iterable):
        try:
            packed = pack_params(params)
            if isinstance(params, Mapping):
                checked(kind, {str(key): value for key, value in unpack(packed.params).items()})
            return zip(many, repeat(packed))
        except (UsageError, RequestError) as error:
            raise UsageError(f"{name}: {error.message}") from None
    _check_count(name, params, prompts)
    return _with_each(many, map(row_of_params, params), name)


def _following(json_schema: Mapping[str, Any], params: ParamsLike) -> ParamsLike:
    """The parameters, with a constraint to the schema. Bad ones are left as they are, to fail their row."""
    try:
        packed = pack_params(params)
    except RequestError:
        return params
    values = unpack(packed.params) | {"structured_outputs": {"json": json_schema}}
    return packed._replace(params=pack_params(values).params)


def _with_each(items: Iterable[Any], values: Iterable[Any], name: str) -> Iterator[tuple[Any, Any]]:
    remaining, missing = iter(values), object()
    for item in items:
        if (value := next(remaining, missing)) is missing:
            raise UsageError(f"{name}: it ran out before the prompts did")
        yield item, value


def pack_params(params: ParamsLike) -> Packed:
    if isinstance(params, Packed):
        return params
    is_plain = params is None or isinstance(params, dict | Mapping)
    if is_plain:
        values: Any = params or {}
    elif isinstance(params, Params):
        values = given(params)
    elif hasattr(params, "__struct_fields__"):
        kind: Any = type(params)
        values = {k: v for k, default in _defaults(kind) if _differs(v := getattr(params, k), default)}
    else:
        raise RequestError(f"give SamplingParams or a dict, not {type(params).__name__}")
    # They are sorted, or equal jobs would have other digests.
    in_order = {name: values[name] for name in sorted(values, key=str) if name not in _NOT_SENT}
    packed = pack_fields(in_order)
    if is_plain and (cleaned := cleaned_params(in_order, packed)) is not in_order:
        in_order, packed = cleaned, pack_fields(cleaned)
    is_pooling = type(params).__name__ == "PoolingParams"  # ours or vLLM's
    return Packed(packed, is_plain, _limit_of(in_order.get("max_tokens")), is_pooling)


def encode_row(prompt: Any, params: ParamsLike, options: Mapping[str, Any], metadata: Any = None) -> Row:
    """`options` are fields of the request's body that the caller sets."""
    packed_metadata = b""
    try:
        if metadata is not None:
            packed_metadata = _within_limit(pack_value("metadata", metadata), 0)
        packed = pack_params(params)
        body = _body(prompt, options)
        body["params"] = packed.params
        if packed.model_defaults:
            body["model_defaults"] = True
        if packed.is_pooling:
            body.setdefault("task", "encode")
        encoded = pack_fields(body)
        if "messages" in body and (cleaned := cleaned_chat(body, encoded)) is not body:
            body, encoded = cleaned, pack_fields(cleaned)
        return Row(_key(body), packed.max_tokens, _within_limit(encoded, len(packed_metadata)), packed_metadata)
    except RequestError as error:
        return Row(b"", 0, error_body(error.code, error.message), packed_metadata, FAILED)


def openai_row(url: str, request: Mapping[str, Any], options: Mapping[str, Any], metadata: Any = None) -> Row:
    """A request to OpenAI's API. The worker checks it."""
    fields = {"task": "http", "url": openai.ALIASES.get(url, url), "http_body": json.dumps(request), "params": b"\x80"}
    packed_metadata = b"" if metadata is None else pack_value("metadata", metadata)
    try:
        body = _within_limit(pack_fields({**options, **fields}), len(packed_metadata))
    except RequestError as error:
        return failed_row(error.code, error.message, metadata)
    prompt = request.get("prompt", request.get("input"))
    alike = {"messages": request.get("messages"), "chat": request, "prompt": prompt, "query": request.get("query")}
    limit = next(filter(None, map(request.get, ("max_completion_tokens", "max_tokens", "max_output_tokens"))), 0)
    return Row(_key({**options, **alike}), _limit_of(limit), body, packed_metadata)


def failed_row(code: str, message: str, metadata: Any) -> Row:
    return Row(b"", 0, error_body(code, message), pack_value("metadata", metadata), FAILED)


def pack_fields(fields: dict[str, Any]) -> bytes:
    try:
        return _PACKER.pack(fields)
    except (ValueError, TypeError, OverflowError, RecursionError):
        for name, value in fields.items():  # to find which one it is
            pack_value(str(name), [name, value])
        raise RequestError("the request is nested too deeply") from None


def pack_value(name: str, value: Any) -> bytes:
    try:
        packed: bytes = msgpack.packb(value, default=_plain)
    except UnicodeEncodeError as error:
        raise RequestError(f"{name}: {error.object[error.start]!a} is half a character (a lone surrogate)") from None
    except (ValueError, RecursionError):
        raise RequestError(f"{name}: it is nested more than {limits.NESTING} levels deep") from None
    except (TypeError, OverflowError) as error:
        raise RequestError(f"{name}: {error}") from None
    return packed


def _limit_of(max_tokens: Any) -> int:
    return int(max_tokens) if isinstance(max_tokens, int) and 0 < max_tokens < 2**31 else 0


def _body(prompt: Any, options: Mapping[str, Any]) -> dict[str, Any]:
    if isinstance(prompt, str):
        return {"prompt": prompt, **options}
    if isinstance(prompt, Continued):
        return _body(prompt.prompt, options) | {"continuations": _continuations(prompt.continuations, options)}
    if hasattr(prompt, "as_py"):  # an item of an Arrow array
        return _body(prompt.as_py(), options)
    if isinstance(prompt, list | tuple) and prompt and isinstance(prompt[0], Mapping):
        raise RequestError('outside `chat`, give a conversation as {"messages": [...]}')
    if hasattr(prompt, "tolist") or isinstance(prompt, list | tuple):
        return {"prompt_token_ids": prompt, **options}
    if not isinstance(prompt, Mapping):
        raise RequestError(f"a prompt is text, token ids or a dict, not {type(prompt).__name__}")
    if unknown := prompt.keys() - _PROMPT_KEYS - CHAT_OPTIONS:
        raise RequestError(f"a prompt has no key {min(map(str, unknown))!r}")
    body = {**options, **{key: value for key, value in prompt.items() if key in _PROMPT_KEYS}}
    if "multi_modal_data" in body:
        body["multi_modal_data"] = media.pack_arrays(body["multi_modal_data"])
    if chat := {key: value for key, value in prompt.items() if key in CHAT_OPTIONS}:
        body["chat"] = {**options.get("chat", {}), **chat}
    return body


def _continuations(given: Any, options: Mapping[str, Any]) -> list[Any]:
    if options["task"] == "choose":
        return checked_choices(given)
    if not (isinstance(given, list | tuple) and all(isinstance(each, str | list | tuple) for each in given)):
        raise RequestError("a continuation is text or token ids")
    check_count(given)
    return list(given)


def _key(body: dict[str, Any]) -> bytes:
    """A prompt of the wrong type gets no key, and the worker says what is wrong with it."""
    try:
        if (token_ids := body.get("prompt_token_ids")) is not None:
            text = array("I", token_ids).tobytes()
        elif (messages := body.get("messages")) is not None:
            tools = body.get("chat", {}).get("tools") or ""
            text = "".join([str(tools), *(f"{turn['role']}\n{turn.get('content')}\n" for turn in messages)]).encode()
        else:
            text = (body.get("prompt") or body["query"]).encode()
        return prefix_key(text, f"{body.get('lora') or ''}{body.get('cache_salt') or ''}".encode())
    except (TypeError, KeyError, AttributeError, OverflowError, RecursionError, UnicodeError):
        return b""


def _within_limit(packed: bytes, more_bytes: int) -> bytes:
    if (size := len(packed) + more_bytes) > limits.REQUEST_BYTES:
        raise RequestError(f"the request has {size:,} bytes, over the limit of {limits.REQUEST_BYTES:,}", "too_large")
    return packed


def _plain(value: Any) -> Any:
    if isinstance(value, int):
        raise OverflowError("the number does not fit 64 bits")
    if hasattr(value, "as_py"):
        return value.as_py()
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if media.is_image(value):
        return media.pack_image(value)
    if hasattr(value, "tolist"):  # NumPy's and torch's arrays and numbers
        return value.tolist()
    if hasattr(value, "to_list"):  # a list in a cell of polars
        return value.to_list()
    if hasattr(value, "__struct_fields__"):  # such as vLLM's LateChunkingParams
        return {name: getattr(value, name) for name in value.__struct_fields__}
    if dataclasses.is_dataclass(value):  # such as vLLM's StructuredOutputsParams
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value) if field.init}
    raise TypeError(f"a {type(value).__name__} cannot be sent")


_PACKER = Packer(default=_plain)


@cache
def _defaults(kind: Any) -> list[tuple[str, Any]]:
    """vLLM's defaults, but for `max_tokens`: its 16 has to be sent, since our default is no limit."""
    blank = kind(max_tokens=None) if "max_tokens" in kind.__struct_fields__ else kind()
    return [(k, getattr(blank, k)) for k in kind.__struct_fields__ if not k.startswith("_") and k not in _NOT_SENT]


def _differs(value: Any, default: Any) -> bool:
    return value is not None if default is None else bool(value != default)
