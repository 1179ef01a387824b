"""How long a block of code takes, and how busy the GPU is meanwhile."""

import statistics
import threading
import time
from contextlib import suppress
from typing import Self

SAMPLE_S = 0.05


class Stopwatch:
    seconds: float
    gpu_busy: float | None  # NVML's mean utilization, or None where there is no GPU

    def __enter__(self) -> Self:
        self._samples: list[int] = []
        self._done = threading.Event()
        threading.Thread(target=self._sample, daemon=True).start()
        self._started = time.perf_counter()
        return self

    def __exit__(self, *_: object) -> None:
        self.seconds = time.perf_counter() - self._started
        self._done.set()
        self.gpu_busy = statistics.mean(self._samples) / 100 if self._samples else None

    def _sample(self) -> None:
        with suppress(Exception):
            import pynvml

            pynvml.nvmlInit()
            gpu = pynvml.nvmlDeviceGetHandleByIndex(0)
            while not self._done.wait(SAMPLE_S):
                self._samples.append(pynvml.nvmlDeviceGetUtilizationRates(gpu).gpu)
