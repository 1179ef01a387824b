"""Logprobs, schemas, adapters, parsers and new weights on real vLLM, each beside `vllm.LLM` where it has them."""

import asyncio
import json
import os
import signal
from pathlib import Path

import pytest

from promptmill import AsyncClient, LoRARequest, Pool, PoolError, SamplingParams
from promptmill.next_token import setup_model
from tests.support import EXACT, MODEL, read_rows, ready_workers, wait_until, write_rows
from tests.worker.engines.models import copy_of_model, perturbed_model, random_adapter
from tests.worker.engines.reference import with_llm

pytestmark = [pytest.mark.vllm, pytest.mark.slow, pytest.mark.timeout(900)]

OPTIONS = EXACT | {"enable_lora": True, "tensor_parallel_size": 1, "block_size": 32}
OPTIONS |= {"enable_prefix_caching": True, "trust_remote_code": True}
PROMPT = "The history of the city is long. " * 10 + "It began"  # long enough to be cached
GREEDY = SamplingParams(temperature=0, max_tokens=8, ignore_eos=True)
SCHEMA = {
    "type": "object",
    "properties": {"wet": {"type": "boolean"}},
    "required": ["wet"],
    "additionalProperties": False,
}


def script_for_vllm(llm, adapter):
    """Written for `vllm.LLM`, with vLLM's own classes."""
    from vllm import SamplingParams, TokensPrompt
    from vllm.lora.request import LoRARequest
    from vllm.sampling_params import StructuredOutputsParams

    def plain(positions):
        return [top and {t: (p.logprob, p.rank, p.decoded_token) for t, p in top.items()} for top in positions]

    greedy = SamplingParams(temperature=0, max_tokens=8, ignore_eos=True)
    tokens = TokensPrompt(prompt_token_ids=llm.get_tokenizer().encode("The capital of France is"))
    [scored] = llm.generate(tokens, SamplingParams(temperature=0, ignore_eos=True, logprobs=3, prompt_logprobs=2))
    schema = SamplingParams(temperature=0, max_tokens=40, structured_outputs=StructuredOutputsParams(json=SCHEMA))
    cut = llm.generate(PROMPT, greedy, tokenization_kwargs={"truncate_prompt_tokens": 5})[0]
    return {
        "base": llm.generate(PROMPT, greedy)[0].outputs[0].token_ids,
        "lora": llm.generate(PROMPT, greedy, lora_request=LoRARequest("a", 1, adapter))[0].outputs[0].token_ids,
        "schema": llm.chat([{"role": "user", "content": "Is the sea wet?"}], schema)[0].outputs[0].text,
        "truncated": (cut.prompt_token_ids, cut.outputs[0].token_ids),
        "logprobs": plain(scored.outputs[0].logprobs),
        "prompt_logprobs": plain(scored.prompt_logprobs),
    }


@pytest.fixture(scope="module")
def adapter(tmp_path_factory):
    return random_adapter(tmp_path_factory.mktemp("adapter"), seed=1)


@pytest.fixture(scope="module")
def expected(adapter):
    return with_llm(MODEL, OPTIONS, lambda llm: script_for_vllm(llm, adapter))


@pytest.fixture(scope="module")
def real(expected, tmp_path_factory):
    traces = tmp_path_factory.mktemp("traces")
    profiler = {"profiler": "torch", "torch_profiler_dir": str(traces), "torch_profiler_with_stack": False}
    parsers = {"reasoning_parser": "olmo3", "tool_call_parser": "hermes"}
    parsers["structured_outputs_config"] = {"enable_in_reasoning": True}
    with Pool(MODEL, profiler_config=profiler, **parsers, **OPTIONS) as pool:
        pool.traces = traces
        yield pool


def tokens(pool, **options):
    return pool.generate(PROMPT, GREEDY, **options)[0].outputs[0].token_ids


def test_a_script_for_vllm_gives_the_same_results(real, expected, adapter):
    ours = script_for_vllm(real, adapter)
    assert expected["lora"] != expected["base"]
    for name in ("base", "lora", "schema", "truncated"):
        assert ours[name] == expected[name]
    assert len(ours["logprobs"]) == 16  # vLLM's own default limit
    for name in ("logprobs", "prompt_logprobs"):
        for our_top, top in zip(ours[name], expected[name], strict=True):
            assert our_top == (top and {t: (pytest.approx(p, abs=1e-3), *rest) for t, (p, *rest) in top.items()})


def test_adapters_are_told_apart_by_name_and_by_their_files(real, expected, adapter, tmp_path):
    other = LoRARequest("b", 1, random_adapter(tmp_path / "b", seed=2))
    first = real.generate(PROMPT, GREEDY, lora_request=other)[0]
    assert first.outputs[0].token_ids not in (expected["lora"], expected["base"])
    assert tokens(real, lora_request=LoRARequest("a", 1, adapter)) == expected["lora"]

    random_adapter(tmp_path / "b", seed=1)
    second = real.generate(PROMPT, GREEDY, lora_request=other)[0]
    assert (second.outputs[0].token_ids, second.num_cached_tokens) == (expected["lora"], 0)
    assert first.lora_version != second.lora_version


