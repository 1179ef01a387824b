"""Each worker's part of what has finished lately, so that a slow one gets less of a job's tail."""

from collections import Counter

from .state import Worker

ENOUGH = 256  # fewer requests than this say little about a worker
SLACK = 1.25  # workers of one speed differ by chance


class WorkerSpeeds:
    def __init__(self) -> None:
        self._finished: Counter[Worker] = Counter()
        self._total = 0

    def note(self, worker: Worker, finished: int, active: int) -> None:
        """It remembers about as many requests as the pool holds, which is `active`."""
        self._finished[worker] += max(0, finished)
        self._total += max(0, finished)
        if self._total > 2 * max(active, ENOUGH):
            self._finished = Counter({each: count // 2 for each, count in self._finished.items()})
            self._total = self._finished.total()

    def forget(self, worker: Worker) -> None:
        self._total -= self._finished.pop(worker, 0)

    def share(self, worker: Worker, outstanding: int, even: int) -> int:
        """The most requests that the worker should hold. One that has finished none may be new, and not slow."""
        if not (worker.active and self._finished[worker] and self._total >= ENOUGH):
            return outstanding
        return max(even // 4, int(SLACK * outstanding * self._finished[worker] / self._total))
