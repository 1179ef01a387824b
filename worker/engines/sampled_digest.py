"""A digest of large files that is quick to make, since it reads only samples of them."""

import hashlib
from collections.abc import Iterable
from pathlib import Path

_SAMPLES, _SAMPLE_BYTES = 128, 4096


def sampled_digest(files: Iterable[Path]) -> str:
    """A copy of some weights in another place has the same digest, and a fine-tune of them has not."""
    return hashlib.sha256(b"".join(map(_samples, files))).hexdigest()[:12]


def _samples(path: Path) -> bytes:
    size = path.stat().st_size
    parts = [b"%d" % size]
    with path.open("rb", buffering=0) as file:
        for number in range(_SAMPLES):
            file.seek(size * number // _SAMPLES)
            parts.append(file.read(_SAMPLE_BYTES))
    return hashlib.sha256(b"".join(parts)).digest()
