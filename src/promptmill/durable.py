"""Files that appear whole or not at all, and outlast a power cut."""

import errno
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO


@contextmanager
def replacing(path: Path, draft_name: str, mode: int = 0o666) -> Iterator[IO[bytes]]:
    """A stream whose bytes become `path` if the block ends well. It has `mode`, less the umask, from the start."""
    draft = path.with_name(f".{path.name}.{draft_name}")
    try:
        draft.unlink(missing_ok=True)
        with os.fdopen(os.open(draft, os.O_RDWR | os.O_CREAT | os.O_EXCL, mode), "w+b") as stream:
            yield stream
            stream.flush()
            os.fsync(stream.fileno())
            if not os.path.samestat(draft.stat(), os.fstat(stream.fileno())):
                raise FileExistsError(errno.EEXIST, "another process is writing it too")
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
    sync_folder(path.parent)


def replace_file(path: Path, data: bytes, mode: int = 0o666) -> None:
    """Several processes may replace the same small file at once."""
    with replacing(path, uuid.uuid4().hex[:8], mode) as stream:
        stream.write(data)


def sync_folder(folder: Path) -> None:
    """Make a new name in `folder` survive a power cut."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
