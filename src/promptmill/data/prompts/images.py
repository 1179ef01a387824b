"""An image cell as the `image_url` parts of a chat message."""

import base64
import re
from pathlib import Path
from typing import Any

from promptmill.data import storage
from promptmill.data.cells import RowError, is_unset, parsed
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


def image_parts(cell: Any, source: str) -> list[dict[str, Any]]:
    """A cell holds a path, a URL, bytes, `{"bytes", "path"}` as `datasets` saves it, or a list of these."""
    if isinstance(cell, str) and cell.startswith("["):
        cell = parsed(cell)
    images = [image for image in (cell if isinstance(cell, list) else [cell]) if not is_unset(image)]
    return [{"type": "image_url", "image_url": {"url": _url(image, source)}} for image in images]


def _url(image: Any, source: str) -> str:
    if isinstance(image, dict):
        image = image.get("bytes") or image.get("path") or image.get("url")
    if isinstance(image, bytes):
        return _data_url(image, "the image")
    if not isinstance(image, str):
        raise RowError("an image must be a path, a URL or bytes")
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
    for kind, signature in _SIGNATURES.items():
        if re.match(signature, data):
            return f"data:image/{kind};base64,{base64.b64encode(data).decode()}"
    raise RowError(f"{what} is not PNG, JPEG, GIF, WebP, BMP or TIFF")
