"""Keeping a second run away from a state folder and from an output."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from promptmill import data
from promptmill.errors import UsageError

_held: dict[Path, object] = {}  # The system's locks do not keep one process from taking the same one twice.


@contextmanager
def lock_file(path: Path) -> Iterator[None]:
    """The file exists while it is held. Raises BlockingIOError if another process, or another thread, holds it."""
    mine = object()
    if _held.setdefault(place := path.resolve(), mine) is not mine:
        raise BlockingIOError
    try:
        with _lock_against_processes(path):
            yield
    finally:
        del _held[place]


@contextmanager
def _lock_against_processes(path: Path) -> Iterator[None]:
    while True:
        with path.open("a") as file:
            try:
                fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except (BlockingIOError, PermissionError):  # systems differ in which they give
                raise BlockingIOError from None
            except OSError:
                path.unlink(missing_ok=True)
                raise
            # Its last holder may have removed it after we opened it, and then this lock guards nothing.
            if not (path.exists() and os.path.samestat(path.stat(), os.fstat(file.fileno()))):
                continue
            try:
                yield
            finally:
                with suppress(OSError):
                    path.unlink()
            return


@contextmanager
def lock_output(paths: list[str]) -> Iterator[None]:
    """Refuses a second run with the same first output file, before it loads a model.

    Array jobs may share an output folder, so the lock is not the folder's. Whatever gets past it, such as a run that
    writes to object storage or to a file system without locks, is stopped by the writer before it replaces a file.
    """
    with ExitStack() as stack:
        if paths and not (data.is_url(paths[0]) or data.is_device(paths[0])):
            output = Path(paths[0]).resolve()
            try:
                output.parent.mkdir(parents=True, exist_ok=True)
                stack.enter_context(lock_file(output.with_name(f".{output.name}.lock")))
            except BlockingIOError:
                raise UsageError(f"another run is writing {paths[0]}: give each run an -o of its own") from None
            except OSError:
                pass
        yield
