"""How much of an engine's time goes to answers, and how much to prompts. It reads no clock.

A job's long answers start first, so its time left depends on what a prompt costs beside a token of an answer. A *plain*
step only adds a token to each answer. Whatever another step takes beyond that goes to its prompts.
"""

from promptmill.protocol.messages import StepTimes

from .engines import Load

_ENOUGH_STEPS = 8
_REMEMBERED_STEPS = 32


class StepTimer:
    def __init__(self) -> None:
        self._times = StepTimes()
        self._stepped_at: float | None = None  # None while the engine rests
        self._running = self._finished = 0  # after the last step
        self._was_quiet = False
        # The mean time and size of the latest plain steps, and how many of them there were.
        self._plain_s, self._plain_size, self._plain_steps = 0.0, 0.0, 0

    def note_step(self, load: Load, finished: int, now: float) -> None:
        """`finished` requests have left the engine since it started."""
        is_quiet = (load.running, finished) == (self._running, self._finished)
        if self._stepped_at is not None:
            # vLLM schedules ahead, so a request may show as running one step before its prompt is computed.
            is_plain = is_quiet and self._was_quiet and load.running > 0
            self._count(now - self._stepped_at, max(load.running, self._running), is_plain=is_plain)
        self._running, self._finished, self._was_quiet = load.running, finished, is_quiet
        self._stepped_at = now if load.sequences else None

    def rest(self) -> None:
        """The engine is paused, so the time until its next step is no work."""
        self._stepped_at = None

    def take(self) -> StepTimes:
        """The times of the steps since the last call."""
        times, self._times = self._times, StepTimes()
        return times

    def _count(self, step_s: float, size: int, *, is_plain: bool) -> None:
        if is_plain:
            self._plain_steps = min(self._plain_steps + 1, _REMEMBERED_STEPS)
            self._plain_s += (step_s - self._plain_s) / self._plain_steps
            self._plain_size += (size - self._plain_size) / self._plain_steps
            times = StepTimes(step_s, answers_s=step_s)
        elif self._plain_steps >= _ENOUGH_STEPS:
            # A plain step of this size would take as long as the others, or in proportion, or something between.
            least_s, most_s = sorted((self._plain_s, self._plain_s * size / self._plain_size))
            times = StepTimes(step_s, answers_s=least_s, unknown_s=max(0.0, min(most_s, step_s) - least_s))
        else:
            times = StepTimes(step_s, unknown_s=step_s)
        self._times = self._times.plus(times)
