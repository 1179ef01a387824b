"""Ends a process group. As a script, which uses only the standard library to stay small, once a parent is gone."""

import contextlib
import os
import re
import signal
import sys
import time
from collections.abc import Iterator
from pathlib import Path

DYING_S = 30.0  # on a busy machine, the kernel takes seconds to free an engine's gigabytes
TRACKER_S = 3.0
# A zombie with no other thread. In a container, nobody may ever reap it.
_ENDED = re.compile(rb"\nState:\tZ.*\nThreads:\t[01]\n", re.DOTALL)


def end_group(group: int) -> None:
    """Waits up to DYING_S for its processes to really end, since only then is a GPU's memory free.

    Python's resource tracker then has TRACKER_S to free the engine's shared memory. Whatever remains after that is
    killed, and not waited for.
    """
    try:
        deadline = time.monotonic() + DYING_S
        while time.monotonic() < deadline and (others := [pid for pid, tracker in _members(group) if not tracker]):
            for pid in others:
                with contextlib.suppress(OSError):
                    os.kill(pid, signal.SIGKILL)
            time.sleep(0.02)
        deadline = time.monotonic() + TRACKER_S
        while time.monotonic() < deadline and list(_members(group)):
            time.sleep(0.02)
    finally:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(group, signal.SIGKILL)


def _members(group: int) -> Iterator[tuple[int, bool]]:
    """Each pid that has not ended, and whether it is the tracker."""
    for folder in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if os.getpgid(pid := int(folder.name)) == group and not _ENDED.search((folder / "status").read_bytes()):
                yield pid, b"multiprocessing.resource_tracker" in (folder / "cmdline").read_bytes()


def main() -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    parent, group = map(int, sys.argv[1:])
    while os.getppid() == parent:
        time.sleep(0.2)
    end_group(group)


if __name__ == "__main__":
    main()
