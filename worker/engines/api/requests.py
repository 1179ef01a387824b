"""From one of our requests to a call of the server. Whatever cannot be sent is refused by name, and never dropped."""

import base64
import json
from typing import Any

from msgpack import ExtType

from promptmill.errors import RequestError
from promptmill.protocol.bodies import Body
from promptmill.protocol.openai import TOKENIZE
from promptmill.protocol.params import Params, PoolingParams, SamplingParams

from .. import openai_shapes, request_checks
from .caller import Call
from .discovery import CHAT, COMPLETIONS, EMBEDDINGS, RemoteModel

_OPENAI_TAKES = frozenset(
    {"n", "presence_penalty", "frequency_penalty", "temperature", "top_p", "seed", "stop", "max_tokens", "logit_bias"}
    | {"tools", "response_format", "dimensions"}
)
# A server may ignore a field that it does not know, so only these are sent, and only to vLLM.
_VLLM_TAKES = _OPENAI_TAKES | (
    {"top_k", "min_p", "repetition_penalty", "min_tokens", "ignore_eos", "stop_token_ids", "allowed_token_ids"}
    | {"skip_special_tokens", "spaces_between_special_tokens", "include_stop_str_in_output", "structured_outputs"}
    | {"chat_template", "chat_template_kwargs", "add_generation_prompt", "continue_final_message"}
    | {"mm_processor_kwargs", "truncate_prompt_tokens", "add_special_tokens", "use_activation"}
)
_VLLM_CHATS_TAKE = _VLLM_TAKES | {"bad_words", "thinking_token_budget"}
_CHAT_DEFAULTS = {
    "add_generation_prompt": True,
    "continue_final_message": False,
    "chat_template_content_format": "auto",
}
# vLLM's server would fill these in from the model's generation config.
_FROM_THE_MODEL = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")
_SEEDS = 2**31  # Some servers take no more.
ANY_VOCABULARY = 2**31


def to_call(body: Body, model: RemoteModel) -> Call:
    """Raises a RequestError for what this server cannot do."""
    if body.lora:
        raise _unsupported("lora_request", "give the name under which the server has the adapter as the model")
    if body.multi_modal_data:
        raise _unsupported("multi_modal_data", "put images into the messages of a chat")
    if body.task == "http":
        route, request = _as_given(body, model)
    elif body.task == "generate":
        route, request = _generation(body, model)
    elif body.task in ("embed", "encode"):
        route, request = _embedding(body, model)
    else:
        raise _unsupported(f"the task {body.task}", "it can generate, chat and embed")
    # The salt keeps tenants apart in vLLM's cache, and other servers refuse it.
    salt = request.pop("cache_salt", body.cache_salt)
    if salt and model.is_on_vllm:
        request["cache_salt"] = salt
    try:
        json.dumps(request, allow_nan=False)
    except (TypeError, ValueError) as error:
        raise RequestError(f"the request cannot be sent as JSON: {error}") from None
    return Call(route, request | {"model": model.name})


def for_older_vllm(call: Call, model: RemoteModel) -> Call | None:
    """Another form of a call that was rejected. Older versions refuse a limit of the whole context, and take a null."""
    fills_the_context = model.is_on_vllm and call.body and call.body.get("max_tokens", 0) == model.max_model_len
    return Call(call.route, {**(call.body or {}), "max_tokens": None}) if fills_the_context else None


def _as_given(body: Body, model: RemoteModel) -> tuple[str, dict[str, Any]]:
    if body.url == TOKENIZE:
        raise _unsupported("tokenize", "it has no tokenizer here")
    route = (body.url or "").removeprefix("/v1")
    seed = _seed(body, model) if route in (CHAT, COMPLETIONS) or model.is_on_vllm else None
    request = openai_shapes.read_request(body.model_copy(update={"seed": seed}))
    if route == CHAT and "max_tokens" in request:
        request.setdefault(model.chat_limit_name, request.pop("max_tokens"))
    return route, request


