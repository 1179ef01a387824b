"""What counts as a change of the answers, with no engine."""

from types import SimpleNamespace

import pytest

from promptmill.protocol.rows import Row
from promptmill.tune.agreement import Agreement, has_strayed
from promptmill.tune.exactness import Baseline
from promptmill.tune.trial import Run
from promptmill.worker.engines import EngineInfo
from tests.tune.test_estimates import sample_of

SAME = Agreement(1.0, 0.0, 0, 100, strayed_answers=0.0)


def info(context=1000, dtype="bfloat16"):
    return EngineInfo(context, 8, 8, False, {}, fingerprint={"dtype": dtype})


def run_of(*prompt_tokens, max_tokens=50):
    """Each answer has ten tokens. A prompt of None is refused."""
    run = Run(len(prompt_tokens))
    for tokens in prompt_tokens:
        answer = {"prompt_tokens": tokens, "outputs": [{"token_ids": [1] * 10}]}
        run.write(0, None, Row(b"", max_tokens, b""), 0, answer if tokens else {"error": ("code", "too long")}, False)
    return run


def change(*, context=1000, dtype="bfloat16", ours=None, theirs=None, longest=None, agreement=SAME, noise=SAME):
    """The input has three rows, of which the sample has two."""
    baseline = Baseline(info(dtype=dtype), sample_of(["a", "b", "c"]), theirs or run_of(20, 20), noise, True)
    trial = SimpleNamespace(info=info(context, dtype), run=lambda rows: longest)
    return baseline.change_by(trial, ours or theirs or run_of(20, 20), agreement)


def test_a_shorter_context_must_hold_the_rows_outside_the_sample_too():
    assert change(context=200, longest=run_of(100)) is None
    assert "may cut answers off" in change(context=200, longest=run_of(160))
    assert "refuses some of the longest rows: too long" in change(context=200, longest=run_of(None))
    assert "may cut" in change(context=200, theirs=run_of(20, 20, max_tokens=0), longest=run_of(100, max_tokens=0))


def test_a_longer_context_changes_the_answers_that_yours_cuts_off():
    assert change(context=2000, theirs=run_of(20, 990)) == "a context of 1,000 tokens cuts answers off"


def test_the_longest_rows_are_found_wherever_they_are(monkeypatch):
    monkeypatch.setattr("promptmill.tune.sample.MOST_ROWS", 4)
    sample = sample_of([f"{number} " + "word " * (500 if number == 77 else 5) for number in range(200)])
    assert 77 in [row.index for row in sample.longest]


def test_one_refused_request_or_a_prompt_that_is_cut_is_a_change():
    assert "refuses 1 requests" in change(ours=run_of(20, None))
    assert "have 35 tokens in place of 40" in change(ours=run_of(20, 15))


def test_rounding_and_noise_are_no_change_but_more_is():
    rounded, more = Agreement(0.98, 0.02, 3, 100), Agreement(0.9, 0.1)
    assert change(agreement=rounded) is None
    assert "logprobs" in change(agreement=rounded, dtype="float32")
    assert "logprobs" in change(agreement=more)
    assert change(agreement=more, noise=Agreement(0.95, 0.04)) is None
    assert change(agreement=Agreement(changed_results=30, compared_results=100)) == "30 of 100 results change"


@pytest.mark.parametrize(
    ("tokens", "has"), [([1, 1], False), ([1, 2, 9], False), ([1, 3], True), ([1, 4], True), ([1], True)]
)
def test_a_greedy_answer_may_leave_the_baselines_only_at_a_near_tie(tokens, has):
    top = {1: (-0.7, 1, None), 2: (-0.8, 2, None), 3: (-3.0, 3, None)}
    baselines = {"outputs": [{"token_ids": [1, 1], "logprobs": [top, top]}]}
    assert has_strayed({"outputs": [{"token_ids": tokens}]}, baselines) == has
