"""Telling an engine that hangs from one that has only just been given work."""


class StallWatch:
    def __init__(self, timeout_s: float) -> None:
        self._timeout_s = timeout_s
        self._steps: int | None = None  # at the last look, if it had work then
        self._since = 0.0

    def has_stalled(self, steps: int, now: float, *, has_work: bool) -> bool:
        """The time counts from the first look that finds it with work and at this step."""
        if not has_work or steps != self._steps:
            self._steps, self._since = steps if has_work else None, now
        return now - self._since > self._timeout_s
