"""Reads the pool's status every second, and remembers enough of it to tell rates."""

import asyncio
import logging
import time
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from promptmill.errors import JobError, PoolError

from .backend import Backend
from .json_checks import Json

log = logging.getLogger("promptmill")

_EVERY_S = 1.0
_HISTORY = 900
_RATE_SAMPLES = 6
_JOB_SAMPLES = 30


class Rates(NamedTuple):
    time: float
    output_tokens: float = 0.0
    prompt_tokens: float = 0.0
    completed: float = 0.0


class Monitor:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self.history: deque[Rates] = deque(maxlen=_HISTORY)
        self._totals: deque[tuple[float, Json]] = deque(maxlen=_RATE_SAMPLES)
        self._progress: dict[str, deque[tuple[float, int]]] = {}

    @property
    def rates(self) -> Rates:
        return self.history[-1] if self.history else Rates(time.time())

    async def run(self, on_refusal: Callable[[PoolError], None]) -> None:
        while True:
            try:
                self._note(await self._backend.watch(), time.monotonic())
            except JobError as error:
                log.warning("Cannot read the pool's status: %s", error.message)
            except PoolError as error:
                if error.code != "no_broker":
                    on_refusal(error)
            await asyncio.sleep(_EVERY_S)

    def seconds_left(self, job: Json) -> float | None:
        """None where it is not moving."""
        if not (samples := self._progress.get(job["id"])):
            return None
        (began, before), (ended, after) = samples[0], samples[-1]
        return unfinished(job) * (ended - began) / (after - before) if after > before else None

    def _note(self, status: Json, now: float) -> None:
        totals = status["totals"]
        if self._totals and any(totals[name] < count for name, count in self._totals[-1][1].items()):
            self._totals.clear()  # the broker has restarted
        self._totals.append((now, totals))
        then, before = self._totals[0]
        rates = [(totals[name] - before[name]) / (now - then or 1) for name in Rates._fields[1:]]
        self.history.append(Rates(time.time(), *(round(rate, 2) for rate in rates)))
        earlier, self._progress = self._progress, {}
        for job in status["running_jobs"]:
            samples = self._progress[job["id"]] = earlier.get(job["id"], deque(maxlen=_JOB_SAMPLES))
            samples.append((now, job["completed"] + job["failed"]))


def unfinished(job: Json) -> int:
    return int(job["total"] - job["completed"] - (job["failed"] or 0))
