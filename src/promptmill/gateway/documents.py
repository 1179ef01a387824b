"""JSON objects that the broker keeps for the gateway, each with any amount of data attached."""

import json
from collections.abc import AsyncIterator
from itertools import count
from typing import Any, NamedTuple

from promptmill.protocol import limits
from promptmill.protocol import messages as m

from .backend import Backend
from .errors import ApiError
from .json_checks import Json

_PAGE = 1024


class Document(NamedTuple):
    id: str
    shelf: str
    version: int  # 0 until it is stored
    value: Json
    tenant: str | None = None  # None until it is stored


async def get(backend: Backend, shelf: str, document_id: str) -> Document:
    found = len(document_id) <= limits.NAME_CHARS and await backend.call(m.GetDocument(document_id))
    if not found or found[1] != shelf:
        raise ApiError(f"there is no {shelf} {document_id!r:.100}", "not_found")
    return _read(found)


async def put(backend: Backend, document: Document, label: str, expires_at: float | None = None) -> Document:
    """Returns what is stored afterwards. That is another writer's, if one has been there since this was read."""
    value = json.dumps(document.value, ensure_ascii=False).encode()
    found = await backend.call(m.PutDocument(document.id, document.version, document.shelf, label, expires_at, value))
    if not found:
        raise ApiError(f"{document.id} was deleted, or has expired", "not_found")
    return _read(found)


async def listed(
    backend: Backend, shelf: str, label: str | None, after: str = "", limit: int = 2**31, *, descending: bool = False
) -> list[Document]:
    found: list[Document] = []
    while len(found) < limit:
        wanted = min(_PAGE, limit - len(found))
        rows = await backend.call(m.ListDocuments(found[-1].id if found else after, shelf, label, descending, wanted))
        found += map(_read, rows)
        if len(rows) < wanted:
            break
    return found


def as_page(objects: list[Json], limit: int) -> Json:
    """OpenAI's list, from up to `limit + 1` objects."""
    data = objects[:limit]
    first, last = (data[0]["id"], data[-1]["id"]) if data else (None, None)
    return {"object": "list", "data": data, "first_id": first, "last_id": last, "has_more": len(objects) > limit}


async def chunks(backend: Backend, document_id: str) -> AsyncIterator[bytes]:
    for number in count():
        async with backend.transfers:
            data = await backend.call(m.GetChunk(document_id, number))
        if data is None:
            return
        yield data
        del data  # before the next one comes


def _read(row: list[Any]) -> Document:
    document_id, shelf, version, tenant, value = row
    return Document(document_id, shelf, version, json.loads(value), tenant)
