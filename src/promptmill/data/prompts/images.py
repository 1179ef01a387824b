"""Images in cells, and their places in a chat, where they go as `image_url` parts."""

import base64
import io
import re
from pathlib import Path
from typing import Any

from promptmill.data import storage
from promptmill.data.cells import RowError, is_unset, parsed
from promptmill.data.columns import fold
from promptmill.errors import UsageError

MAX_IMAGE_BYTES = 32 * 2**20
_SIGNATURES = {
    "png": rb"\x89PNG",
    "jpeg": rb"\xff\xd8\xff",
    "gif": rb"GIF8",
    "webp": rb"(?s)RIFF....WEBP",
    "bmp": rb"(?s)BM....\x00\x00",
    "tiff": rb"II\*\x00|MM\x00\*",
}
_IMAGE_COLUMN = re.compile(r"(image|img|picture|photo)s?(_?(url|path|file|file_?name|\d+)s?)?")
_IMAGE_NAME = re.compile(r"(?is)data:image/.*|https?://\S+|.*\.(png|jpe?g|gif|webp|bmp|tiff?)")

Part = dict[str, Any]


def image_parts(cell: Any, source: str) -> list[Part]:
    """A cell holds a path, a URL, bytes, a PIL image, the `{"bytes", "path"}` of `datasets`, or a list of these."""
    return [_part(image, source) for image in _listed(cell)]


def holds_images(column: str, cell: Any) -> bool:
    """Bytes show it by themselves. A path or a URL counts only under a column's name such as `images`."""
    has_the_name = _IMAGE_COLUMN.fullmatch(fold(column)) is not None
    if isinstance(cell, str) and not has_the_name:
        return False
    image = _content(next(iter(_listed(cell)), None))
    if isinstance(image, str):
        return has_the_name and _IMAGE_NAME.fullmatch(image.strip()) is not None
    return _is_pil(image) or (isinstance(image, bytes) and _format_of(image) is not None)


def count_places(messages: list[Any]) -> int:
    """How many images the chat leaves room for, with Hugging Face's part `{"type": "image"}`."""
    return sum(_is_image_part(part) and _own_image(part) is None for message in messages for part in _parts(message))


def without_places(messages: list[Any]) -> list[Any]:
    """The chat for a run that sends no images."""
    return [
        each | {"content": [part for part in _parts(each) if not _is_image_part(part)]} if _parts(each) else each
        for each in messages
    ]


def with_images(messages: list[Any], images: list[Part], source: str) -> list[Any]:
    """The chat with each image in the place that it leaves for it, or else before the text of the last user's turn."""
    if not (images or any(_is_image_part(part) for message in messages for part in _parts(message))):
        return messages
    places, unplaced = count_places(messages), iter(images)
    if places and places != len(images):
        raise RowError(f"the chat has places for {places} of the row's images, and the row has {len(images)}")

    def filled(part: Any) -> Any:
        if not _is_image_part(part):
            return part
        return next(unplaced) if _own_image(part) is None else _part(_own_image(part), source)

    messages = [each | {"content": [*map(filled, _parts(each))]} if _parts(each) else each for each in messages]
    return _in_last_turn(messages, images) if images and not places else messages


def _in_last_turn(messages: list[Any], images: list[Part]) -> list[Any]:
    for at in reversed(range(len(messages))):
        if messages[at].get("role") == "user":
            content = messages[at].get("content") or []
            parts = content if isinstance(content, list) else [{"type": "text", "text": content}]
            return [*messages[:at], {**messages[at], "content": images + parts}, *messages[at + 1 :]]
    raise RowError("the messages have no user's turn to put the image in")


def _parts(message: dict[str, Any]) -> list[Any]:
    content = message.get("content")
    return content if isinstance(content, list) else []


def _is_image_part(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") == "image"


def _own_image(part: Part) -> Any:
    return next((part[key] for key in ("image", "url", "path") if part.get(key)), None)


def _listed(cell: Any) -> list[Any]:
    if isinstance(cell, str) and cell.startswith("["):
        cell = parsed(cell)
    return [image for image in (cell if isinstance(cell, list) else [cell]) if not is_unset(image)]


def _content(image: Any) -> Any:
    return image.get("bytes") or image.get("path") or image.get("url") if isinstance(image, dict) else image


def _is_pil(image: Any) -> bool:
    return hasattr(image, "getbands")


def _part(image: Any, source: str) -> Part:
    return {"type": "image_url", "image_url": {"url": _url(_content(image), source)}}


def _url(image: Any, source: str) -> str:
    if _is_pil(image):
        file = io.BytesIO()
        image.convert("RGBA" if image.has_transparency_data else "RGB").save(file, "PNG", compress_level=1)
        image = file.getvalue()
    if isinstance(image, bytes):
        return _data_url(image, "the image")
    if not isinstance(image, str):
        raise RowError("an image must be a path, a URL, bytes or a PIL image")
    name = image.strip()
    if name.startswith("data:") or storage.is_web(name):
        return name  # the engine fetches these, many at a time and under its own rules for media
    return _data_url(_read(name, source), f"the image {name[:200]}")


def _read(name: str, source: str) -> bytes:
    try:
        with storage.failing_as(UsageError, f"cannot read the image {name[:200]}"):
            location = _locate(name, source)
            if not storage.can_reopen(location):
                raise FileNotFoundError
            with storage.open_stored(location) as stream:
                return stream.read(MAX_IMAGE_BYTES + 1)
    except UsageError as error:
        raise RowError(error.message) from error


def _locate(name: str, source: str) -> str:
    """A relative path starts beside the input file or, failing that, in the working folder."""
    if storage.is_url(name) or Path(name).is_absolute():
        return name
    if storage.is_url(source):
        return f"{storage.without_query(source).rpartition('/')[0]}/{name}"
    beside = Path(source).parent / name
    return str(beside) if beside.exists() else name


def _data_url(data: bytes, what: str) -> str:
    if len(data) > MAX_IMAGE_BYTES:
        raise RowError(f"{what} is larger than {MAX_IMAGE_BYTES // 2**20} MiB")
    if (kind := _format_of(data)) is None:
        raise RowError(f"{what} is not PNG, JPEG, GIF, WebP, BMP or TIFF")
    return f"data:image/{kind};base64,{base64.b64encode(data).decode()}"


def _format_of(data: bytes) -> str | None:
    return next((kind for kind, signature in _SIGNATURES.items() if re.match(signature, data)), None)
