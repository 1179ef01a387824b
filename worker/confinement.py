"""A tenant's request opens no file or URL, and brings no code, unless the operator has allowed that tenant to."""

import hashlib
import json
from collections.abc import Collection, Mapping
from typing import Any

from promptmill.errors import RequestError
from promptmill.protocol.bodies import Body, unpack
from promptmill.protocol.keys import Grant
from promptmill.protocol.media import names_outside_media, parts_of

from .engines.openai_shapes import read_request

# Each reaches a template engine, a processor's loader or a plug-in.
_EXTENSIONS = (
    *("chat_template", "mm_processor_kwargs", "media_io_kwargs"),
    *("extra_args", "extra_kwargs", "vllm_xargs", "kv_transfer_params", "ec_transfer_params", "logits_processors"),
)


def confine(body: Body, tenant: str, grants: Collection[Grant], adapter_paths: Collection[str]) -> None:
    """Raises a RequestError, or else gives the request a cache that only its tenant shares."""
    request = read_request(body) if body.http_body else {**(body.chat or {}), "messages": body.messages}
    if body.lora and body.lora[1] not in adapter_paths and "lora-paths" not in grants:
        raise _refusal("lora_request: the pool has no adapter with this path", "load others", "lora-paths", tenant)
    if "media-urls" not in grants and names_outside_media(request, body.multi_modal_data):
        raise _refusal("media must be in the request, as data: URLs or objects", "fetch any", "media-urls", tenant)
    if "extensions" not in grants and (name := _extension(request, body.params)):
        raise _refusal(f"{name}: it could run code on a worker", "set it", "extensions", tenant)
    # Or else the count of cached tokens would tell one tenant what another has asked.
    body.cache_salt = _salted(tenant, body.cache_salt)
    _salt_media_ids(request, tenant)
    if body.http_body:
        body.http_body = json.dumps(request | {"cache_salt": _salted(tenant, request.get("cache_salt"))})


def _extension(request: Mapping[str, Any], packed_params: bytes) -> str | None:
    places = [request, request.get("chat_template_kwargs")]
    if any(name in packed_params for name in (b"extra_args", b"extra_kwargs", b"logits_processors")):
        try:
            places.append(unpack(packed_params))
        except (ValueError, TypeError):
            raise RequestError("the parameters are not readable") from None
    return next((name for place in places if isinstance(place, dict) for name in _EXTENSIONS if place.get(name)), None)


def _salt_media_ids(request: Mapping[str, Any], tenant: str) -> None:
    """vLLM caches an image or a sound under its `uuid`, whoever sent it."""
    contents = [holder.get(key) for holder in parts_of(request) for key in ("content", "output")]
    for part in (part for content in contents if isinstance(content, list) for part in content):
        if isinstance(part, dict) and part.get("uuid") is not None:
            part["uuid"] = _salted(tenant, part["uuid"])


def _salted(tenant: str, salt: object) -> str:
    return hashlib.sha256(ascii((tenant, salt)).encode()).hexdigest()[:32]


def _refusal(fault: str, deed: str, grant: Grant, tenant: str) -> RequestError:
    hint = f"`promptmill keys DIR --tenant {tenant} --allow {grant}` lets this tenant {deed}"
    return RequestError(f"{fault}. {hint}", "forbidden")
