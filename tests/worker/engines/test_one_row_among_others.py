"""On real vLLM with a tiny model: adapters beside other rows, the BOS token, and the server's options for chats."""

import json
import os
from types import SimpleNamespace

import pytest

from promptmill import LoRARequest, Pool, SamplingParams
from tests.support import EXACT, EXACT_FLAGS, read_rows, texts, write_rows
from tests.worker.engines import tiny_models
from tests.worker.engines.tiny_models import WIDTH

pytestmark = [pytest.mark.vllm, pytest.mark.slow, pytest.mark.timeout(600)]

VOCAB_SIZE = 49_154
LAYER = {"model.layers.0.mlp.down_proj": (2 * WIDTH, WIDTH)}
ENDS = {"model.embed_tokens": (VOCAB_SIZE, WIDTH), "lm_head": (WIDTH, VOCAB_SIZE)}
GREEDY = {"temperature": 0, "max_tokens": 8, "ignore_eos": True}
# It shows whether a message's content came as a string or as a list of parts.
TEMPLATE = "{{ 'string' if messages[0].content is string else 'parts' }}"
PLUGINS = {
    "shouting.py": """
from vllm.reasoning import ReasoningParserManager
from vllm.reasoning.identity_reasoning_parser import IdentityReasoningParser

@ReasoningParserManager.register_module("shouting")
class Shouting(IdentityReasoningParser):
    def extract_reasoning(self, model_output, request):
        return model_output.upper(), model_output
""",
    "own_tools.py": """
from vllm.tool_parsers import ToolParserManager
from vllm.tool_parsers.hermes_tool_parser import Hermes2ProToolParser

@ToolParserManager.register_module("own")
class Own(Hermes2ProToolParser):
    pass
""",
    "own_extension.py": """
class Extension:
    def greet(self):
        return "hello"

    def disable_embeddings(self, layers):
        self.model_runner.lora_manager._adapter_manager.disabled_embedding_modules = set(layers)
""",
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny")
    tiny_models.llama(folder / "model")
    for name, code in PLUGINS.items():
        (folder / name).write_text(code)
    return folder


@pytest.fixture(scope="module")
def real(folder):
    options = {"enable_lora": True, "worker_extension_cls": "own_extension.Extension"}
    options |= {"chat_template": TEMPLATE, "chat_template_content_format": "openai"}
    options |= {"reasoning_parser": "shouting", "reasoning_parser_plugin": str(folder / "shouting.py")}
    options |= {"tool_call_parser": "own", "tool_parser_plugin": str(folder / "own_tools.py")}
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(folder), prepend=os.pathsep)
        with Pool(str(folder / "model"), **EXACT, **options) as pool:
            [worker] = pool.status()["workers"]
            yield pool
            assert [each["pid"] for each in pool.status()["workers"]] == [worker["pid"]], "the engine was restarted"


@pytest.fixture(scope="module", params=[LAYER, LAYER | ENDS], ids=["a layer", "also the embeddings and the head"])
def adapter(request, tmp_path_factory):
    return LoRARequest("a", 1, tiny_models.adapter(tmp_path_factory.mktemp("adapter") / "a", request.param))


def alone_and_together(pool, params, adapters):
    """The outputs of rows that run one by one, and of the same rows in one step. No two rows share a cached block."""

    def generate(places, salt):
        prompts = [{"prompt": "Is the sea wet?" + " Say." * place, "cache_salt": f"{salt}{place}"} for place in places]
        return pool.generate(prompts, params, lora_request=[adapters[place] for place in places])

    places = range(len(adapters))
    return [generate([place], "alone")[0] for place in places], generate(places, "together")


def test_a_seeded_row_whose_prompt_takes_two_steps_gets_the_tokens_that_it_gets_alone(real):
    prompts = [{"prompt_token_ids": [100 + row] * 900} for row in range(12)]
    params = SamplingParams(seed=1, max_tokens=4, ignore_eos=True)
    together = real.generate([prompt | {"cache_salt": "together"} for prompt in prompts], params)
    assert texts(together) == [texts(real.generate(prompt, params))[0] for prompt in prompts]


def test_a_row_without_an_adapter_does_not_get_that_of_another(real, adapter):
    [before] = real.generate("Is the sea wet?", GREEDY)
    [adapted] = real.generate("Is the sea wet?", GREEDY, lora_request=adapter)
    alone, together = alone_and_together(real, GREEDY, [None, adapter] * 3)
    assert [each.outputs[0].token_ids for each in together] == [each.outputs[0].token_ids for each in alone]
    assert together[0].outputs[0].token_ids == before.outputs[0].token_ids != adapted.outputs[0].token_ids


def test_rows_in_one_step_get_the_prompt_logprobs_of_their_own_adapters(real, adapter):
    def scores(output):
        pairs = zip(output.prompt_token_ids[1:], output.prompt_logprobs[1:], strict=True)
        return [top[token].logprob for token, top in pairs]

    alone, together = alone_and_together(real, GREEDY | {"prompt_logprobs": 0}, [None, adapter] * 3)
    for one, other in zip(alone, together, strict=True):
        assert scores(other) == pytest.approx(scores(one), abs=1e-3)
        assert other.outputs[0].token_ids == one.outputs[0].token_ids
    assert scores(alone[0]) != pytest.approx(scores(alone[1])[: len(scores(alone[0]))], abs=0.1)


