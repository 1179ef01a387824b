"""Two real workers give what `vllm.LLM` gives."""

import json
import os

import pytest

from promptmill import Pool, SamplingParams, StructuredOutputsParams
from tests.support import EXACT, read_rows, write_rows
from tests.worker.engines.models import copy_of_model
from tests.worker.engines.reference import with_llm

pytestmark = [pytest.mark.vllm, pytest.mark.timeout(600)]

TEXTS = ["The capital of France is", "def fibonacci(n):", "Es war einmal ein Bär 🐻", "2 + 2 ="]
TOKENS = [{"prompt_token_ids": ids} for ids in ([504, 3575, 282], [1, 2, 3, 4], [1000] * 40, [77])]
CHATS = [[{"role": "system", "content": "Be brief."}, {"role": "user", "content": text}] for text in TEXTS]
PARAMS = {"greedy": {"temperature": 0}, "seeded": {"temperature": 1.0, "top_p": 0.9, "seed": 7, "n": 2}}
EXTENSION = """
import gc

class Extension:
    def gc_threshold(self):
        return gc.get_threshold()[0]
"""


def tokens_of(engine, params_type):
    results = {}
    for name, values in PARAMS.items():
        params = params_type(max_tokens=16, **values)
        for kind, call, prompts in (
            ("text", engine.generate, TEXTS),
            ("token ids", engine.generate, TOKENS),
            ("chat", engine.chat, CHATS),
        ):
            results[kind, name] = [
                (out.prompt, out.prompt_token_ids, [(s.text, list(s.token_ids), s.finish_reason) for s in out.outputs])
                for out in call(prompts, params)
            ]
    return results


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """With a tokenizer that adds a first token, as Llama's does. A chat must not get it twice."""
    folder = copy_of_model(tmp_path_factory.mktemp("model"))
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    first, text = {"SpecialToken": {"id": "<|im_start|>", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}
    tokenizer["post_processor"] = {
        "type": "TemplateProcessing",
        "single": [first, text],
        "pair": [first, text, {"Sequence": {"id": "B", "type_id": 0}}],
        "special_tokens": {"<|im_start|>": {"id": "<|im_start|>", "ids": [1], "tokens": ["<|im_start|>"]}},
    }
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    return str(folder)


@pytest.fixture(scope="module")
def expected(model):
    def work(llm):
        import vllm

        limits = llm.llm_engine.vllm_config.scheduler_config
        return tokens_of(llm, vllm.SamplingParams) | {"limits": (limits.max_num_seqs, limits.max_num_batched_tokens)}

    return with_llm(model, EXACT, work)


@pytest.fixture(scope="module")
def real(model, expected, tmp_path_factory):
    folder = tmp_path_factory.mktemp("extension")
    (folder / "collector.py").write_text(EXTENSION)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(folder), prepend=os.pathsep)
        with Pool(model, workers=2, worker_extension_cls="collector.Extension", **EXACT) as pool:
            yield pool


@pytest.fixture(scope="module")
def ours(real):
    return tokens_of(real, SamplingParams)


@pytest.mark.parametrize("sampling", PARAMS)
@pytest.mark.parametrize("kind", ["text", "token ids", "chat"])
def test_the_tokens_are_the_same(ours, expected, kind, sampling):
    assert ours[kind, sampling] == expected[kind, sampling]


def test_the_first_token_is_added_to_text_and_not_to_a_chat(ours):
    assert ours["text", "greedy"][0][1][0] == 1
    assert ours["chat", "greedy"][0][1][:2].count(1) == 1


def test_a_chat_that_cannot_be_rendered_or_tokenized_fails_alone(real, ours):
    templates = ["{{ raise_exception('no') }}", r"{{ '\ud800' }}", "{{ 'word ' * 5000 }}", None]
    prompts = [{"messages": CHATS[0], "chat_template": template} for template in templates]
    *bad, good = real.generate(prompts, {"max_tokens": 1})
    assert [output.error.code for output in bad] == ["invalid_request", "invalid_request", "context_length_exceeded"]
    assert good.prompt_token_ids == ours["chat", "greedy"][0][1]


def test_a_chats_cache_salt_keeps_its_prefix_to_itself(real):
    def cached(salt):
        prompt = {"messages": [{"role": "user", "content": "word " * 300}], "cache_salt": salt}
        return real.generate(prompt, {"max_tokens": 1})[0].num_cached_tokens

    assert cached("a") == cached("b") == cached("c") == 0  # one of the two workers has had two of them
    assert any(cached("a") for _ in range(2))


def test_the_batch_limits_are_the_same(real, expected):
    info = real._launch.supervisor.info
    assert (info.max_num_seqs, info.max_num_batched_tokens) == expected["limits"]


def test_vllms_processes_collect_garbage_seldom(real):
    assert real.collective_rpc("gc_threshold") == [50_000, 50_000]


def test_workers_draw_independent_samples(real):
    outputs = real.generate(["Once upon a time"] * 8, SamplingParams(max_tokens=16, ignore_eos=True))
    assert len({output.worker for output in outputs}) == 2
    assert len({output.outputs[0].text for output in outputs}) == 8


def test_our_own_structured_outputs_params_constrain_an_answer(real):
    params = SamplingParams(structured_outputs=StructuredOutputsParams(choice=["xylophone"]))
    assert real.generate("a", params)[0].outputs[0].text == "xylophone"


def test_json_that_a_stop_string_cuts_off_is_a_failed_row(real, shell):
    (shell.folder / "schema.json").write_text('{"enum": ["a END b"]}')
    run = ["run", "--prompt", "a", "--broker", real.address, "--json-schema", "schema.json", "--stop", "END"]
    assert read_rows(shell.run(*run, status=3).stdout)[0]["error"]["code"] == "length"


def test_a_choice_or_a_regex_that_is_cut_off_is_a_failed_row_that_keeps_every_sample(real, shell):
    long = "one two three four five six"
    constraints = [{"choice": [long]}, {"regex": long}, {"choice": ["a"]}]
    rows = [{"prompt": "a", "sampling_params": {"structured_outputs": each, "max_tokens": 1}} for each in constraints]
    mixed = {"structured_outputs": {"choice": ["1", "23456789"]}, "max_tokens": 3, "n": 16, "temperature": 2, "seed": 0}
    write_rows(shell.folder / "in.jsonl", [*rows, {"prompt": "Pick 1 or 2: ", "sampling_params": mixed}])
    *single, several = read_rows(shell.run("run", "in.jsonl", "--broker", real.address, status=3).stdout)
    assert [row["error"] and row["error"]["code"] for row in [*single, several]] == ["length", "length", None, "length"]
    assert {sample["text"] for sample in several["completions"]} == {"1", "234"}


@pytest.mark.parametrize("constraint", [{"regex": "("}, {"json": "{"}, {"json": {"type": "nothing"}}, {"colour": 1}])
def test_an_invalid_constraint_fails_its_own_row(real, constraint):
    bad, good = real.generate(["a", "b"], [{"structured_outputs": constraint, "max_tokens": 2}, {"max_tokens": 2}])
    assert bad.error.code == "invalid_request"
    assert good.error is None
