"""Locks on files, which keep other processes and threads away and end with the process that holds them."""

import errno
import socket
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
from filelock import BaseFileLock, FileLock, SoftFileLease, Timeout

NO_LOCKS = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP)  # what a file system without locks answers
_LEASE_S = 10.0  # A holder on another host that has shown no sign of life for this long is dead.
_RENEWAL_S = 1.0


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


@contextmanager
def holding_against_all_hosts(path: Path) -> Iterator[bool]:
    """As `holding`, also where each host has locks of its own, as Lustre and GPFS can be mounted.

    The holder keeps renewing a second file. Another host watches that file, and takes over if it stays as it is.
    """
    lease = SoftFileLease(
        path.with_suffix(".lease"), lease_duration=_LEASE_S, heartbeat_interval=_RENEWAL_S, thread_local=False
    )
    with holding(path) as is_ours:
        try:
            if is_ours:
                # On a full disk the library cannot remove a dead holder's file, and would only time out.
                with tempfile.TemporaryFile(dir=path.parent, buffering=0) as probe:
                    probe.write(b"room")
                _break_if_a_zombie_holds(lease)
                lease.acquire(timeout=_LEASE_S + 3 * _RENEWAL_S)
        except Timeout:
            is_ours = False
        except OSError as error:
            # A broker must start on a full disk, so that jobs can be deleted.
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise
        try:
            yield is_ours
        finally:
            lease.release()


def _break_if_a_zombie_holds(lease: SoftFileLease) -> None:
    """The library takes a killed process for alive until its parent has waited for it, which may be never."""
    owner = lease.owner
    with suppress(psutil.Error):
        is_here = owner and owner.hostname.startswith(socket.gethostname())
        if owner and is_here and psutil.Process(owner.pid).status() == psutil.STATUS_ZOMBIE:
            lease.force_break()
