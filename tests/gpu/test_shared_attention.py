"""Shared attention beside vLLM's own, in real engines. These tests need a Hopper GPU."""

import os
import random
import shutil
import statistics
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from promptmill import LoRARequest, Pool, SamplingParams
from tests.support import ROOT


def has_hopper():
    query = ["nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader"]
    return bool(shutil.which(query[0])) and subprocess.run(query, capture_output=True).stdout.startswith(b"9.")


pytestmark = [pytest.mark.vllm, pytest.mark.slow, pytest.mark.timeout(900)]
pytestmark.append(pytest.mark.skipif(not has_hopper(), reason="it needs a Hopper GPU"))

SMALL = {"workers": 1, "max_model_len": 2048, "gpu_memory_utilization": 0.02, "kv_cache_memory_bytes": 2**29}
FEW_GRAPHS = {"cudagraph_capture_sizes": [4, 16, 48, 96]}
NOT_COMPILED = {"compilation_config": {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY", **FEW_GRAPHS}}
# The heads, the KV heads and their size; the engine's options; and which of vLLM's two model runners it has.
CASES = {
    "compiled": ((32, 8, 128), {"compilation_config": FEW_GRAPHS}, 2),
    "fp8-cache-and-one-rank-of-many": ((7, 1, 128), NOT_COMPILED | {"kv_cache_dtype": "fp8"}, 2),
    "lora-on-the-first-runner": ((16, 2, 64), NOT_COMPILED | {"enable_lora": True}, 1),
}


def requests():
    """Groups under two levels of prefix and rows that share nothing, which end at different times."""
    rng = random.Random(0)

    def tokens(count):
        return [rng.randrange(2, 1024) for _ in range(count)]

    system = tokens(300)
    documents = [[*system, *tokens(rng.randrange(150, 700))] for _ in range(10)]
    prompts = [[*start, *tokens(rng.randrange(1, 40))] for start in documents * 3 + [system, tokens(400), []] * 2]
    lengths = [rng.randrange(20, 200) for _ in prompts]
    return prompts, [SamplingParams(n=3, max_tokens=each, logprobs=0, ignore_eos=True, seed=each) for each in lengths]


def mean_difference(outputs, prompts, stock, lora):
    """Between the logprobs of the outputs' tokens, and those which `stock` gives the same tokens after `prompts`."""
    samples = [(prompt, sample) for prompt, output in zip(prompts, outputs, strict=True) for sample in output.outputs]
    texts = [[*prompt, *sample.token_ids] for prompt, sample in samples]
    scored = stock.generate(texts, SamplingParams(max_tokens=1, prompt_logprobs=0), lora_request=lora)
    return [
        statistics.mean(
            abs(ours[token].logprob - theirs[token].logprob)
            for token, ours, theirs in zip(
                sample.token_ids, sample.logprobs, score.prompt_logprobs[len(prompt) :], strict=True
            )
        )
        for (prompt, sample), score in zip(samples, scored, strict=True)
    ]


@pytest.mark.parametrize("case", CASES)
def test_logprobs_equal_vllms_while_groups_form_split_and_are_preempted(case, tmp_path, monkeypatch):
    from tests.gpu.random_model import random_adapter, random_model

    heads, options, runner = CASES[case]
    monkeypatch.setenv("VLLM_USE_V2_MODEL_RUNNER", str(runner - 1))
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
    model = random_model(tmp_path / "model", *heads)
    lora = LoRARequest("a", 1, random_adapter(tmp_path / "adapter")) if "enable_lora" in options else None
    # A watermark turns our admission off, so that vLLM overfills this small cache.
    crowded = {"num_gpu_blocks_override": 500, "watermark": 0.001, "max_num_batched_tokens": 1024}
    own_options = [crowded | {"worker_extension_cls": "tests.gpu.extension.Extension"}, {"shared_attention": False}]
    with ExitStack() as stack, ThreadPoolExecutor() as threads:
        ours, stock = threads.map(lambda own: stack.enter_context(Pool(model, **SMALL, **options, **own)), own_options)
        assert ours.model_info()["shared_attention_reason"] is None
        assert (ours.model_info()["shared_attention"], stock.model_info()["shared_attention"]) == (True, False)

        prompts, params = requests()
        mostly_unshared = ours.generate(prompts, params, lora_request=lora)
        ours.collective_rpc("share_eagerly_and_count_preemptions")
        outputs, stock_outputs = (pool.generate(prompts, params, lora_request=lora) for pool in (ours, stock))
        [steps], [preemptions] = map(ours.collective_rpc, ("shared_attention_steps", "count_preemptions"))
        difference, unshared = (mean_difference(each, prompts, stock, lora) for each in (outputs, mostly_unshared))
        rounding = mean_difference(stock_outputs, prompts, stock, lora)
        wrong_prefix = mean_difference(outputs, [[5] * 128 + prompt[128:] for prompt in prompts], stock, lora)
        print(f"{steps} shared steps, {preemptions} preemptions; the mean and the largest difference of a sample:")
        for name, each in {"ours": difference, "vLLM's": rounding, "with a wrong prefix": wrong_prefix}.items():
            print(f"{name}: {statistics.mean(each):.4f}, {max(each):.4f}")

        assert steps > 100
        assert preemptions > 5
        # vLLM decodes and scores with one kernel, so it agrees with itself a little better than a second kernel can.
        assert statistics.mean(difference) < 2 * statistics.mean(rounding) < statistics.mean(wrong_prefix) / 5
        assert max(difference + unshared) < 2.5 * max(rounding)
        [refusal] = ours.collective_rpc("check_with_a_merge_that_does_nothing")
        assert "shared attention differed from it by" in refusal


def test_a_model_with_a_sliding_window_keeps_vllms_attention_and_says_why(tmp_path, caplog):
    from tests.gpu.random_model import random_model

    window = {"use_sliding_window": True, "sliding_window": 256, "max_window_layers": 0}
    with Pool(random_model(tmp_path, 8, 2, 64, **window), **SMALL, enforce_eager=True) as pool:
        assert not pool.model_info()["shared_attention"]
        assert len(pool.generate([[5] * 600] * 16, SamplingParams(max_tokens=3, ignore_eos=True))) == 16
    assert "Using vLLM's attention, because the model has a sliding window." in caplog.messages