def test_an_adapter_that_matches_no_layer_is_refused(real, tmp_path):
    shapes = {"model.language_model.layers.0.mlp.down_proj": (2 * WIDTH, WIDTH)}
    other = LoRARequest("other", 2, tiny_models.adapter(tmp_path / "other", shapes))
    first, plain, second = real.generate(["a", "b", "c"], GREEDY, lora_request=[other, None, other])
    assert plain.error is None
    assert all("has weights for none of the model's layers" in each.error.message for each in (first, second))
    assert real.collective_rpc("greet") == ["hello"]  # the user's extension lives beside the one that counts layers


def test_an_adapter_whose_embeddings_would_be_ignored_is_refused(real, tmp_path):
    """Only vLLM 0.35 ignores them, so the rank is given the attribute in which that version lists them."""
    shapes = {"ends": LAYER | ENDS, "layer": LAYER}
    adapters = [LoRARequest(name, 3, tiny_models.adapter(tmp_path / name, shapes[name])) for name in shapes]
    real.collective_rpc("disable_embeddings", args=(["lm_head", "embed_tokens"],))
    ends, layer = real.generate(["a", "b"], GREEDY, lora_request=adapters)
    real.collective_rpc("disable_embeddings", args=([],))
    assert "embed_tokens and lm_head" in ends.error.message and "--enable-lora-embedding-modules" in ends.error.message
    assert layer.error is None


def test_prompt_logprobs_are_never_made_up_for_cached_tokens(real):
    from vllm.version import __version_tuple__

    prompt, params = {"prompt_token_ids": list(range(100, 400))}, {"max_tokens": 1, "prompt_logprobs": 0}
    [computed] = real.generate(prompt, params)
    [cached] = real.generate(prompt, params | {"skip_reading_prefix_cache": False})
    if __version_tuple__[:2] < (0, 35):
        assert "leave skip_reading_prefix_cache unset" in cached.error.message
    else:
        assert cached.prompt_logprobs[1][101].logprob == pytest.approx(computed.prompt_logprobs[1][101].logprob)


@pytest.mark.parametrize("is_batch_file", [False, True])
def test_a_second_bos_token_is_pointed_out_once_and_can_be_turned_off(real, shell, is_batch_file):
    rows = [{"prompt": "<|im_start|>a"}] * 3
    line = {"method": "POST", "url": "/v1/completions", "body": {"prompt": ["<|im_start|>a"]}}
    lines = [line | {"custom_id": str(number)} for number in range(3)]
    write_rows(shell.folder / "in.jsonl", lines if is_batch_file else rows)
    for flags, tokens, notes in (([], 3, 1), (["--no-add-special-tokens"], 2, 0)):
        done = shell.run("run", "in.jsonl", "--broker", real.address, "--max-tokens", 1, *flags)
        usages = [row["response"]["body"]["usage"] if is_batch_file else row for row in read_rows(done.stdout)]
        assert [usage["prompt_tokens"] for usage in usages] == [tokens] * 3
        assert done.stderr.count("start with the BOS token") == notes


def test_a_prompt_without_the_bos_token_gets_no_note(real, shell):
    assert "BOS" not in shell.run("run", "--prompt", "a", "--broker", real.address, "--max-tokens", 1).stderr


def test_the_pools_content_format_is_the_default_of_every_chat(real):
    chat = [{"role": "user", "content": "Hi"}]
    assert real.chat(chat, GREEDY)[0].prompt == "parts"
    assert real.chat(chat, GREEDY, chat_template_content_format="string")[0].prompt == "string"


def test_parsers_come_from_plugins(real):
    call = {"name": "forecast", "arguments": {}}
    text = f"<tool_call>{json.dumps(call)}</tool_call>"
    params = {"max_tokens": 100, "structured_outputs": {"choice": [text]}}
    tools = [{"type": "function", "function": {"name": "forecast"}}]
    [sample] = real.chat([{"role": "user", "content": "Hi"}], params, tools=tools)[0].outputs
    assert sample.reasoning == text.upper()
    assert [each["function"]["name"] for each in sample.tool_calls] == ["forecast"]


@pytest.mark.parametrize(("asked", "skips"), [(None, True), (True, True), (False, False)])
def test_a_parser_keeps_special_tokens_only_if_it_asks_for_them(asked, skips):
    """From vLLM 0.33, a request that no parser has touched has None."""
    from promptmill.worker.engines.vllm.requests.parsers import ChatParser

    request = SimpleNamespace(skip_special_tokens=asked, spaces_between_special_tokens=True, structured_outputs=None)
    params = SimpleNamespace(skip_special_tokens=True, spaces_between_special_tokens=True, stop=[])
    ChatParser(lambda: SimpleNamespace(adjust_request=lambda given: given), request).adjust(params)
    assert params.skip_special_tokens is skips


def test_a_plugin_that_cannot_be_imported_gives_its_cause(folder, shell):
    (shell.folder / "broken.py").write_text("import no_such_package")
    flags = ["--model", folder / "model", *EXACT_FLAGS, "--reasoning-parser-plugin", "./broken.py"]
    said = shell.run("run", "--prompt", "a", *flags, status=2).stderr
    assert "--reasoning-parser-plugin: cannot import ./broken.py: No module named 'no_such_package'" in said
