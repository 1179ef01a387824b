"""Reads the pool's overview every second, and remembers enough of it to tell rates."""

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
_GAP_S = 4.0
_HISTORY = 900
_RATE_SAMPLES = 6


class Rates(NamedTuple):
    time: float
    output_tokens: float = 0.0
    prompt_tokens: float = 0.0
    completed: float = 0.0
    follows_gap: bool = False  # nothing is known about the time since the sample before


class Monitor:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self.history: deque[Rates] = deque(maxlen=_HISTORY)
        self._totals: deque[tuple[float, Json]] = deque(maxlen=_RATE_SAMPLES)
        self._last_look: tuple[float, float] | None = None  # its time, and when that broker had started

    @property
    def rates(self) -> Rates:
        return self.history[-1] if self.history else Rates(time.time())

    async def run(self, on_refusal: Callable[[PoolError], None]) -> None:
        while True:
            try:
                self.note(await self._backend.watch(), time.monotonic())
            except JobError as error:
                log.warning("Cannot read the pool's status: %s", error.message)
            except PoolError as error:
                if error.code != "no_broker":
                    on_refusal(error)
            await asyncio.sleep(_EVERY_S)

    def note(self, overview: Json, now: float) -> None:
        totals, started_at = overview["totals"], overview["broker"]["started_at"]
        last_look, self._last_look = self._last_look, (now, started_at)
        if last_look and (now - last_look[0] > _GAP_S or started_at != last_look[1]):
            # This look is left out too, since what the workers did meanwhile may be counted just after it.
            self._totals.clear()
            return
        self._totals.append((now, totals))
        then, before = self._totals[0]
        if now > then:
            rates = {name: round((totals[name] - before[name]) / (now - then), 2) for name in Rates._fields[1:4]}
            self.history.append(Rates(time.time(), **rates, follows_gap=len(self._totals) == 2))