@pytest.mark.parametrize("exists", [False, True])
def test_an_adapter_that_cannot_load_fails_its_own_row(real, expected, tmp_path, exists):
    broken = LoRARequest("broken", 9, tmp_path if exists else tmp_path / "absent")
    bad, good = real.generate([PROMPT, PROMPT], GREEDY, lora_request=[broken, None])
    assert str(tmp_path) in bad.error.message
    assert good.outputs[0].token_ids == expected["base"]
    with pytest.raises(PoolError, match="nothing was changed"):
        real.add_lora(broken)
    assert real.list_loras() == set()


@pytest.mark.parametrize("city", ["Oslo", "\ud83d"], ids=["a word", "half an emoji"])
def test_reasoning_and_tool_calls_are_parsed(real, shell, city):
    # The model is too small to call a tool by itself, so a constraint puts the words in its mouth.
    written = json.dumps({"name": "forecast", "arguments": {"city": city}})
    said = f"<think>It is weather.</think><tool_call>{written}</tool_call>"
    tools = [{"type": "function", "function": {"name": "forecast", "parameters": {"type": "object"}}}]
    row = {"messages": [{"role": "user", "content": "Rain in Oslo?"}], "tools": tools}
    write_rows(shell.folder / "in.jsonl", [row | {"sampling_params": {"structured_outputs": {"choice": [said]}}}])
    [out] = read_rows(shell.run("run", "in.jsonl", "--broker", real.address, "--max-tokens", 120).stdout)
    assert out["reasoning"] == "It is weather."
    [call] = out["tool_calls"]
    assert (call["function"]["name"], json.loads(call["function"]["arguments"])) == ("forecast", {"city": city})


def test_the_async_client_and_the_next_token_loop_give_the_same_tokens(real, expected, monkeypatch):
    async def cumulative():
        async with AsyncClient(real.address) as client:
            return [
                out.outputs[0].token_ids async for out in client.generate(PROMPT, GREEDY, "r", data_parallel_rank=0)
            ]

    steps = asyncio.run(cumulative())
    assert steps[-1] == expected["base"] and all(step == steps[-1][: len(step)] for step in steps)

    monkeypatch.setenv("PROMPTMILL_BROKER", real.address)
    infer_next_token, ids = setup_model(MODEL), real.tokenize(PROMPT)
    for _ in range(4):
        ids.append(infer_next_token(ids))
    assert ids[-4:] == expected["base"][:4]
    assert real.detokenize(ids).startswith(PROMPT)


def test_a_call_reaches_each_rank_and_the_profiler_writes_a_trace(real):
    assert (
        real.collective_rpc("get_supported_tasks")
        == real.collective_rpc("get_supported_tasks", worker=0)
        == [["generate"]]
    )
    real.start_profile()
    real.generate("a", {"max_tokens": 1})
    real.stop_profile()
    assert list(real.traces.rglob("*.json*"))


def test_weights_of_another_model_are_refused_and_the_old_ones_restored(real, expected):
    with pytest.raises(PoolError, match="nothing was changed"):
        real.reload_weights("distilbert/distilgpt2", "wrong")
    assert tokens(real) == expected["base"]


def test_after_a_load_that_fails_halfway_the_old_weights_come_back(real, expected, tmp_path):
    from safetensors.torch import load_file, save_file

    weights = load_file(file := copy_of_model(tmp_path) / "model.safetensors")
    file.unlink()
    save_file(weights | {"model.norm.weight": weights["model.norm.weight"][:5].clone()}, file)
    with pytest.raises(PoolError, match="nothing was changed"):
        real.reload_weights(tmp_path, "wrong")
    assert tokens(real) == expected["base"]


def test_new_weights_give_what_a_fresh_engine_gives_also_after_a_restart(real, expected, adapter, tmp_path):
    path = perturbed_model(tmp_path)
    fresh = with_llm(path, OPTIONS, lambda llm: script_for_vllm(llm, adapter))
    assert fresh["base"] != expected["base"]
    lora = LoRARequest("a", 5, adapter)
    real.add_lora(lora)
    assert tokens(real) == expected["base"]

    with real.session() as session:
        session.add("Count: 1, 2,", SamplingParams(ignore_eos=True, max_tokens=100))
        wait_until(lambda: real.status()["jobs"] and real.status()["jobs"][0]["unfinished_tokens"])
        real.reload_weights(Path(path), "v2", mode="keep")
        old, new = session.get()[0].outputs[0].weight_versions
    assert (old.version, old.start, new.version, new.start, new.end) == ("default", 0, "v2", old.end, 100)

    for _ in ("reloaded", "restarted"):
        [output] = real.generate(PROMPT, GREEDY)
        assert (output.outputs[0].token_ids, output.weight_version, output.num_cached_tokens) == (
            fresh["base"],
            "v2",
            0,
        )
        assert tokens(real, lora_request=lora) == fresh["lora"]
        os.kill(ready_workers(real)[0]["pid"], signal.SIGKILL)
    assert real.list_loras() == {5}
