"""A guess at the rows of a pipeline that are between two turns, and whose contexts still take room in a worker's cache.

A client admits as many rows as all the caches hold together. A worker whose rows are all with the client looks idle,
but if it were given the new rows too, they would push out the contexts that its own rows come back for.
"""

from collections import deque

REST_S = 1.0  # a row that stays away for longer has ended, or waits for something slow


class RestingRows:
    def __init__(self) -> None:
        self._answered_at: dict[str, deque[float]] = {}  # by worker id; none is empty

    def on(self, worker_id: str) -> int:
        return len(self._answered_at.get(worker_id, ()))

    def note_answers(self, worker_id: str, count: int, now: float) -> None:
        self._answered_at.setdefault(worker_id, deque()).extend([now] * count)

    def note_request(self, came_back_to: str | None) -> None:
        """A request that is no next turn takes the place of a row that has ended: probably the longest at rest."""
        if came_back_to is not None and came_back_to in self._answered_at:
            self._forget_one(came_back_to)
        elif self._answered_at:
            self._forget_one(min(self._answered_at, key=lambda worker_id: self._answered_at[worker_id][0]))

    def forget_old(self, now: float) -> None:
        for worker_id, times in list(self._answered_at.items()):
            while times and times[0] < now - REST_S:
                self._forget_one(worker_id)

    def _forget_one(self, worker_id: str) -> None:
        self._answered_at[worker_id].popleft()
        if not self._answered_at[worker_id]:
            del self._answered_at[worker_id]
