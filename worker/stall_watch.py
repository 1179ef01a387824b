"""Telling an engine that hangs from one that has only just been given work."""


class StallWatch:
    def __init__(self, timeout_s: float) -> None:
        self._timeout_s = timeout_s
        self._steps: int | None = None  # at the last look, if it had work then
        self._since = 0.0
        self.stalled_s = 0.0  # at the last look

    def has_stalled(self, steps: int, now: float, *, has_work: bool) -> bool:
        """The time counts from the first look that finds it with work and at this step."""
        if not has_work or steps != self._steps:
            self._steps, self._since = steps if has_work else None, now
        self.stalled_s = now - self._since
        return self.stalled_s > self._timeout_s
