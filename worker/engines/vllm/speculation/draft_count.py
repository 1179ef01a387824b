"""How many tokens to draft for each row: the count that gives the most tokens in a second.

A step's cost depends on the card, the model, the rows' contexts and what they share. So it is not modelled but
measured, by trying another count for a few steps now and then. Trials may waste a hundredth of the engine's time.
vLLM's own adaptive count would not do, since it assumes one length of context and refuses LoRA.
"""

import statistics
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field

MOST_DRAFTS = 3
# For each count, the most rows that a step with it may have. Larger steps are bound by their matrix products.
MOST_ROWS = {3: 384, 1: 512}

TRIAL_STEPS = 3
TRIAL_SHARE = 0.01
FIRST_ALLOWANCE_S, MOST_ALLOWANCE_S = 0.02, 0.5
LEAST_PRICE = 0.1  # of a trial's time, so that counts which are about as good are not tried all the time
MARGIN = 1.02  # by which drafting must be faster, since the times are noisy
_PIPELINE_STEPS = 4  # from the choice of a count until the output of a step that has verified it, at most
_GROWTH = 1.5  # With so many times the rows, an earlier cost means nothing.
_BLIND_STEPS = 32  # Nor does it after so many steps that read prompts, and so could not be timed.
_REMEMBERED_DRAFTS = 500


class Acceptance:
    """For each position of a draft, the chance that it is right if all before it were."""

    def __init__(self) -> None:
        self._right, self._checked = [1.0] * MOST_DRAFTS, [2.0] * MOST_DRAFTS

    def note(self, drafts: int, rows_by_accepted: Sequence[int]) -> None:
        """Take a step in which `rows_by_accepted[n]` rows had `n` of their `drafts` accepted."""
        for position in range(drafts):
            checked = sum(rows_by_accepted[position:])
            kept = _REMEMBERED_DRAFTS / (_REMEMBERED_DRAFTS + checked)
            self._checked[position] = kept * self._checked[position] + checked
            self._right[position] = kept * self._right[position] + checked - rows_by_accepted[position]

    def tokens_a_step(self, drafts: int) -> float:
        """What a row can expect."""
        tokens = chance = 1.0
        for position in range(drafts):
            chance *= self._right[position] / self._checked[position]
            tokens += chance
        return tokens


@dataclass
class _Trial:
    drafts: int
    rows: int
    usual_drafts: int
    usual_s: float
    steps_to_draft: int = TRIAL_STEPS
    steps_to_wait: int = TRIAL_STEPS + _PIPELINE_STEPS
    times_s: list[float] = field(default_factory=list)


class DraftCount:
    """It does no I/O and reads no clock: `choose` is asked before each step, and `note_step` is told after it."""

    def __init__(self) -> None:
        self.acceptance = Acceptance()
        self._allowance_s = FIRST_ALLOWANCE_S
        self.forget_costs()

    def forget_costs(self) -> None:
        """Draft nothing until a trial shows that it pays."""
        self._costs = {0: 1.0}  # A step's time with each count that has been tried, against that without drafts.
        self._turns = deque([1, MOST_DRAFTS, 0])  # The count that was tried longest ago is first.
        self._measured_rows = 0
        self._usual = 0
        self._usual_times_s: deque[float] = deque(maxlen=TRIAL_STEPS)
        self._trial: _Trial | None = None
        self._blind_steps = 0

    def choose(self, rows: int) -> int:
        """The count to draft after a step of so many rows."""
        if self._measured_rows and rows > _GROWTH * self._measured_rows:
            self.forget_costs()
        allowed, trial = _allowed(rows), self._trial
        if trial and trial.steps_to_draft and trial.drafts in allowed:
            trial.steps_to_draft -= 1
            return trial.drafts
        tried = [drafts for drafts in allowed if drafts in self._costs]
        best = max(tried, key=lambda drafts: self._speed(drafts) * (1 if drafts else MARGIN))
        if best != self._usual:
            self._usual = best
            self._usual_times_s.clear()
        return best

    def note_step(self, rows: int, drafts: int, seconds: float, *, only_decoded: bool) -> None:
        """Take a step that has ended, in which the rows verified so many `drafts` each."""
        self._allowance_s = min(MOST_ALLOWANCE_S, self._allowance_s + TRIAL_SHARE * seconds)
        self._blind_steps = 0 if only_decoded else self._blind_steps + 1
        if self._blind_steps > _BLIND_STEPS:
            self.forget_costs()
        elif self._trial:
            trial = self._trial
            is_same_load = abs(rows - trial.rows) <= max(1, trial.rows // 10)
            if only_decoded and drafts == trial.drafts and is_same_load:
                trial.times_s.append(seconds)
            trial.steps_to_wait -= 1
            if len(trial.times_s) == TRIAL_STEPS or not trial.steps_to_wait:
                self._end_trial(trial)
        elif only_decoded and drafts == self._usual:
            self._usual_times_s.append(seconds)
            if len(self._usual_times_s) == TRIAL_STEPS:
                self._begin_trial_if_affordable(rows)

    def _speed(self, drafts: int) -> float:
        return self.acceptance.tokens_a_step(drafts) / self._cost(drafts)

    def _cost(self, drafts: int) -> float:
        """Until it is tried, each draft is taken to cost what the first does, and that as much as a row."""
        return self._costs.get(drafts, 1 + drafts * max(0.0, self._costs.get(1, 2.0) - 1))

    def _price_s(self, trial: _Trial) -> float:
        """The time that the trial wastes, as far as we know."""
        trial_s = TRIAL_STEPS * trial.usual_s * self._cost(trial.drafts) / self._costs[trial.usual_drafts]
        return trial_s * max(LEAST_PRICE, 1 - self._speed(trial.drafts) / self._speed(trial.usual_drafts))

    def _begin_trial_if_affordable(self, rows: int) -> None:
        rivals = [drafts for drafts in self._turns if drafts != self._usual and drafts in _allowed(rows)]
        if rivals:
            trial = _Trial(rivals[0], rows, self._usual, statistics.median(self._usual_times_s))
            # A new load's first trial is on credit, since the trials before it have spent what was saved.
            if (self._price_s(trial) if self._measured_rows else 0) <= self._allowance_s:
                self._trial = trial

    def _end_trial(self, trial: _Trial) -> None:
        self._trial = None
        self._usual_times_s.clear()
        self._turns.remove(trial.drafts)
        self._turns.append(trial.drafts)
        if len(trial.times_s) >= 2:
            slowdown = statistics.median(trial.times_s) / trial.usual_s
            if trial.drafts:
                self._costs[trial.drafts] = self._costs[trial.usual_drafts] * slowdown
            else:
                self._costs[trial.usual_drafts] = 1 / slowdown
            self._measured_rows = trial.rows
        # A trial that has found a better count is free, so that the next one follows at once.
        if self._speed(trial.drafts) <= MARGIN * self._speed(trial.usual_drafts):
            self._allowance_s -= self._price_s(trial)


def _allowed(rows: int) -> list[int]:
    return [0, *(drafts for drafts, most_rows in MOST_ROWS.items() if rows <= most_rows)]
