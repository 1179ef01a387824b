"""Our logprobs beside `LLM`'s, for each kind of model. Both are compared with those of an engine with no prefix cache.

That engine has Triton's attention, since with FlashAttention it would round exactly as `LLM` does for most tokens.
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
DRAFTS = {"speculate": "auto"}
REFERENCE = {"enforce_eager": True, "enable_prefix_caching": False, "attention_backend": "TRITON_ATTN"}


def case(config, kinds=1, every={}, ours={}, graphs=NOT_COMPILED):  # noqa: B006
    """`kinds` of its layers should share. Options are for `every` engine, or for `ours` alone."""
    return SimpleNamespace(config=config, kinds=kinds, every=SMALL | every, ours=ours, graphs=graphs)


CASES = {
    "dense": case(models.dense(32, 8, 128), ours=CROWDED, graphs={"compilation_config": FEW_GRAPHS}),
    "fp8-cache": case(models.dense(7, 1, 128), every={"kv_cache_dtype": "fp8"}),
    "lora": case(models.dense(16, 2, 64), every={"enable_lora": True}),
    "experts": case(models.EXPERTS),
    "window": case(models.WINDOW, kinds=2),
    # This is the backend that vLLM chooses for a Gemma that takes images.
    "soft-cap": case(models.SOFT_CAP, kinds=2, ours={"attention_backend": "TRITON_FLASH_ATTN"}),
    "large-heads": case(models.LARGE_HEADS, kinds=2),
    "sinks": case(models.SINKS),
    # Its cache has fewer blocks than that many sequences, with which `LLM` would not start.
    "hybrid": case(models.HYBRID, every=models.HYBRID_OPTIONS, ours={"max_num_seqs": 1024}),
    "window-drafts": case(models.WINDOW, kinds=2, ours=DRAFTS),
    "lora-drafts": case(models.dense(16, 2, 64), every={"enable_lora": True}, ours=DRAFTS),
    "hybrid-drafts": case(models.HYBRID, every=models.HYBRID_OPTIONS, ours=DRAFTS),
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
    # Their later samples start from a cached state, with one token left.
    prompts += [tokens(rng, length) for length in (65, 641, 897)]
    lengths = [rng.randrange(20, 200) for _ in prompts]
    return prompts, [{"n": 3, "max_tokens": each, "logprobs": 0, "ignore_eos": True, "seed": each} for each in lengths]


def scored_samples(pool, lora):
    """Continuations and their contexts, each with its `loglikelihood`."""
    rng = random.Random(1)
    contexts, shared = [tokens(rng, rng.randrange(1, 900)) for _ in range(20)], tokens(rng, 40)
    continuations = [[*(tokens(rng, 1) for _ in range(3)), tokens(rng, 2), shared + tokens(rng, 3)] for _ in contexts]
    scored = pool.loglikelihood(contexts, continuations, lora_request=lora)
    return [
        (context, each, one.logprob)
        for context, its, ones in zip(contexts, continuations, scored, strict=True)
        for each, one in zip(its, ones, strict=True)
    ]


def distance(logprobs, exact):
    """For a token, on average. `logprobs` is a list with one for each token, or their sum."""
    if isinstance(logprobs, list):
        return statistics.mean(abs(one - other) for one, other in zip(logprobs, exact, strict=True))
    return abs(logprobs - sum(exact)) / len(exact)


def run_ours(model, case, adapter, state):
    found, (prompts, params), lora = SimpleNamespace(), requests(), adapter and LoRARequest("a", 1, adapter)
    params = [SamplingParams(**each) for each in params]
    with Pool(model, state, workers=1, **{"speculate": "off"} | case.every | case.graphs | case.ours) as pool:
        assert pool.model_info()["shared_attention_reason"] is None
        pool.collective_rpc("share_eagerly_and_count_preemptions")
        if case.ours == DRAFTS:
            assert pool.model_info()["speculation_reason"] is None
            pool.collective_rpc("draft_by_turns")
            # These weights make no good drafts. Whichever token is accepted, the logprobs after it must be right.
            pool.collective_rpc("accept_by_chance", args=([0.7, 0.5, 0.3],))
            # A head rests during these, so it later drafts from cached blocks that it has not written.
            pool.generate(prompts[:5], SamplingParams(max_tokens=8), lora_request=lora)
        # The second time, every prompt is in the cache already.
        ours = [
            each for _ in range(2) for each in samples_of(prompts, pool.generate(prompts, params, lora_request=lora))
        ]
        # These start from what was cached while the answers were generated.
        turns = [[*prompt, *answer, 5, 6] for prompt, answer, _ in ours[-3 * len(prompts) :: 3]]
        next_turns = samples_of(turns, pool.generate(turns, params, lora_request=lora))
        found.samples = {"ours": ours + next_turns, "likelihoods": scored_samples(pool, lora)}
        [found.steps], [found.preemptions] = map(pool.collective_rpc, ("shared_attention_steps", "count_preemptions"))
        [found.refusal] = pool.collective_rpc("check_with_a_merge_that_does_nothing")
    return found


def measure(case, folder):
    model = shapes.write(folder / "model", case.config)
    adapter = models.random_adapter(folder / "adapter") if "enable_lora" in case.every else None
    with ThreadPoolExecutor(1) as thread:
        running = thread.submit(run_ours, model, case, adapter, folder / "state")
        with PlainVllm(model, case.every | case.graphs, adapter) as llm:
            vllms = llm.samples(*requests())
        with PlainVllm(model, case.every | REFERENCE, adapter) as reference:
            found = running.result()
            spoilt = [([5] * 512 + prompt[512:], *rest) for prompt, *rest in vllms if len(prompt) > 700]
            samples = found.samples | {"vllms": vllms, "with a wrong prefix": spoilt}
            exact = iter(reference.logprobs([each for its in samples.values() for each in its]))
    found.distances = {label: [distance(each[2], next(exact)) for each in its] for label, its in samples.items()}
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
    mean = {label: statistics.mean(its) for label, its in found.distances.items()}
    largest = {label: max(its) for label, its in found.distances.items()}
    for label in mean:
        print(f"  {label}: {mean[label]:.4f}, {largest[label]:.4f}")
    assert len(found.steps) == CASES[name].kinds
    assert min(found.steps) > (20 if CASES[name].ours == DRAFTS else 100)  # A step with drafts shares nothing.
    assert found.preemptions > 5 or "watermark" not in CASES[name].ours
    assert mean["ours"] < 1.25 * mean["vllms"] < mean["with a wrong prefix"] / 4
    assert largest["ours"] < 2 * largest["vllms"]
    assert mean["likelihoods"] < 1.5 * mean["vllms"]
    assert "shared attention differed from it by" in found.refusal
