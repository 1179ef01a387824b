"""Holds back single requests that the pool has no use for yet.

A program may start 50,000 at once. Each live job costs the client and the broker dozens of objects, which Python's
garbage collector would go through again and again. A request that waits here is only a future.
"""

import asyncio
from collections import Counter, deque
from collections.abc import Callable, Iterable
from typing import NamedTuple

from promptmill.errors import PromptmillError


class Line(NamedTuple):
    """The broker would serve requests that agree in these in the order in which they came, and so does the gate."""

    model: str | None
    priority: int
    rank: int | None


class CallGate:
    def __init__(self, room: Callable[[], int]) -> None:
        self._room = room  # for the unfinished requests of each line
        self._passed: Counter[Line] = Counter()
        self._lines: dict[Line, deque[asyncio.Future[bool]]] = {}
        self._request_ids: dict[asyncio.Future[bool], str] = {}  # of those that wait, and have not been aborted

    async def enter(self, line: Line, request_id: str) -> bool:
        """Returns True once the request may go, and it then has to `leave`. Returns False if it was aborted."""
        if line not in self._lines and self._passed[line] < self._room():
            self._passed[line] += 1
            return True
        turn: asyncio.Future[bool] = asyncio.get_running_loop().create_future()
        self._lines.setdefault(line, deque()).append(turn)
        self._request_ids[turn] = request_id
        try:
            may_go = await turn
            if may_go and turn not in self._request_ids:  # It was aborted just after its turn had come.
                self.leave(line)
                return False
            return may_go
        except asyncio.CancelledError:
            if not turn.cancelled() and not turn.exception() and turn.result():  # Its turn came at the same moment.
                self.leave(line)
            raise
        finally:
            self._request_ids.pop(turn, None)

    def leave(self, line: Line) -> None:
        self._passed[line] -= 1
        if not self._passed[line]:
            del self._passed[line]
        self._let_pass(line)

    def use_new_room(self) -> None:
        for line in list(self._lines):
            self._let_pass(line)

    def abort(self, request_ids: Iterable[str]) -> None:
        wanted = set(request_ids)
        for turn in [turn for turn, request_id in self._request_ids.items() if request_id in wanted]:
            del self._request_ids[turn]
            if not turn.done():
                turn.set_result(False)

    def fail(self, error: PromptmillError) -> None:
        for turn in self._request_ids:
            if not turn.done():
                turn.set_exception(error)

    def _let_pass(self, line: Line) -> None:
        waiting = self._lines.get(line)
        while waiting and self._passed[line] < self._room():
            turn = waiting.popleft()
            if not turn.done():
                turn.set_result(True)
                self._passed[line] += 1
        if not waiting:
            self._lines.pop(line, None)