def _generation(body: Body, model: RemoteModel) -> tuple[str, dict[str, Any]]:
    is_chat = body.messages is not None
    params = request_checks.read_params(body.params, ANY_VOCABULARY)
    request = _without_defaults(params, SamplingParams)
    if model.is_on_vllm:
        for name in _FROM_THE_MODEL:
            if params.get(name) is not None or not body.model_defaults:
                request[name] = params.get(name, SamplingParams.model_fields[name].default)
    else:
        # Another server's defaults may differ from ours, so those that a row's own values give are sent.
        request |= {name: params[name] for name in ("temperature", "top_p") if name in params and body.model_defaults}
        if "structured_outputs" in request:
            request["response_format"] = _response_format(request.pop("structured_outputs"))
    if is_chat:
        request |= {name: value for name, value in (body.chat or {}).items() if value != _CHAT_DEFAULTS.get(name)}
    request |= body.tokenization or {}
    _refuse_unknown(request, model, is_chat=is_chat)

    if (seed := request.get("seed", _seed(body, model))) is not None:
        request["seed"] = seed
    if "truncate_prompt_tokens" in request and model.max_model_len:
        asked, limit = request["truncate_prompt_tokens"], request.get("max_tokens")
        request["truncate_prompt_tokens"] = request_checks.truncation_length(asked, limit, model.max_model_len)
    if model.is_on_vllm:
        request["return_token_ids"] = True
    if not is_chat:
        # Left out, the limit would be 16 on this route. vLLM lowers it to what the context has room for.
        if not request.setdefault("max_tokens", model.max_model_len):
            advice = "give one, or else send a chat (--chat)"
            raise RequestError(
                f"max_tokens: without it this server ends raw text at 16 tokens, so {advice}", "unsupported"
            )
        return COMPLETIONS, request | {"prompt": body.prompt_token_ids or body.prompt}
    if "max_tokens" in request:
        request[model.chat_limit_name] = request.pop("max_tokens")
    return CHAT, request | {"messages": list(map(_with_images_as_urls, body.messages or ()))}


def _embedding(body: Body, model: RemoteModel) -> tuple[str, dict[str, Any]]:
    params = request_checks.read_params(body.params, ANY_VOCABULARY, kind=PoolingParams)
    request = _without_defaults(params, PoolingParams) | (body.tokenization or {})
    if (task := request.pop("task", "embed")) != "embed":
        raise _unsupported(f"the task {task}", "it can generate, chat and embed")
    if body.messages is not None:
        raise _unsupported("messages", "it embeds only text and token ids")
    _refuse_unknown(request, model, is_chat=False)
    return EMBEDDINGS, request | {"input": body.prompt_token_ids or body.prompt, "encoding_format": "float"}


def _without_defaults(params: dict[str, Any], kind: type[Params]) -> dict[str, Any]:
    return {name: value for name, value in params.items() if value != kind.model_fields[name].default}


def _refuse_unknown(request: dict[str, Any], model: RemoteModel, *, is_chat: bool) -> None:
    on_vllm = _VLLM_CHATS_TAKE if is_chat else _VLLM_TAKES
    if unknown := request.keys() - (on_vllm if model.is_on_vllm else _OPENAI_TAKES):
        raise _unsupported(min(unknown), "leave it out, or send OpenAI batch lines, whose fields go as they are")


def _seed(body: Body, model: RemoteModel) -> int | None:
    """The seed that we have made for the row, in a form that the server takes."""
    if body.seed is None or not model.takes_seeds:
        return None
    return body.seed if model.is_on_vllm else body.seed % _SEEDS


def _response_format(constraint: dict[str, Any]) -> dict[str, Any]:
    given = {name: value for name, value in constraint.items() if value}
    if unknown := given.keys() - {"json", "json_object"}:
        raise _unsupported(f"structured_outputs.{min(unknown)}", "give a JSON schema")
    if "json" not in given:
        return {"type": "json_object" if given else "text"}
    try:
        schema = json.loads(given["json"]) if isinstance(given["json"], str) else given["json"]
    except ValueError as error:
        raise RequestError(f"structured_outputs.json: it is not JSON ({error})") from None
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": _closed(schema), "strict": True}}


def _closed(schema: Any) -> Any:
    """OpenAI enforces a schema only if each object has all its properties and no others. That only narrows it."""
    if isinstance(schema, list):
        return list(map(_closed, schema))
    if not isinstance(schema, dict):
        return schema
    closed = {name: value for name, value in schema.items() if name != "default"}
    for name in closed.keys() & {"items", "prefixItems", "anyOf", "oneOf", "allOf"}:
        closed[name] = _closed(closed[name])
    for name in closed.keys() & {"properties", "$defs", "definitions"}:
        if isinstance(closed[name], dict):
            closed[name] = {key: _closed(inner) for key, inner in closed[name].items()}
    if isinstance(closed.get("properties"), dict):
        closed |= {"required": list(closed["properties"]), "additionalProperties": False}
    return closed


def _with_images_as_urls(message: dict[str, Any]) -> dict[str, Any]:
    content = message.get("content")
    return message | {"content": list(map(_part, content))} if isinstance(content, list) else message


def _part(part: Any) -> Any:
    """A PIL image has come as PNG."""
    if isinstance(part, dict) and isinstance(image := part.get("image_pil"), ExtType):
        url = f"data:image/png;base64,{base64.b64encode(image.data).decode()}"
        return {"type": "image_url", "image_url": {"url": url}}
    return part


def _unsupported(name: str, advice: str) -> RequestError:
    return RequestError(f"{name}: it is not supported for this model, which is behind an API; {advice}", "unsupported")
