"""How far a job has come: the `queue_progress` record, and a bar for terminals and notebooks."""

import math
import sys
import time
import warnings
from collections.abc import Callable, Mapping
from typing import Any, Literal, Self, TypedDict

from .transport.live_job_state import Counts

# Without tqdm's own time left, which takes all rows to cost the same.
_BAR_FORMAT = "{l_bar}{bar}| {n_fmt}/{total_fmt} [{elapsed}, {rate_fmt}{postfix}]"


class QueueProgress(TypedDict):
    type: Literal["queue_progress"]
    completed: int
    queued: int
    unfinished: int
    seconds: float
    completed_response_tokens: int
    unfinished_response_tokens: int
    generated_response_tokens: int


class Progress:
    """Call `update` often, and `close` at the end."""

    def __init__(self, *, bar: bool, on_progress: Callable[[QueueProgress], None] | None, interval_s: float) -> None:
        self._on_progress, self._interval_s = on_progress, interval_s
        self._wants_bar = bar and (_is_in_notebook() or (sys.stderr is not None and sys.stderr.isatty()))
        self._bar: Any = None
        self._started_at = time.monotonic()
        self._due_at = self._started_at + interval_s
        self._first: tuple[float, int] | None = None  # the time and the tokens when this run's first appeared

    @classmethod
    def of_call(cls, options: Mapping[str, Any]) -> Self:
        """As the options of a library call ask for it."""
        interval_s = 30.0 if options.get("progress_interval") is None else options["progress_interval"]
        return cls(
            bar=bool(options.get("use_tqdm", True)), on_progress=options.get("on_progress"), interval_s=interval_s
        )

    @property
    def poll_interval_s(self) -> float | None:
        """None if nobody is watching."""
        if self._on_progress:
            return min(self._interval_s, 0.25)
        return 0.25 if self._wants_bar else None

    def update(self, counts: Counts, label: str = "", *, only_the_bar: bool = False) -> None:
        now = time.monotonic()
        if self._on_progress and now >= self._due_at and not only_the_bar:
            self._due_at = now + self._interval_s
            self._on_progress(self._record(counts))
        # A quick call shows no bar at all.
        if self._wants_bar and now - self._started_at > 0.2:
            self._draw(counts, label, now)

    def finish(self, counts: Counts) -> None:
        counts.unfinished_tokens, counts.seconds_left = 0, None
        self._due_at = 0.0
        self.update(counts)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()

    def _record(self, counts: Counts) -> QueueProgress:
        return QueueProgress(
            type="queue_progress",
            completed=counts.finished,
            queued=counts.queued,
            unfinished=counts.queued - counts.finished,
            seconds=round(time.monotonic() - self._started_at, 3),
            completed_response_tokens=counts.output_tokens,
            unfinished_response_tokens=counts.unfinished_tokens,
            generated_response_tokens=counts.output_tokens + counts.unfinished_tokens,
        )

    def _draw(self, counts: Counts, label: str, now: float) -> None:
        tokens = counts.output_tokens + counts.unfinished_tokens
        if self._first is None or tokens <= self._first[1]:
            self._first = now, tokens
        rate = (tokens - self._first[1]) / max(now - self._first[0], 0.5)
        if self._bar is None:
            self._bar = _new_bar(counts)
        self._bar.n, self._bar.total = counts.finished, counts.queued
        label = label or f"{rate:,.0f} tokens/s"
        if counts.seconds_left:
            label = f"about {self._bar.format_interval(math.ceil(counts.seconds_left))} left, {label}"
        self._bar.set_postfix_str(label, refresh=counts.finished == counts.queued)
        self._bar.update(0)  # which draws it unless it has only just been drawn


def _new_bar(counts: Counts) -> Any:
    # In a notebook without widgets, the import warns that it falls back to a bar of text, which serves as well.
    with warnings.catch_warnings(action="ignore"):
        from tqdm.auto import tqdm
    # Given a number of lines, it also draws on a terminal that reports no size, as a container's may.
    return tqdm(
        total=counts.queued,
        initial=counts.finished,
        unit="row",
        smoothing=0,
        miniters=0,
        nrows=20,
        bar_format=_BAR_FORMAT,
    )


def _is_in_notebook() -> bool:
    ipython = sys.modules.get("IPython")
    return ipython is not None and hasattr(ipython.get_ipython(), "kernel")
