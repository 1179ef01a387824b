"""A file that appears whole or not at all."""

import errno
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from promptmill.data import storage
from promptmill.data.write.paths import is_device
from promptmill.durable import sync_folder


@contextmanager
def staged(path: str) -> Iterator[IO[bytes]]:
    """A stream whose bytes become `path` if the block ends without an exception."""
    if storage.is_url(path):
        store, inner = storage.filesystem(path)
        with tempfile.NamedTemporaryFile() as copy:
            yield copy
            copy.flush()
            store.put_file(copy.name, inner)
        return
    if is_device(path):
        with Path(path).open("wb") as device:
            yield device
        return
    target = Path(path).resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    # A fixed name, so that what a killed run leaves is replaced by the next run.
    partial = target.with_name(f".{target.name}.partial")
    try:
        partial.unlink(missing_ok=True)
        with partial.open("xb") as stream:
            if target.exists():
                shutil.copymode(target, partial)
            yield stream
            stream.flush()
            os.fsync(stream.fileno())
            if not os.path.samestat(partial.stat(), os.fstat(stream.fileno())):
                raise FileExistsError(errno.EEXIST, "another process is writing it too")
        partial.replace(target)
        sync_folder(target.parent)
    finally:
        partial.unlink(missing_ok=True)
