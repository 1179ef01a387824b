"""Lets only so many steps run at once."""

import asyncio
from collections import deque

MOST_STEPS = 64  # in processes, and as many on threads


class TurnsToRun:
    """A semaphore whose limit can change. Turns are given in the order of asking."""

    def __init__(self, limit: int) -> None:
        self._limit, self._taken = limit, 0
        self._queue: deque[asyncio.Future[None]] = deque()

    @property
    def has_queue(self) -> bool:
        """Whether a step waits for its turn."""
        return bool(self._queue)

    async def take(self) -> None:
        """Wait for a turn, which must then be given back."""
        turn = asyncio.get_running_loop().create_future()
        self._queue.append(turn)
        self._hand_out()
        try:
            await turn
        except asyncio.CancelledError:
            if not turn.cancelled():
                self.give_back()
            raise

    def give_back(self) -> None:
        """The step has ended."""
        self._taken -= 1
        self._hand_out()

    def set_limit(self, limit: int) -> None:
        """A lower one takes no turn away."""
        self._limit = limit
        self._hand_out()

    def _hand_out(self) -> None:
        while self._queue and self._taken < self._limit:
            turn = self._queue.popleft()
            if not turn.cancelled():
                self._taken += 1
                turn.set_result(None)
