"""Peak memory, which only means something in a process that has done nothing else."""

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
    """The sum of the peak resident memory of this process and of each of its descendants, as Linux counts it."""
    me = psutil.Process()
    statuses = (Path(f"/proc/{process.pid}/status").read_text() for process in [me, *me.children(recursive=True)])
    return sum(int(kib) for status in statuses for kib in re.findall(r"VmHWM:\s*(\d+)", status)) / 1024
