"""Opening a path, a URL or standard input as bytes, with errors that name it.

Local paths do not go through fsspec, which would make them absolute. A row's `source` shows them as they were typed.
"""

import importlib
import io
import re
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from pathlib import Path, PurePosixPath
from typing import IO, Any

from promptmill.data import compression
from promptmill.errors import PromptmillError, UsageError

STDIN = "-"
HEAD_BYTES = 200_000


def is_url(name: str) -> bool:
    return re.match(r"[a-zA-Z][\w+.:-]+://", name) is not None


def is_web(name: str) -> bool:
    return name.startswith(("http://", "https://"))


def can_reopen(name: str) -> bool:
    """A pipe gives its bytes only once."""
    return name != STDIN and (is_url(name) or Path(name).is_file())


def without_query(name: str) -> str:
    return name.partition("?")[0] if is_web(name) else name


def extension(name: str) -> str:
    """The extension that tells the format: `.csv` for `A.CSV.gz`."""
    return PurePosixPath(compression.without_suffix(without_query(name).lower())).suffix


def require(module: str, extra: str, name: str) -> Any:
    """Import an optional package, or say which extra has it."""
    try:
        return importlib.import_module(module)
    except ImportError:
        raise UsageError(f"{name} needs the {extra} extra: pip install 'promptmill[{extra}]'") from None


def filesystem(url: str) -> tuple[Any, str]:
    """The fsspec file system of a URL, and the path within it."""
    fsspec = require("fsspec", "remote", url)
    options = {}
    if is_web(url):
        # By default aiohttp ends a download after five minutes, however well it is going.
        timeout = require("aiohttp", "remote", url).ClientTimeout(sock_connect=30, sock_read=300)
        options = {"client_kwargs": {"timeout": timeout, "trust_env": True}}
    try:
        found: tuple[Any, str] = fsspec.core.url_to_fs(url, **options)
    except (ImportError, ValueError) as error:
        raise UsageError(f"cannot open {url}: {error}") from error
    return found


@contextmanager
def failing_as(kind: type[PromptmillError], what: str) -> Iterator[None]:
    """Turn any failure into one of ours. Gzip, Arrow and each remote store have exceptions of their own."""
    try:
        yield
    except (PromptmillError, BrokenPipeError):
        raise
    except Exception as error:
        raise kind(f"{what}: {_cause(error)}") from error


def _cause(error: Exception) -> str:
    if isinstance(error, FileNotFoundError):
        return f"not found ({error.__cause__})" if error.__cause__ else "no such file or folder"
    return getattr(error, "strerror", None) or str(error) or type(error).__name__


def remove(name: str) -> None:
    """Delete one file."""
    if is_url(name):
        store, path = filesystem(name)
        store.rm_file(path)
    else:
        Path(name).unlink()


def open_stored(name: str) -> AbstractContextManager[IO[bytes]]:
    """The bytes as they are stored."""
    if name == STDIN:
        return nullcontext(sys.stdin.buffer)
    if not is_url(name):
        return Path(name).open("rb")
    store, path = filesystem(name)
    # One plain download, since not every web server answers requests for a range.
    stream: IO[bytes] = store.open(path, "rb", **({"block_size": 0} if is_web(name) else {}))
    return stream


def is_compressed(name: str) -> bool:
    with open_stored(name) as stream:
        return compression.is_compressed(stream.read(4))


@contextmanager
def open_bytes(name: str) -> Iterator[io.BufferedReader]:
    """The bytes, unpacked if they are compressed. The stream's first `peek()` shows HEAD_BYTES of them."""
    with ExitStack() as stack:
        stream = _buffered(stack.enter_context(open_stored(name)))
        head = stream.peek()
        if compression.is_compressed(head):
            stream = _buffered(stack.enter_context(compression.unpacking(stream, head)))
        elif not head and compression.is_named_compressed(name):
            raise EOFError("it has no bytes at all")
        yield stream


def _buffered(stream: IO[bytes]) -> io.BufferedReader:
    return io.BufferedReader(_FullReads(stream), HEAD_BYTES)


class _FullReads(io.RawIOBase):
    """Fills each buffer, so that a guess made from the head does not depend on how a pipe delivers it."""

    def __init__(self, stream: IO[bytes]) -> None:
        self._stream = stream
        self._ended = False

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        size = 0
        while size < len(buffer) and not self._ended:
            data = self._stream.read(len(buffer) - size)
            buffer[size : size + len(data)] = data
            size += len(data)
            self._ended = not data
        return size
