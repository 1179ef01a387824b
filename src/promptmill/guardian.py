"""Ends a process group. As a script, which uses only the standard library to stay small, once a parent is gone."""

import contextlib
import os
import signal
import sys
import time
from pathlib import Path

TRACKER_S = 2.0


def end_group(group: int) -> None:
    """Python's resource tracker goes last: once the others are gone, it frees the engine's shared memory."""
    deadline = time.monotonic() + TRACKER_S
    try:
        while (commands := _commands(group)) and time.monotonic() < deadline:
            for pid, command in commands.items():
                if b"multiprocessing.resource_tracker" not in command:
                    with contextlib.suppress(OSError):
                        os.kill(pid, signal.SIGKILL)
            time.sleep(0.02)
    finally:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(group, signal.SIGKILL)


def _commands(group: int) -> dict[int, bytes]:
    """By pid. A process that has ended has none."""
    commands = {}
    for folder in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if os.getpgid(pid := int(folder.name)) == group and (command := (folder / "cmdline").read_bytes()):
                commands[pid] = command
    return commands


def main() -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    parent, group = map(int, sys.argv[1:])
    while os.getppid() == parent:
        time.sleep(0.2)
    end_group(group)


if __name__ == "__main__":
    main()
