"""Peak memory, which only means something in a process that has done nothing else."""

import contextlib
import multiprocessing
import re
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import TypeVar

import psutil

T = TypeVar("T")


def in_fresh_process(function: Callable[..., T], *arguments: object) -> T:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
        return executor.submit(function, *arguments).result()


def peak_mib() -> float:
    """Of this process and its descendants together."""
    return sum(peaks_mib(psutil.Process()).values())


def peaks_mib(root: psutil.Process) -> dict[int, float]:
    """The peak resident memory of each living process of a tree, as Linux counts it."""
    peaks = {}
    with contextlib.suppress(psutil.NoSuchProcess, FileNotFoundError, ProcessLookupError):
        for process in [root, *root.children(recursive=True)]:
            if found := re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text()):
                peaks[process.pid] = int(found[1]) / 1024
    return peaks
