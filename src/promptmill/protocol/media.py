"""Images and arrays inside a request. They travel as PNG and as .npy, and nothing is ever unpickled."""

import io
from collections.abc import Iterator, Mapping
from typing import Any

from msgpack import ExtType

_IMAGE, _ARRAY = 1, 2
# These hold schemas and labels, where a key that is named like a URL is only data.
_INERT = frozenset(
    {"tools", "functions", "response_format", "text", "structured_outputs", "metadata", "chat_template_kwargs"}
)
_URL_KEYS = frozenset({"image_url", "audio_url", "video_url", "file_url", "image_pil"})
_PNG_MODES = ("1", "L", "LA", "P", "RGB", "RGBA")


def parts_of(request: Mapping[str, Any]) -> Iterator[dict[Any, Any]]:
    """Every object of a request that vLLM could take for a part of a message."""
    values = [value for key, value in request.items() if key not in _INERT]
    while values:
        if isinstance(value := values.pop(), list):
            values += value
        elif isinstance(value, dict):
            yield value
            values += [item for key, item in value.items() if key != "tool_calls"]


def media_urls(request: Mapping[str, Any]) -> Iterator[Any]:
    """What a worker would open. It stands by itself, or under `url`."""
    for part in parts_of(request):
        for key in part.keys() & _URL_KEYS:
            url = part[key].get("url") if isinstance(part[key], dict) else part[key]
            if url is not None and not isinstance(url, ExtType):
                yield url


def names_outside_media(request: Mapping[str, Any], data: Mapping[str, Any] | None) -> bool:
    """Whether a worker would open a file or a URL. A model's processor takes a string in `data` for one."""
    if any(not (isinstance(url, str) and url.lower().startswith("data:")) for url in media_urls(request)):
        return True
    items = list((data or {}).values())
    while items and not isinstance(items[-1], str | bytes):
        if isinstance(item := items.pop(), list):
            items += item
    return bool(items)


def is_image(value: object) -> bool:
    return any(kind.__module__ == "PIL.Image" for kind in type(value).__mro__)


def pack_image(image: Any) -> ExtType:
    file = io.BytesIO()
    (image if image.mode in _PNG_MODES else image.convert("RGB")).save(file, "PNG", compress_level=1)
    return ExtType(_IMAGE, file.getvalue())


def pack_arrays(value: Any) -> Any:
    """Elsewhere an array is sent as a list, but audio and video need their type and would be too large."""
    if isinstance(value, Mapping):
        return {key: pack_arrays(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [pack_arrays(item) for item in value]
    if not getattr(value, "ndim", 0):
        return value
    import numpy

    file = io.BytesIO()
    numpy.save(file, numpy.asarray(value), allow_pickle=False)
    return ExtType(_ARRAY, file.getvalue())


def with_media(value: Any) -> Any:
    """The value with its images and arrays as they were given."""
    if isinstance(value, ExtType):
        return _unpack(value)
    if isinstance(value, dict):
        return {key: with_media(item) for key, item in value.items()}
    if not isinstance(value, list):
        return value
    items = [with_media(item) for item in value]
    # vLLM takes a tuple for an array with its sampling rate or its metadata, and a list for several items.
    is_pair = len(value) == 2 and isinstance(value[0], ExtType) and isinstance(value[1], int | float | dict)
    return tuple(items) if is_pair else items


def _unpack(packed: ExtType) -> Any:
    if packed.code == _ARRAY:
        import numpy

        return numpy.load(io.BytesIO(packed.data), allow_pickle=False)
    from PIL import Image

    image = Image.open(io.BytesIO(packed.data), formats=["PNG"])
    image.load()
    return image
