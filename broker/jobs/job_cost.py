"""What the rest of one job will cost, in seconds of a worker, going by the rows that have ended lately.

Rows run in the order of their limits and their prompts, so those that remain may be unlike those that have run. Nor
does anyone know how long their answers will be. So the rest is priced in each way that could be right: a prompt costs
by the row or by its size, and an answer is as long as the last ones, or follows its prompt's size, or follows its
limit. Where those prices are far apart, there is no estimate.
"""

import math
from collections import deque
from collections.abc import Collection
from statistics import fmean
from typing import NamedTuple

from promptmill.protocol.messages import StepTimes
from promptmill.protocol.work import Work

from ..scheduling.state import Job

LEAST_ROWS = 32  # fewer say little about the others
_LEAST_S = 4.0
_WINDOW_S = 5.0
_WINDOW_SHARE = 0.2  # of the job's time so far, if that is longer
_SAMPLE_SHARE = 0.01  # of that time lies between two samples, so that a long job keeps no more of them
_WIDEST = 1.4  # the highest price over the lowest
_UNFINISHED_ROUND = 2  # A first round may last this many times as long as it has so far.
_PARAMETER_BYTES = 64  # about this much of a request is not its prompt
_LEAST_PROMPT_BYTES = 16
# However few sequences a step has, it takes as long as this many more would add: the least and the most.
_FIXED_SEQUENCES = (128, 256)


class _Sample(NamedTuple):
    """The job at one moment."""

    time: float
    left: Work
    finished_tokens: int
    made_tokens: int  # with those of the rows that are running
    worker_s: float
    steps: StepTimes


class _Rounds:
    """Times how long it takes until all the rows that the workers hold at one moment have ended."""

    def __init__(self) -> None:
        self._tickets: list[int] = []
        self._began_at = self._now = 0.0
        self._past: deque[tuple[float, float]] = deque(maxlen=8)  # when each began and ended

    def note(self, held: Collection[int], worker_s: float) -> None:
        self._now, was_under_way = worker_s, bool(self._tickets)
        while self._tickets and self._tickets[-1] not in held:
            self._tickets.pop()
        if not self._tickets:
            if was_under_way:
                self._past.append((self._began_at, worker_s))
            self._tickets, self._began_at = list(held), worker_s

    def least_and_most_s(self, since: float) -> tuple[float, float]:
        """How long a round takes, going by those that ended since then. All times are the job's worker-seconds."""
        so_far_s = self._now - self._began_at
        if not self._past:
            return so_far_s, _UNFINISHED_ROUND * so_far_s
        recent = [(began, ended) for began, ended in self._past if ended > since] or [self._past[-1]]
        round_s = max(so_far_s, fmean(ended - began for began, ended in recent))
        return round_s, round_s


