"""Whether a run may continue, as a table, and which of the engine's options it compares."""

import json

import pytest

from promptmill import UsageError
from promptmill.data import Input, PromptOptions, ReadOptions
from promptmill.run.continuing import Found, Step, next_step, open_run
from promptmill.run.migrate import migrate
from promptmill.run.pipeline_spec import PipelineSpec
from promptmill.run.request_spec import RequestSpec
from promptmill.run.spec import OutputSpec, PoolSpec, ReuseSpec, RunSpec
from promptmill.run.state import Manifest, State, WrittenRows
from promptmill.worker.supervision.settings import Settings

PLAIN = {"options": {"--model": "m"}, "started": True, "weights": "w"}
FINISHED = PLAIN | {"written": {"out": WrittenRows(rows=5)}}
PIPELINE = {"options": None, "started": True}
RETRIED = PLAIN | {"retry_options": {"--model": "m", "--seed": 2}}


def spec_of(words=(), *, pipeline=None, **options):
    source = Input.of_prompts(["a"], ReadOptions.among(options), PromptOptions.among(options))
    groups = (group.among(options) for group in (RequestSpec, OutputSpec, ReuseSpec))
    return RunSpec(source, *groups, PoolSpec("m", settings=Settings.of("m", {}, words=words)), pipeline)


@pytest.mark.parametrize(
    ("earlier", "options", "found", "outcome"),
    [
        (None, {}, {}, Step.BEGIN),
        (PLAIN | {"started": False}, {"seed": 1}, {}, Step.BEGIN),
        (PLAIN, {"seed": 1, "restart": True}, {}, Step.BEGIN),
        (PLAIN, {}, {}, Step.RESUME),
        (PLAIN, {"limit": 9, "encoding": "utf-16", "overwrite": True, "no_cache": True}, {}, Step.RESUME),
        (PLAIN, {"seed": 1}, {}, "--seed was not given and is now 1. --retry-failed applies this"),
        (PLAIN, {"params": {"top_k": 5}}, {}, "parameter top_k was not given"),
        (PLAIN, {"shard": (0, 2)}, {}, "--shard was not given"),
        (PLAIN, {"chat": False}, {}, "--chat was not given and is now false"),
        (PLAIN, {"flat": True}, {}, "--flat was not given"),
        (PLAIN, {"seed": 1, "overrides": {"n": 2}, "fail_on": "length", "retry_failed": True}, {}, Step.RESUME),
        (PLAIN, {"system": "Hi", "retry_failed": True}, {}, "--system was not given"),
        (PLAIN, {"lora": "a", "retry_failed": True}, {}, "--lora was not given"),
        (RETRIED, {"seed": 2}, {}, Step.RESUME),
        (RETRIED, {}, {}, Step.RESUME),
        (RETRIED, {"seed": 3}, {}, "--seed was not given"),
        (PLAIN, {"system": "Hi", "update": True}, {}, Step.UPDATE),
        (PLAIN, {"update": True}, {"has_answers": False}, "would run every row"),
        (PLAIN | {"weights": None}, {"update": True}, {"has_answers": False}, Step.UPDATE),
        (FINISHED, {}, {"own_outputs": {"out": None}}, Step.RESUME),
        (FINISHED, {}, {}, Step.UPDATE),
        (FINISHED, {}, {"known_rows": 6}, Step.RESUME),
        (FINISHED, {"update": True}, {"known_rows": 6}, Step.UPDATE),
        (PLAIN, {"pipeline": PipelineSpec()}, {}, "no pipeline"),
        (PIPELINE, {"pipeline": PipelineSpec(), "seed": 1}, {}, Step.RESUME),
        (PIPELINE, {}, {}, "holds the answers of a pipeline"),
        (PIPELINE, {"update": True}, {}, Step.UPDATE),
    ],
)
def test_the_next_step(earlier, options, found, outcome):
    found = Found(**{"own_outputs": {}, "known_rows": 5, "has_answers": True} | found)
    given = earlier and Manifest(**earlier), spec_of(**options), found
    if isinstance(outcome, Step):
        assert next_step(*given) is outcome
    else:
        with pytest.raises(UsageError, match=outcome):
            next_step(*given)


@pytest.fixture
def state(tmp_path):
    return State(tmp_path)


def run(state, *words):
    """Begins or resumes a run, and leaves its manifest as the runner does once it has an answer."""
    spec = spec_of(words)
    migrate(spec, state)
    manifest = open_run(spec, state).manifest
    assert manifest.options == spec.compared  # Otherwise appended rows would be refused.
    state.save(manifest.model_copy(update={"started": True}))
    return manifest.name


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


def test_a_field_that_the_first_release_did_not_compare_is_taken_to_be_what_it_is_at_the_upgrade(state):
    begun_by_the_first_release(state, {})
    with pytest.raises(UsageError, match="--quantization was not given"):
        run(state, "-q", "awq")
    assert run(state, "--logprobs-mode", "processed_logprobs") == "old"
    with pytest.raises(UsageError, match="--logprobs-mode was"):
        run(state)
