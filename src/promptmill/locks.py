"""Locks on files, which keep other processes and threads away and end with the process that holds them."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import BaseFileLock, FileLock, Timeout


def try_lock(path: Path) -> BaseFileLock | None:
    """Take the lock, which any thread may release. Returns None if another has it."""
    # Where the system has no locks, the library's stand-in would outlive a killed run. So that is an OSError.
    lock = FileLock(path, blocking=False, thread_local=False, fallback_to_soft=False)
    try:
        lock.acquire()
    except Timeout:
        return None
    return lock


@contextmanager
def holding(path: Path) -> Iterator[bool]:
    """Try to hold the lock for a block, and say whether that worked. Its file exists only while it is held."""
    try:
        lock = try_lock(path)
    except OSError:
        path.unlink(missing_ok=True)
        raise
    try:
        yield lock is not None
    finally:
        if lock:
            with suppress(OSError):
                path.unlink()
            lock.release()
