"""Writing a file. It is a draft that nobody can see until it is whole, and an abandoned one expires."""

import time

from promptmill.protocol import limits
from promptmill.protocol import messages as m

from . import documents
from .backend import Backend
from .documents import Document
from .json_checks import Json

CHUNK_BYTES = limits.MIB
_DRAFT_S = 86_400


class Draft:
    """Chunks are cut at fixed sizes, so writing the same file again, or twice at once, does no harm."""

    def __init__(self, backend: Backend, file_id: str) -> None:
        self._backend, self.id = backend, file_id
        self._document: Document | None = None
        self._unwritten = bytearray()
        self._chunks = self.size_bytes = 0

    async def write(self, data: bytes) -> None:
        self._unwritten += data
        self.size_bytes += len(data)
        while len(self._unwritten) >= CHUNK_BYTES:
            await self._write_chunk()

    async def publish(self, filename: str, purpose: str, lifetime_s: int | None) -> Json:
        draft, now = await self._write_chunk(), int(time.time())
        if draft.shelf != "draft":
            return draft.value
        expires_at = now + lifetime_s if lifetime_s else None
        value = {"id": self.id, "object": "file", "bytes": self.size_bytes, "filename": filename, "purpose": purpose}
        value |= {"status": "processed", "created_at": now, "expires_at": expires_at}
        file = draft._replace(shelf="file", value=value)
        return (await documents.put(self._backend, file, purpose, expires_at)).value

    async def _write_chunk(self) -> Document:
        if self._document is None:
            draft = Document(self.id, "draft", 0, {})
            self._document = await documents.put(self._backend, draft, "draft", time.time() + _DRAFT_S)
        await self._backend.call(m.PutChunk(self.id, self._chunks, bytes(self._unwritten[:CHUNK_BYTES])))
        del self._unwritten[:CHUNK_BYTES]
        self._chunks += 1
        return self._document
