"""The count of drafts, on a simulated GPU whose steps are bound by reading or by their matrix products."""

import random
from collections import Counter, deque
from itertools import takewhile

import pytest

from promptmill.worker.engines.vllm.speculation.draft_count import MOST_DRAFTS, MOST_ROWS, DraftCount


class Fixed(DraftCount):
    def __init__(self, drafts):
        super().__init__()
        self.choose = lambda rows: drafts


def run(count, lengths, prompt, acceptance):
    """Returns the seconds, and each step's rows and drafts. `acceptance` is a function of the step's number."""
    rng, left, seconds, steps = random.Random(0), list(lengths), 0.0, []
    chosen = deque([0, 0])  # A count is chosen while an earlier step runs, and its drafts are verified in a later one.
    while left:
        chosen.append(count.choose(len(left)))
        drafts, rows, chance = chosen.popleft(), len(left), acceptance(len(steps))
        step_s = max(0.005, rows * (1 + drafts) * 25e-6) + rows * (prompt + len(steps)) * 45e-9 + 0.0002 * bool(drafts)
        accepted = [len(list(takewhile(lambda _, p=chance: rng.random() < p, range(drafts)))) for _ in left]
        left = [tokens - 1 - its for tokens, its in zip(left, accepted, strict=True) if tokens > 1 + its]
        if drafts:
            count.acceptance.note(drafts, [Counter(accepted)[each] for each in range(MOST_DRAFTS + 1)])
        count.note_step(rows, drafts, step_s * rng.uniform(0.98, 1.02), only_decoded=True)
        seconds += step_s
        steps.append((rows, drafts))
    return seconds, steps


JOBS = {
    "few long rows": ([3000] * 40, 2000),
    "a full batch of short rows": ([250] * 380, 100),
    "a long tail": ([min(1500, 50 + int(random.Random(row).expovariate(1 / 300))) for row in range(700)], 100),
}


@pytest.mark.parametrize("job", JOBS)
def test_drafts_that_are_never_accepted_cost_under_two_percent(job):
    seconds = [run(count, *JOBS[job], lambda step: 0)[0] for count in (Fixed(0), DraftCount())]
    assert seconds[0] / seconds[1] > 0.98


@pytest.mark.parametrize("acceptance", [0.2, 0.5, 0.8])
@pytest.mark.parametrize("job", JOBS)
def test_it_comes_near_the_best_fixed_count(job, acceptance):
    fixed = [run(Fixed(drafts), *JOBS[job], lambda step: acceptance)[0] for drafts in (0, 1, 3)]
    seconds, _ = run(DraftCount(), *JOBS[job], lambda step: acceptance)
    assert fixed[0] / seconds > 0.98
    assert min(fixed) / seconds > 0.88


@pytest.mark.parametrize("acceptance", [0, 0.5])
def test_a_short_job_does_as_well_after_another_as_on_a_new_engine(acceptance):
    count, job = DraftCount(), ([60 + row for row in range(160)], 1200, lambda step: acceptance)
    first, _ = run(count, *job)
    for _ in range(5):
        count.forget_costs()
        assert run(count, *job)[0] < 1.03 * first


def test_the_count_rises_in_the_tail_and_stays_within_the_graphs():
    _, steps = run(DraftCount(), *JOBS["a long tail"], lambda step: 0.5)
    assert Counter(drafts for rows, drafts in steps if rows > 400).most_common(1)[0][0] == 0
    assert Counter(drafts for rows, drafts in steps if rows < 40).most_common(1)[0][0] == 3
    assert all(rows <= MOST_ROWS[drafts] for rows, drafts in steps if drafts)


def test_drafting_stops_within_a_few_steps_once_nothing_is_accepted():
    _, steps = run(DraftCount(), [1500] * 150, 500, lambda step: 0.8 * (step < 300))
    assert Counter(drafts for _, drafts in steps[250:300]).most_common(1)[0][0] == 3
    assert sum(drafts > 0 for _, drafts in steps[315:365]) <= 6


@pytest.mark.parametrize("change", ["many more rows", "steps that read prompts"])
def test_costs_that_may_no_longer_hold_are_forgotten(change):
    count = DraftCount()
    run(count, [600] * 20, 4000, lambda step: 0.8)
    assert max(count.choose(20) for _ in range(5)) == 3
    for _ in range(40 * (change == "steps that read prompts")):
        count.note_step(20, 3, 0.1, only_decoded=False)
    assert count.choose(200 if change == "many more rows" else 20) == 0
