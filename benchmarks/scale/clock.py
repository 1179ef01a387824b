"""Virtual time."""

import heapq
from collections.abc import Callable
from itertools import count

_LONGEST_S = 24 * 3600.0


class Clock:
    def __init__(self) -> None:
        self.now = 0.0
        self._events: list[tuple[float, int, Callable[[], object]]] = []
        self._order = count()

    def after(self, delay_s: float, action: Callable[[], object]) -> None:
        heapq.heappush(self._events, (self.now + delay_s, next(self._order), action))

    def every(self, period_s: float, action: Callable[[], object]) -> None:
        action()
        self.after(period_s, lambda: self.every(period_s, action))

    def run_until(self, done: Callable[[], object]) -> None:
        while not done():
            self.now, _, action = heapq.heappop(self._events)
            if self.now > _LONGEST_S:
                raise TimeoutError("the pool did not finish in a day of virtual time")
            action()

    def run_for(self, period_s: float) -> None:
        until = self.now + period_s
        self.after(period_s, lambda: None)
        self.run_until(lambda: self.now >= until)
