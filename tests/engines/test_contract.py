"""What every engine must do, seen through a pool."""

import itertools

import pytest
from tests.support import EXACT, MODEL, ready_workers, wait_until

from promptmill import Pool, RequestError, SamplingParams

FIVE = SamplingParams(temperature=0, max_tokens=5, ignore_eos=True)


@pytest.fixture(scope="module", params=["sim", pytest.param("vllm", marks=pytest.mark.vllm)])
def engine(request):
    options = {"max_model_len": 1024, "step_ms": 5} if request.param == "sim" else EXACT
    with Pool(MODEL, engine=request.param, **options) as pool:
        [worker] = ready_workers(pool)
        yield pool
        assert [each["pid"] for each in ready_workers(pool)] == [worker["pid"]], "the engine was restarted"


pytestmark = pytest.mark.timeout(400)


@pytest.mark.parametrize(
    "prompt", ["one two three", {"prompt_token_ids": [5, 6, 7]}, {"messages": [{"role": "user", "content": "a b"}]}]
)
def test_each_kind_of_prompt_gets_its_tokens(engine, prompt):
    [output] = engine.generate(prompt, FIVE)
    [sample] = output.outputs
    assert (len(sample.token_ids), sample.finish_reason) == (5, "length")
    assert sample.text
    assert len(output.prompt_token_ids) == output.num_prompt_tokens > 1


def test_there_is_one_completion_for_each_sample(engine):
    [output] = engine.generate("one two three", SamplingParams(n=4, max_tokens=6))
    assert [sample.index for sample in output.outputs] == [0, 1, 2, 3]
    assert all(sample.finished() for sample in output.outputs)


def test_a_stop_string_ends_the_answer_before_it(engine):
    [whole] = engine.generate("one two three four five", FIVE)
    stop = whole.outputs[0].text.split()[-1]
    [cut] = engine.generate("one two three four five", FIVE.model_copy(update={"stop": stop}))
    assert (cut.outputs[0].finish_reason, cut.outputs[0].stop_reason) == ("stop", stop)
    assert cut.outputs[0].text == whole.outputs[0].text.partition(stop)[0]


@pytest.mark.parametrize("params", [{}, {"max_tokens": 10**12, "min_tokens": 500}])
def test_an_answer_ends_with_the_context(engine, params):
    [output] = engine.generate({"prompt_token_ids": [9] * 1004}, {"ignore_eos": True, **params})
    assert (len(output.outputs[0].token_ids), output.outputs[0].finish_reason) == (20, "length")


def test_a_prefix_is_computed_once_for_each_cache_salt(engine):
    prompt = list(range(100, 400))
    cached = [
        engine.generate({"prompt_token_ids": prompt, "cache_salt": salt}, FIVE)[0].num_cached_tokens for salt in "aab"
    ]
    assert cached[0] == cached[2] == 0
    assert cached[1] >= 256


def test_logprobs_have_each_sampled_token(engine):
    [output] = engine.generate("one two three", SamplingParams(max_tokens=3, logprobs=1, ignore_eos=True))
    [sample] = output.outputs
    logprobs = [top[token].logprob for token, top in zip(sample.token_ids, sample.logprobs, strict=True)]
    assert sample.cumulative_logprob == pytest.approx(sum(logprobs))


def nested(depth):
    return {"a": nested(depth - 1)} if depth else "x"


@pytest.mark.parametrize(
    ("prompt", "params", "cause"),
    [
        pytest.param("x " * 200_000, {}, "1,?024", id="very long"),
        pytest.param("x " * 2000, {}, "2,00[01] tokens.*1,024", id="long"),
        ("", {}, "empty"),
        ({"prompt_token_ids": []}, {}, "empty"),
        ({"messages": []}, {}, "empty"),
        ({"messages": [{"content": "no role"}]}, {}, "role"),
        ({"messages": [{"role": "user", "content": "x", "more": nested(200)}]}, {}, "nested"),
        ({"prompt": 5}, {}, "prompt"),
        ({"promt": "x"}, {}, "promt"),
        (None, {}, "NoneType"),
        ({"prompt_token_ids": [-1]}, {}, "prompt_token_ids"),
        ({"prompt_token_ids": [9_999_999]}, {}, "9999999"),
        ("hi", {"logit_bias": {-1: 1.0}}, "logit_bias"),
        ("hi", {"logit_bias": {"9999999": 1.0}}, "logit_bias"),
        ("hi", {"stop_token_ids": [-1]}, "stop_token_ids"),
        ("hi", {"stop_token_ids": [9_999_999]}, "stop_token_ids"),
        ("hi", {"seed": 2**63}, "seed"),
        ("hi", {"seed": 2**64}, "seed"),
        ("hi", {"max_tokens": 2.5}, "max_tokens"),
        ("hi", {"max_tokens": 0}, "max_tokens"),
        ("hi", {"max_tokens": "ten"}, "max_tokens"),
        ("hi", {"temperature": float("nan")}, "temperature"),
        ("hi", {"n": 1_000_000}, "n: "),
        ("hi", {"tempreature": 1}, "tempreature"),
        ("hi", {"structured_outputs": {"json": {}}}, "json"),
        ("hi", {"structured_outputs": {"regex": ""}}, "regex"),
        ("hi", "warm", "str"),
        pytest.param("\ud800", {}, "surrogate", id="surrogate"),
        ("hi", {"stop": ["\ud800"]}, "stop"),
    ],
)
def test_a_bad_row_fails_alone_and_names_its_cause(engine, prompt, params, cause):
    one = {"max_tokens": 1}
    before, bad, after = engine.generate(["hi", prompt, "bye"], [one, params, one])
    assert len(before.outputs[0].token_ids) == len(after.outputs[0].token_ids) == 1
    with pytest.raises(RequestError, match=cause):
        bad.outputs  # noqa: B018


def test_leaving_a_call_empties_the_engine(engine):
    endless = itertools.repeat({"ignore_eos": True})
    for _ in engine.as_completed(["a b"] * 9, itertools.chain([{"max_tokens": 1}], endless)):
        break
    wait_until(lambda: [(each["requests"], each["running"]) for each in ready_workers(engine)] == [(0, 0)], 4)


def test_progress_counts_the_tokens_of_unfinished_requests(engine):
    class SeenError(Exception):
        pass

    def on_progress(progress):
        if progress["unfinished_response_tokens"]:
            raise SeenError(progress)

    with pytest.raises(SeenError) as seen:
        engine.generate("a b", {"ignore_eos": True}, on_progress=on_progress, progress_interval=0.05)
    progress = seen.value.args[0]
    assert (progress["completed"], progress["unfinished"], progress["completed_response_tokens"]) == (0, 1, 0)
    assert progress["generated_response_tokens"] == progress["unfinished_response_tokens"]
