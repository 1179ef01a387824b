"""Which of the engine's options a resume compares."""

import json

import pytest

from promptmill import UsageError
from promptmill.data import Input, PromptOptions, ReadOptions
from promptmill.run.requests import Recipe
from promptmill.run.resuming import resume
from promptmill.run.spec import Plan
from promptmill.run.state import State
from promptmill.worker.supervision.settings import Settings


@pytest.fixture
def state(tmp_path):
    return State(tmp_path)


def run(state, *words):
    """Begins or resumes a run, and leaves its manifest as the runner does once the model has loaded."""
    source = Input.of_prompts(["a"], ReadOptions(), PromptOptions())
    plan = Plan(source, ReadOptions(), PromptOptions(), Recipe(), "m", Settings.of("m", {}, words=words))
    manifest = resume(plan, state)
    assert manifest.asked == plan.options  # Otherwise appended rows would be refused.
    state.save(manifest.model_copy(update={"started": True}))
    return manifest.job


def begun_by_the_first_release(state, asked):
    manifest = {"format": 1, "job": "old", "started": True, "asked": {"--model": "m", **asked}}
    (state.folder / "manifest.json").write_text(json.dumps(manifest))


@pytest.mark.parametrize(
    "words",
    [
        ["--logprobs-mode", "processed_logprobs"],
        ["--pooler-config", '{"pooling_type": "CLS"}'],
        ["--convert", "embed"],
        ["--tokenizer-revision", "v2"],
        ["--tokenizer-mode", "slow"],
        ["--code-revision", "v2"],
        ["--hf-config-path", "other"],
        ["--logits-processors", "a:One", "b:Two"],
        ["--quantization", "awq"],
        ["--hf-overrides.rope_theta", "5"],
    ],
    ids=" ".join,
)
def test_an_option_that_changes_the_answers_may_be_neither_added_nor_changed_nor_left_out(state, tmp_path, words):
    name = words[0].partition(".")[0]
    assert run(state, *words) == run(state, *words)
    for others in ([], [*words[:-1], "another"]):
        with pytest.raises(UsageError, match=f"{name} was .* and is now"):
            run(state, *others)
    (tmp_path / "plain").mkdir()
    run(plain := State(tmp_path / "plain"))
    with pytest.raises(UsageError, match=f"{name} was not given"):
        run(plain, *words)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (["--hf-overrides", '{"a":1,"b":2}'], ["--hf-overrides", '{ "b": 2,  "a": 1}']),
        (["--hf-overrides", '{"a": {"b": 1, "c": "x"}}'], ["--hf_overrides.a.c=x", "--hf-overrides.a.b", "1"]),
        (["--chat_template", "t.jinja"], ["--chat-template=t.jinja"]),
        (["-q", "awq"], ["--quantization=awq"]),
        ([], ["--logprobs-mode", "raw_logprobs", "--convert=auto", "--hf-overrides", "{}"]),
        ([], ["--dtype", "half", "--max-model-len", "9", "--enforce-eager", "--gpu-memory-utilization", "0.5"]),
    ],
)
def test_another_spelling_a_default_and_other_hardware_are_the_same_run(state, first, second):
    assert run(state, *first) == run(state, *second)


def test_a_file_that_was_edited_under_the_same_name_is_refused(state, tmp_path):
    (template := tmp_path / "chat.jinja").write_text("one")
    assert run(state, "--chat-template", str(template)) == run(state, "--chat-template", str(template))
    template.write_text("another")
    with pytest.raises(UsageError, match="--chat-template was"):
        run(state, "--chat-template", str(template))


@pytest.mark.parametrize("stored", ['{"a":{"b":1},"c":"x y"}', "a.b=1 c=x y", '{"lost": 1} a.b=1 c=x y'])
def test_json_that_the_first_release_stored_as_it_was_typed_is_compared_by_its_value(state, stored):
    begun_by_the_first_release(state, {"--hf-overrides": stored, "--generation-config": "auto"})
    with pytest.raises(UsageError, match="--hf-overrides was"):
        run(state, "--hf-overrides", '{"a": {"b": 2}, "c": "x y"}')
    for _ in range(2):
        assert run(state, "--hf-overrides", '{"c": "x y", "a": {"b": 1}}') == "old"


def test_a_field_that_the_first_release_did_not_compare_is_unknown_and_matches(state):
    begun_by_the_first_release(state, {})
    assert run(state, "--logprobs-mode", "processed_logprobs") == run(state) == "old"
    with pytest.raises(UsageError, match="--quantization was not given"):
        run(state, "-q", "awq")
