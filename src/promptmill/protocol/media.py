"""Images and arrays inside a request. They travel as PNG and as .npy, and nothing is ever unpickled."""

import io
from collections.abc import Iterator, Mapping
from typing import Any

from msgpack import ExtType

_IMAGE, _ARRAY = 1, 2
# These hold schemas and labels, where a key that is named like a URL is only data.
_INERT = frozenset({"tools", "functions", "response_format", "text", "structured_outputs", "metadata"})
_PNG_MODES = ("1", "L", "LA", "P", "RGB", "RGBA")


def media_urls(request: Mapping[str, Any]) -> Iterator[Any]:
    """What a worker would open: `image_url`, `audio_url` and their like, by themselves or under `url`."""
    values = [value for key, value in request.items() if key not in _INERT]
    while values:
        value = values.pop()
        if isinstance(value, list):
            values += value
        for key, item in value.items() if isinstance(value, dict) else ():
            url = item.get("url") if isinstance(item, dict) else item
            is_url = str(key).endswith("_url") or (key == "image_pil" and not isinstance(item, ExtType))
            if is_url and url is not None:
                yield url
            if key != "tool_calls":
                values.append(item)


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
