"""The sample and the arithmetic, with no engine and no clock."""

import random
import statistics
from collections import Counter

import pytest

from promptmill import data
from promptmill.run.rows import RunRows
from promptmill.run.spec import RunSpec
from promptmill.tune import sample as sampling
from promptmill.tune.candidates import Candidate, Facts, suited_to
from promptmill.tune.results import Findings, Result
from promptmill.tune.speed import Speed, is_enough, speed_of
from promptmill.tune.trial import Run
from promptmill.worker.supervision.checkpoint import Checkpoint


def sample_of(prompts, seed=0):
    read, prompt = data.ReadOptions(), data.PromptOptions()
    spec = RunSpec(data.Input.of_prompts(prompts, read, prompt))
    return sampling.draw_sample(RunRows(spec), seed)


def text(seed, words):
    return " ".join(map(str, random.Random(seed).choices(range(1000), k=words)))


def test_questions_on_one_document_are_sampled_together_also_behind_a_system_prompt(monkeypatch):
    monkeypatch.setattr(sampling, "MOST_ROWS", 120)
    prompts = [f"{text(1000, 100)} {text(number % 100, 400)} question {number}" for number in range(600)]
    first, again, other = ([row.index for row in sample_of(prompts, seed).rows] for seed in (1, 1, 2))
    assert list(Counter(index % 100 for index in first).values()) == [6] * 20
    assert first == again != other


def test_the_first_rows_of_a_sample_come_from_all_over_an_input_that_is_sorted_by_length():
    sample = sample_of([f"{number} " + "word " * (number // 100) for number in range(3000)] + [""])
    assert statistics.mean(row.index for row in sample.rows[:200]) == pytest.approx(1500, rel=0.15)
    assert (sample.whole.rows, sample.unusable_rows) == (3000, 1)


def test_a_rubric_counts_once_and_long_rows_that_were_not_sampled_count_too():
    sample = sample_of([f"{text(1000, 2000)} {text(number, 200)}" for number in range(200)])
    assert sample.whole.new_bytes < 0.3 * 200 * len(sample.rows[0].request.body)

    sample = sample_of([text(number, 1000 if number == 7 else 100) for number in range(21)])
    sample.rows.sort(key=lambda row: row.index == 7)
    run = Run(rows=10, seconds=10.0, computed_tokens=1000, lengths=[(1, 0)] * 10)
    assert speed_of(run, sample, 0.0).running_s == pytest.approx(30, rel=0.1)


def test_the_tail_of_a_sample_is_paid_only_once():
    """Four slots and steps of 0.1 s. One answer takes 100 steps, where 30 would do for all of them at a full engine."""
    sample = sample_of([f"{number:04}" for number in range(1100)])
    run = Run(rows=11, seconds=10.0, most_running=4, lengths=[(100, 100)] + [(2, 2)] * 10)
    speed = speed_of(run, sample, 0.1)
    assert (speed.rows_per_second, speed.running_s) == (pytest.approx(11 / 3), pytest.approx(300 + 7))
    assert is_enough(run, sample)
    assert not is_enough(Run(rows=11, seconds=10.0, most_running=11, lengths=run.lengths), sample)


H100S = {
    "is_simulated": False,
    "gpus": 4,
    "compute_capability": 9.0,
    "tensor_parallel_size": 2,
    "options": {},
    "fingerprint": {"quantization": "unset"},
    "checkpoint": Checkpoint({"num_attention_heads": 32, "num_key_value_heads": 8, "num_nextn_predict_layers": 1}, 0),
    "answer_tokens": 200,
    "repeated_share": 0.5,
}


@pytest.mark.parametrize(
    ("change", "objections"),
    [
        ({}, {}),
        ({"compute_capability": 8.0}, {"FP8 weights": "this one has 8.0", "FP8 cache": "this one has 8.0"}),
        ({"fingerprint": {"quantization": "awq"}}, {"FP8 weights": "is awq already"}),
        ({"gpus": 2}, {"--tp 4": "only 2 GPUs"}),
        ({"checkpoint": Checkpoint({"num_attention_heads": 14}, 0)}, {"--tp 4": "heads", "Own draft head": "has none"}),
        ({"repeated_share": 0.05}, {"N-gram speculation": "only 5%"}),
        ({"answer_tokens": 1}, dict.fromkeys(["Own draft head", "Draft model", "N-gram speculation"], "too short")),
    ],
)
def test_what_does_not_suit_has_its_reason(change, objections):
    candidates = suited_to(Facts(**H100S | change), "small")
    assert [each.name for each in candidates[:2]] == ["FP8 weights", "FP8 cache"]
    assert len(candidates) == 7
    found = {each.name: each.objection for each in candidates if each.objection}
    assert found.keys() == objections.keys()
    assert all(objections[name] in found[name] for name in found)


def test_the_best_of_each_kind_that_gains_are_combined_and_a_lossy_one_is_never_the_exact_one():
    def result(name, kind, is_exact, seconds, error=None):
        return Result(Candidate(name, (name,), kind), is_exact, speed=Speed(1, 1, seconds), error=error)

    findings = Findings(results=[result("yours", "", True, 100), result("noise", "parallel", True, 99)])
    assert (findings.combinations(), findings.fastest_exact().candidate.name) == ([], "yours")
    findings.results += [
        result("fp8", "weights", False, 60),
        result("slower", "cache", False, 120),
        result("ngram", "speculation", True, 90),
        result("draft", "speculation", True, 80),
        result("tp", "parallel", True, 95),
        result("broken", "parallel", True, 10, "it crashed"),
    ]
    assert [each.words for each in findings.combinations()] == [("tp", "draft", "fp8"), ("tp", "draft")]
    assert (findings.fastest_exact().candidate.name, findings.fastest_lossy().candidate.name) == ("draft", "fp8")


def test_a_setting_whose_start_takes_longer_than_it_saves_is_not_the_fastest():
    yours = Result(Candidate("yours"), True, start_s=30, speed=Speed(1, 1, 100))
    draft = Result(Candidate("draft", ("draft",)), True, start_s=90, speed=Speed(1, 1, 80))
    assert Findings(results=[yours, draft]).fastest_exact() is yours