class JobCost:
    def __init__(self, left: Work, now: float) -> None:
        self._began_at, self._left, self._unfinished_tokens = now, left, 0
        self._worker_s, self._made_tokens, self._steps = 0.0, 0, StepTimes()
        self._window: deque[_Sample] = deque()
        self._rounds = _Rounds()

    def spend(self, worker_s: float, made_tokens: int, steps: StepTimes) -> None:
        """The job has had this much more of the workers."""
        self._worker_s += worker_s
        self._made_tokens += made_tokens
        self._steps = self._steps.plus(steps)

    def note(self, job: Job, left: Work, held: Collection[int], now: float) -> None:
        """`held` are the tickets that are with the workers."""
        self._rounds.note(held, self._worker_s)
        # Only moments at which rows have ended count. Before the first, the engines were still filling up.
        if left.rows < self._left.rows:
            self._add(_Sample(now, left, job.output_tokens, self._made_tokens, self._worker_s, self._steps), len(held))
        elif left.rows > self._left.rows:  # Its failed rows were queued again.
            self._window.clear()
        self._left, self._unfinished_tokens = left, job.unfinished_tokens

    def of_the_rest(self, held: int, started: int, batch_size: int) -> float | None:
        """None while too little is known.

        The workers hold `held` of its rows and have begun `started` of those. A step has `batch_size` sequences.
        """
        if not self._window:
            return None
        first, last, left = self._window[0], self._window[-1], self._left
        done, window_s = first.left.minus(last.left), last.worker_s - first.worker_s
        if last.time - first.time < _LEAST_S or done.rows < max(started, LEAST_ROWS):
            return None

        # Each of these says how many times the window's work remains.
        by_rows = left.rows / done.rows
        by_size = _prompt_bytes(left) / _prompt_bytes(done)
        prompts = [multiple * (1 - started / left.rows) for multiple in (by_rows, by_size)]
        answers = self._multiples_of_answers(by_rows, by_size) or prompts
        prices_s = [
            window_s * (share * answer + (1 - share) * prompt)
            for share in _shares_of_answers(last.steps.minus(first.steps))
            for answer in answers
            for prompt in prompts
        ]

        # At the end, the longest answers go on alone, in quicker steps.
        usual_round_s, shortening = window_s * held / done.rows, min(1.0, max(answers) / by_rows)
        rounds_s = self._rounds.least_and_most_s(since=first.worker_s)
        short_tail_s, long_tail_s = (
            shortening * max(0.0, round_s - usual_round_s) * fixed / (fixed + batch_size)
            for round_s, fixed in zip(rounds_s, _FIXED_SEQUENCES, strict=True)
        )
        lowest_s, highest_s = min(prices_s) + short_tail_s, max(prices_s) + long_tail_s
        if lowest_s < shortening * rounds_s[0] / 2:
            return None  # It now depends on whether one of the last rows has a long answer.
        return math.sqrt(lowest_s * highest_s) if 0 < highest_s <= _WIDEST * lowest_s else None

    def _multiples_of_answers(self, by_rows: float, by_size: float) -> list[float]:
        """How many times the window's tokens may be still to make. It is empty for a job that makes none."""
        first, last = self._window[0], self._window[-1]
        # These differ since rows were under way at both ends of the window.
        finished, made = last.finished_tokens - first.finished_tokens, last.made_tokens - first.made_tokens
        allowed = first.left.max_tokens - last.left.max_tokens
        if min(finished, made, allowed) <= 0:
            return []
        by_limits = self._left.max_tokens / allowed
        at_most = by_limits * max(allowed, finished)  # No answer passes its limit, but a request may ask for several.
        guesses = [by_limits * finished, by_rows * finished, by_size * finished, by_rows * made, by_size * made]
        return [(min(tokens, at_most) - self._unfinished_tokens) / made for tokens in guesses]

    def _add(self, sample: _Sample, running: int) -> None:
        window, age_s = self._window, sample.time - self._began_at
        if len(window) > 2 and sample.time - window[-2].time < _SAMPLE_SHARE * age_s:
            window.pop()
        window.append(sample)
        # Rows that start together end together, so a window must see all that the workers hold pass through.
        least_s, least_rows = max(_WINDOW_S, _WINDOW_SHARE * age_s), max(2 * running, 4 * LEAST_ROWS)
        while len(window) > 2 and sample.time - window[1].time >= least_s:
            if window[1].left.rows - sample.left.rows < least_rows:
                break
            window.popleft()


def _prompt_bytes(work: Work) -> int:
    return max(work.size_bytes - _PARAMETER_BYTES * work.rows, _LEAST_PROMPT_BYTES * work.rows)


def _shares_of_answers(steps: StepTimes) -> tuple[float, float]:
    """The least and the most of the engines' time that can have gone to answers."""
    if steps.all_s <= 0:
        return 0.0, 1.0
    return min(1.0, steps.answers_s / steps.all_s), min(1.0, (steps.answers_s + steps.unknown_s) / steps.all_s)
