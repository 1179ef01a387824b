"""Telling a damaged file, which fails alone, from a wrong option or a lost connection, which stops the run."""

from collections.abc import Iterator
from contextlib import contextmanager

from promptmill.data import compression
from promptmill.errors import UsageError


class DamagedFileError(UsageError):
    """The file's bytes are not what its format needs."""


@contextmanager
def telling_damage() -> Iterator[None]:
    """Raise a `DamagedFileError` for what the libraries raise on bad bytes."""
    try:
        yield
    except Exception as error:
        if not (compression.is_fault(error) or _is_bad_parquet(error)):
            raise
        cause = " ".join(str(error).split())
        raise DamagedFileError(f"cannot be read, as it is damaged or cut short ({cause})") from error


def _is_bad_parquet(error: Exception) -> bool:
    """Arrow may not be installed, so its class is known by name. For a bad page it raises an OSError with no number."""
    return type(error).__name__ == "ArrowInvalid" or (type(error) is OSError and error.errno is None)
