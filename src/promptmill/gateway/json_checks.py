"""The checks on a caller's JSON that cannot be left to a worker, for live requests and batch lines alike."""

import json
from typing import Any

from promptmill.protocol.bodies import check_nesting
from promptmill.protocol.media import media_urls

from .errors import ApiError

Json = dict[str, Any]


def read_object(data: bytes, name: str) -> Json:
    try:
        value = json.loads(data)
    except json.JSONDecodeError as error:
        raise ApiError(f"the {name} is not JSON: {error.msg.removesuffix(' at')} at character {error.pos:,}") from None
    except (ValueError, RecursionError) as error:
        raise ApiError(f"the {name} is not JSON: {error}") from None
    if not isinstance(value, dict):
        raise ApiError(f"the {name} is not a JSON object")
    return value


def check_body(body: Json, *, allow_media_urls: bool) -> None:
    model = body.get("model")
    if model is not None and not (isinstance(model, str) and len(model) <= 1024 and model.isprintable()):
        raise ApiError("model: give a model's name", param="model")
    check_nesting([body])
    allowed = ("data:", "http://", "https://") if allow_media_urls else ("data:",)
    for url in media_urls(body):
        if not (isinstance(url, str) and url.lower().startswith(allowed)):
            hint = "" if allow_media_urls else ". The gateway's --allow-media-urls lets workers fetch from the web"
            raise ApiError(f"a media URL must start with {' or '.join(allowed)}{hint}")
