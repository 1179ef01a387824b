"""How long a block of code takes, how busy the GPU is meanwhile, and how much CPU each kind of process uses."""

import statistics
import threading
import time
from collections import Counter
from contextlib import suppress
from typing import NamedTuple, Self

import psutil

SAMPLE_S = 0.05
# A word of its command line tells a process's role. Any other process below this one belongs to an engine.
ROLES = {"promptmill.broker": "broker", "gateway": "gateway", "promptmill.worker": "worker"}


class Stopwatch:
    seconds: float
    gpu_busy: float | None  # NVML's mean utilization, or None where there is no GPU
    cpu_seconds: Counter[str]  # by role

    def __enter__(self) -> Self:
        self._samples: list[int] = []
        self._done = threading.Event()
        self._cpu_before = cpu_seconds_so_far()
        threading.Thread(target=self._sample, daemon=True).start()
        self._started = time.perf_counter()
        return self

    def __exit__(self, *_: object) -> None:
        self.seconds = time.perf_counter() - self._started
        self._done.set()
        self.cpu_seconds = cpu_seconds_so_far() - self._cpu_before
        self.gpu_busy = statistics.mean(self._samples) / 100 if self._samples else None

    def _sample(self) -> None:
        with suppress(Exception):
            import pynvml

            pynvml.nvmlInit()
            gpu = pynvml.nvmlDeviceGetHandleByIndex(0)
            while not self._done.wait(SAMPLE_S):
                self._samples.append(pynvml.nvmlDeviceGetUtilizationRates(gpu).gpu)


class Timing(NamedTuple):
    watch: Stopwatch
    output_tokens: int
    cached_share: float | None
    rows_by_engine: list[int] | None = None


def cpu_seconds_so_far() -> Counter[str]:
    """The client is this process, with the commands that it has run to their end."""
    own = psutil.Process().cpu_times()
    seconds = Counter({"client": own.user + own.system + own.children_user + own.children_system})
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            role = next((ROLES[word] for word in process.cmdline() if word in ROLES), "engine")
            times = process.cpu_times()
            seconds[role] += times.user + times.system
    return seconds
