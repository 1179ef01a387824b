"""Our logprobs beside `LLM`'s, for each kind of model. Both are compared with the same text computed without a cache.

The engines are small, and starting them takes most of the time, so all cases run at once.
"""

import random
import statistics
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from benchmarks.gpu import shapes
from promptmill import LoRARequest, Pool, SamplingParams
from tests.gpu import models
from tests.gpu.plain_vllm import PlainVllm, samples_of

SMALL = {"load_format": "dummy", "max_model_len": 2048, "max_num_batched_tokens": 2048, "max_num_seqs": 128}
SMALL |= {
    "gpu_memory_utilization": 0.01,
    "kv_cache_memory_bytes": 2**30,
    "worker_extension_cls": "tests.gpu.trained_scale.Extension",
}
FEW_GRAPHS = {"decode_cudagraph_capture_request_sizes": [4, 16, 48, 96], "prefill_cudagraph_capture_token_sizes": [96]}
NOT_COMPILED = {"compilation_config": {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY", **FEW_GRAPHS}}
# A watermark turns our admission off, so that vLLM overfills this small cache.
CROWDED = {"block_size": 16, "num_gpu_blocks_override": 600, "watermark": 0.001}


def case(config, kinds=1, both={}, ours={}):  # noqa: B006
    """`kinds` of its layers should share. Options are for `both` engines, or for `ours` alone."""
    return SimpleNamespace(config=config, kinds=kinds, both=SMALL | both, ours=NOT_COMPILED | ours)


CASES = {
    "dense": case(models.dense(32, 8, 128), ours=CROWDED | {"compilation_config": FEW_GRAPHS}),
    "fp8-cache": case(models.dense(7, 1, 128), both={"kv_cache_dtype": "fp8"}),
    "lora": case(models.dense(16, 2, 64), both={"enable_lora": True}),
    "flash-attention-2": case(models.dense(32, 8, 128), ours={"attention_config": {"flash_attn_version": 2}}),
    "experts": case(models.EXPERTS),
    "window": case(models.WINDOW, kinds=2),
    # This is the backend that vLLM chooses for a Gemma that takes images.
    "soft-cap": case(models.SOFT_CAP, kinds=2, ours={"attention_backend": "TRITON_FLASH_ATTN"}),
    "large-heads": case(models.LARGE_HEADS, kinds=2),
    "sinks": case(models.SINKS),
    # Its cache has fewer blocks than that many sequences, with which `LLM` would not start.
    "hybrid": case(models.HYBRID, both=models.HYBRID_OPTIONS, ours={"max_num_seqs": 1024}),
}


def tokens(rng, count):
    return [rng.randrange(3, models.VOCABULARY) for _ in range(count)]


def requests():
    """Groups under two levels of prefix and rows that share nothing, which end at different times."""
    rng = random.Random(0)
    system = tokens(rng, 700)
    documents = [system + tokens(rng, rng.randrange(150, 700)) for _ in range(10)]
    starts = documents * 3 + [system, tokens(rng, 400), []] * 2
    prompts = [start + tokens(rng, rng.randrange(1, 40)) for start in starts]
    lengths = [rng.randrange(20, 200) for _ in prompts]
    return prompts, [{"n": 3, "max_tokens": each, "logprobs": 0, "ignore_eos": True, "seed": each} for each in lengths]


def differences(samples, plain, adapter):
    """For each sample, the mean distance of its logprobs from those without a cache."""
    pairs = zip(samples, plain.logprobs_without_the_cache(samples, adapter), strict=True)
    return [statistics.mean(abs(a - b) for a, b in zip(its, exact, strict=True)) for (*_, its), exact in pairs]


def likelihood_differences(pool, plain, adapter, lora):
    """For each continuation, the distance for a token between `loglikelihood` and the text without a cache."""
    rng = random.Random(1)
    contexts, shared = [tokens(rng, rng.randrange(1, 900)) for _ in range(20)], tokens(rng, 40)
    continuations = [[*(tokens(rng, 1) for _ in range(3)), tokens(rng, 2), shared + tokens(rng, 3)] for _ in contexts]
    scored = [one for its in pool.loglikelihood(contexts, continuations, lora_request=lora) for one in its]
    samples = [(context, each, None) for context, its in zip(contexts, continuations, strict=True) for each in its]
    pairs = zip(scored, plain.logprobs_without_the_cache(samples, adapter), strict=True)
    return [abs(ours.logprob - sum(exact)) / len(exact) for ours, exact in pairs]


def measure(case, folder):
    model, found = shapes.write(folder / "model", case.config), SimpleNamespace()
    adapter = models.random_adapter(folder / "adapter") if "enable_lora" in case.both else None
    lora = adapter and LoRARequest("a", 1, adapter)
    prompts, params = requests()
    with (
        PlainVllm(model, case.both | {"enforce_eager": True}) as plain,
        Pool(model, folder / "state", workers=1, **case.both | case.ours) as pool,
    ):

        def our_differences():
            outputs = pool.generate(prompts, [SamplingParams(**each) for each in params], lora_request=lora)
            return differences(samples_of(prompts, outputs), plain, adapter)

        assert pool.model_info()["shared_attention_reason"] is None
        pool.collective_rpc("share_eagerly_and_count_preemptions")
        # The second time, every prompt is in the cache already.
        found.ours = our_differences() + our_differences()
        [found.steps], [found.preemptions] = map(pool.collective_rpc, ("shared_attention_steps", "count_preemptions"))
        vllms = plain.samples(prompts, params, adapter)
        found.vllms = differences(vllms, plain, adapter)
        spoilt = [([5] * 512 + prompt[512:], *rest) for prompt, *rest in vllms if len(prompt) > 700]
        found.with_a_wrong_prefix = differences(spoilt, plain, adapter)
        found.likelihoods = likelihood_differences(pool, plain, adapter, lora)
        [found.refusal] = pool.collective_rpc("check_with_a_merge_that_does_nothing")
    return found


@pytest.fixture(scope="module")
def measured(request, tmp_path_factory):
    """For each case that is selected, the future of what `measure` finds."""
    names = {item.callspec.id for item in request.session.items if item.path == request.path}
    with ThreadPoolExecutor(len(names)) as threads:
        yield {name: threads.submit(measure, CASES[name], tmp_path_factory.mktemp(name)) for name in names}


@pytest.mark.parametrize("name", CASES)
def test_our_logprobs_are_as_close_to_those_without_a_cache_as_vllms_are(measured, name):
    found = measured[name].result()
    print(
        f"\n{name}: {found.steps} shared steps, {found.preemptions} preemptions. The mean and the largest difference:"
    )
    for label in ("ours", "vllms", "likelihoods", "with_a_wrong_prefix"):
        print(f"  {label}: {statistics.mean(getattr(found, label)):.4f}, {max(getattr(found, label)):.4f}")
    rounding = statistics.mean(found.vllms)
    assert len(found.steps) == CASES[name].kinds
    assert min(found.steps) > 100
    assert found.preemptions > 5 or "watermark" not in CASES[name].ours
    # vLLM decodes and scores with one kernel, so it agrees with itself a little better than a second kernel can.
    assert statistics.mean(found.ours) < 2 * rounding < statistics.mean(found.with_a_wrong_prefix) / 3
    assert max(found.ours) < 3 * max(found.vllms)
    assert statistics.mean(found.likelihoods) < 2 * rounding
    assert "shared attention differed from it by" in found.refusal
