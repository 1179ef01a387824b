"""gzip and zstd. A file's first bytes say how it is read, and its name says how it is written."""

import gzip
import importlib
import re
import sys
import zlib
from typing import IO, Any, cast

_SUFFIX = re.compile(r"(?i)\.(gz|zstd?)$")
_GZIP = re.compile(rb"\x1f\x8b")
_ZSTD = re.compile(rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18")  # The second is a skipped frame, as pzstd writes.


def without_suffix(name: str) -> str:
    """`a.csv` for `a.csv.gz`."""
    return _SUFFIX.sub("", name)


def is_named_compressed(name: str) -> bool:
    return _SUFFIX.search(name) is not None


def is_compressed(head: bytes) -> bool:
    return bool(_GZIP.match(head) or _ZSTD.match(head))


def is_fault(error: Exception) -> bool:
    """Whether gzip or zstd has raised this for a file that is damaged or cut short."""
    return isinstance(error, EOFError | zlib.error | gzip.BadGzipFile) or type(error).__name__ == "ZstdError"


def zstd_module() -> Any:
    """It is in the standard library from Python 3.14 on."""
    return importlib.import_module("compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd")


def unpacking(stream: IO[bytes], head: bytes) -> IO[bytes]:
    """The content of a compressed stream, which begins with `head`."""
    if _GZIP.match(head):
        return cast(IO[bytes], gzip.GzipFile(fileobj=stream))
    zstd = zstd_module()
    # Large corpora are often packed with `zstd --long=31`, which a reader refuses by default.
    return cast(IO[bytes], zstd.ZstdFile(stream, options={zstd.DecompressionParameter.window_log_max: 31}))


def packing(stream: IO[bytes], name: str) -> IO[bytes]:
    """A stream that compresses into this one, as the file's name asks."""
    if name.lower().endswith(".gz"):
        # With no name and no time in its header, the same rows give the same bytes.
        return cast(IO[bytes], gzip.GzipFile("", "wb", 6, stream, mtime=0))
    zstd = zstd_module()
    return cast(IO[bytes], zstd.ZstdFile(stream, "wb", options={zstd.CompressionParameter.checksum_flag: 1}))
