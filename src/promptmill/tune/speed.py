"""From the time of a sample to that of the whole input."""

import heapq
import math
import time
from dataclasses import dataclass

from promptmill.client.jobs.encoding import encode_row
from promptmill.protocol.cache_costs import CacheCosts

from .sample import Sample, Work
from .trial import Run, Trial

FIRST_ROWS = 16
_LONG_ENOUGH_S = 8.0  # A shorter run is too much at the mercy of small delays.
_TIMES_FULL = 2.5  # A sample should fill the engines this many times over.
_OUTPUT_WEIGHT = 3  # A generated token costs about as much as this many tokens of a prompt.
_FEW_STEPS, _MORE_STEPS = 2, 22


@dataclass(frozen=True)
class Speed:
    """At a full engine, for the whole input."""

    rows_per_second: float
    output_tokens_per_second: float
    running_s: float  # with the tail, and without the start


def step_seconds(trial: Trial) -> float:
    """What a step costs however few rows it has. It is 0 for a model that does not generate."""

    def seconds(tokens: int) -> float:
        started = time.monotonic()
        trial.ask([encode_row("Once", {"max_tokens": tokens, "ignore_eos": True}, {})])
        return time.monotonic() - started

    if trial.info.is_pooling:
        return 0.0
    few = min(seconds(_FEW_STEPS), seconds(_FEW_STEPS))
    return max(0.0, seconds(_MORE_STEPS) - few) / (_MORE_STEPS - _FEW_STEPS)


def speed_of(run: Run, sample: Sample, step_s: float) -> Speed:
    """The sample's prompts and answers are each scaled up by their own ratio, in case its rows are not typical."""
    tail_s = _tail_seconds(run, run.most_running or len(run.lengths), step_s)
    part, whole = sample.work_of(run.rows), sample.whole
    full_s = (run.seconds - tail_s) * _times_the_work(run, part, whole)
    output_tokens = run.output_tokens * whole.max_tokens / part.max_tokens
    return Speed(whole.rows / full_s, output_tokens / full_s, full_s + tail_s)


def is_enough(run: Run, sample: Sample) -> bool:
    """Whether a larger sample would tell no more: the engines were full for long enough, or there is no more."""
    was_full = 0 < 2 * run.most_running <= len(run.lengths)
    return run.rows == len(sample.rows) or (was_full and run.seconds >= _LONG_ENOUGH_S)


def next_size(run: Run, trial: Trial, step_s: float, most_s: float) -> int:
    """How many rows would be enough, as far as they are expected to take no more than `most_s`."""
    sequences = len(run.lengths) or 1
    room = sum(worker["max_num_seqs"] for worker in trial.workers)
    if cache_tokens := sum(worker["cache_tokens"] for worker in trial.workers):
        costs = CacheCosts(**trial.workers[0]["cache_costs"])
        taken = costs.tokens(run.computed_tokens + run.output_tokens + 1, sequences, states=sequences)
        room = min(room, math.ceil(cache_tokens * sequences / taken))
    tail_s = _tail_seconds(run, room, step_s)
    row_s = (run.seconds - tail_s) / run.rows
    wanted = max(2 * run.rows, _TIMES_FULL * room * run.rows / sequences, 1.5 * _LONG_ENOUGH_S / row_s)
    return int(min(wanted, (most_s - tail_s) / row_s))


def _tail_seconds(run: Run, slots: int, step_s: float) -> float:
    """The cost of the steps that a full engine would not have needed. A job pays it once, however long it is."""
    ends = [0] * max(1, slots)
    # The highest limits start first, and each answer takes the first slot that is free.
    for _, tokens in sorted(run.lengths, key=lambda each: -(each[0] or math.inf)):
        heapq.heapreplace(ends, ends[0] + tokens)
    return min((max(ends) - sum(ends) / len(ends)) * step_s, 0.9 * run.seconds)


def _times_the_work(run: Run, part: Work, whole: Work) -> float:
    prompts, answers = run.computed_tokens + 1, _OUTPUT_WEIGHT * run.output_tokens
    scaled = prompts * whole.new_bytes / part.new_bytes + answers * whole.max_tokens / part.max_tokens
    return scaled / (prompts + answers)
