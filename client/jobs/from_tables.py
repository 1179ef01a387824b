"""Makes requests of the forms in which tables and Hugging Face's data sets hold chats and parameters.

Every way in passes here, as its request is packed. What shows no sign of such a form stays as it is, byte for byte,
since a request's bytes make the key of its kept answer.
"""

import base64
from collections.abc import Mapping
from typing import Any

from promptmill.errors import RequestError
from promptmill.padding import as_python, is_padded, unpadded, with_whole_numbers, without_nulls
from promptmill.protocol import media
from promptmill.protocol.bodies import check_nesting
from promptmill.protocol.params import PoolingParams, SamplingParams

_FIELDS = SamplingParams.model_fields | PoolingParams.model_fields
_MAY_BE_NULL = frozenset(name for name, field in _FIELDS.items() if field.default is None)
_WHOLE_NUMBERS = frozenset(
    {"n", "top_k", "seed", "max_tokens", "min_tokens", "logprobs", "prompt_logprobs", "thinking_token_budget"}
    | {"dimensions", "stop_token_ids", "allowed_token_ids"}
)
# As msgpack writes them. To look for these in the packed bytes is far quicker than to walk through every request.
_NULL, _IMAGE_PART = b"\xc0", b"\xa4type\xa5image"


def cleaned_params(values: dict[str, Any], packed: bytes) -> dict[str, Any]:
    """The parameters without a table's padding. If they have none, it is the same object."""
    has_float = any(isinstance(values[name], float) for name in values.keys() & _WHOLE_NUMBERS)
    if not (has_float or _NULL in packed):
        return values
    check_nesting([values])
    if not (has_float or is_padded(values, _MAY_BE_NULL)):
        return values
    return {
        name: with_whole_numbers(value) if name in _WHOLE_NUMBERS or name == "structured_outputs" else value
        for name, value in without_nulls(values).items()
    }


def row_of_params(params: Any) -> Any:
    """One prompt's parameters, among those of many. Here a null is an empty cell, as it is in a file."""
    params = as_python(params)
    if isinstance(params, Mapping):
        return {name: value for name, value in params.items() if value is not None}
    return None if isinstance(params, float) and params != params else params


def cleaned_chat(body: dict[str, Any], packed: bytes) -> dict[str, Any]:
    """The body without a table's padding, and with images in OpenAI's form. It is the same object if it was so."""
    changes: dict[str, Any] = {}
    if _NULL in packed:
        check_nesting([body["messages"], body.get("chat")])
    if _NULL in packed and is_padded(body["messages"], {"content"}):
        changes["messages"] = unpadded(body["messages"])
    if _NULL in packed and any(map(is_padded, body.get("chat", {}).values())):
        changes["chat"] = {name: unpadded(value) if is_padded(value) else value for name, value in body["chat"].items()}
    messages = as_python(changes.get("messages", body["messages"]))
    if _IMAGE_PART in packed and isinstance(messages, list | tuple):
        changes["messages"] = [_with_openai_images(message) for message in messages]
    return body | changes if changes else body


def _with_openai_images(message: Any) -> Any:
    parts = as_python(message.get("content")) if isinstance(message, Mapping) else None
    if not isinstance(parts, list | tuple):
        return message
    return {**message, "content": [_openai_image(part) if _is_image(part) else part for part in parts]}


def _is_image(part: Any) -> bool:
    return isinstance(part, Mapping) and part.get("type") == "image"


def _openai_image(part: Mapping[str, Any]) -> dict[str, Any]:
    image = next((part[key] for key in ("image", "url") if part.get(key) is not None), None)
    if isinstance(image, Mapping):
        image = image.get("bytes")
    if media.is_image(image):
        return {"type": "image_pil", "image_pil": image}
    if isinstance(image, bytes):  # The engine tells the format by the bytes themselves.
        image = f"data:image/png;base64,{base64.b64encode(image).decode()}"
    if not (isinstance(image, str) and image.startswith(("data:", "http://", "https://", "file://"))):
        raise RequestError('a part of the type "image" needs a PIL image, bytes or a URL, under the key "image"')
    return {"type": "image_url", "image_url": {"url": image}}
