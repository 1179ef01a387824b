"""vLLM's scheduler, in which an urgent row starts at the next step, even if the batch or the cache is full.

The rows that started last are preempted for it. They keep their tokens, and are the first to go on.
vLLM's own `priority` policy would only reorder the rows that wait.
"""

import time
from typing import Any

from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.request import RequestStatus

from ... import PROMPT_TOKENS_BESIDE_URGENT

URGENT = -(2**62)  # the `priority` of such a request


class UrgentRowsScheduler(Scheduler):  # type: ignore[misc]
    """It makes room before each step. `AdmittingScheduler` asks it about each row that is to start."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._urgent: list[Any] = []
        self._last_tried: tuple[Any, int] | None = None  # an urgent row, and the tokens that it needed room for
        # These are of one step.
        self._reserved_slots = 0
        self._just_preempted: list[Any] = []
        self._prompt_tokens = 0  # of the other rows that start

    def add_request(self, request: Any) -> None:
        super().add_request(request)
        if request.priority == URGENT:
            self._urgent.append(request)

    def schedule(self, *args: Any, **kwargs: Any) -> Any:
        if self._urgent:
            self._make_room()
        return super().schedule(*args, **kwargs)

    def _admit_urgent(self, request: Any, cached_tokens: int) -> bool:
        """It always may start. If the cache then has no blocks for it, the next step frees some."""
        self._last_tried = request, request.num_tokens - cached_tokens
        self._reserved_slots = max(0, self._reserved_slots - 1)
        return True

    def _admits_beside_urgent(self, request: Any, cached_tokens: int) -> bool:
        # vLLM does not expect a row back in the step that preempted it.
        if request in self._just_preempted or self._prompt_tokens >= PROMPT_TOKENS_BESIDE_URGENT:
            return False
        self._prompt_tokens += request.num_tokens - cached_tokens
        # An urgent row that was passed over, say while its grammar compiles, keeps its place in the batch.
        return not self.running or self._free_slots() > 0

    def _make_room(self) -> None:
        self._urgent = [row for row in self._urgent if not row.is_finished()]
        # A call with thousands of samples must not push out the whole batch.
        favoured = self._urgent[: max(1, self.max_num_running_reqs // 2)]
        to_start = [row for row in favoured if row.status != RequestStatus.RUNNING]
        self._reserved_slots, self._just_preempted, self._prompt_tokens = len(to_start), [], 0
        tried, self._last_tried = self._last_tried, None
        missing_tokens = tried[1] if tried and tried[0] in to_start else 0
        # When the cache runs out, vLLM preempts from the end of this list.
        self.running.sort(key=lambda row: row.priority != URGENT)
        while self.running and self.running[-1].priority != URGENT and (missing_tokens > 0 or self._free_slots() < 0):
            row = self.running.pop()
            missing_tokens -= row.num_computed_tokens
            self._preempt_request(row, time.monotonic())
            self._just_preempted.append(row)
        for row in reversed(to_start):
            if row in self.waiting:
                self.waiting.remove_request(row)
                self.waiting.prepend_request(row)

    def _free_slots(self) -> int:
        return int(self.max_num_running_reqs - len(self.running) - self._reserved_slots)
