"""The digest by which release 0.2 knew weights and adapters. It serves only to recognise what that release kept."""

import hashlib
from collections.abc import Iterable
from pathlib import Path

_SAMPLES, _SAMPLE_BYTES = 128, 4096


def sampled_digest(files: Iterable[Path]) -> str:
    """It reads only samples, and so misses a change to a few tensors."""
    return hashlib.sha256(b"".join(map(_samples, files))).hexdigest()[:12]


def _samples(path: Path) -> bytes:
    size = path.stat().st_size
    parts = [b"%d" % size]
    with path.open("rb", buffering=0) as file:
        for number in range(_SAMPLES):
            file.seek(size * number // _SAMPLES)
            parts.append(file.read(_SAMPLE_BYTES))
    return hashlib.sha256(b"".join(parts)).digest()
