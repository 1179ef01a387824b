"""With SmolLM2's real weights, drafts change no answer."""

import json
import math
import random
import re
import statistics
from collections import Counter
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack
from itertools import takewhile

import pytest

from promptmill import Pool, SamplingParams
from tests.gpu import extension
from tests.support import MODEL, write_rows

# Without a limit on the cache, an engine of this size has side workers and no drafts.
SMALL = {"kv_cache_memory_bytes": 4 * 2**30, "gpu_memory_utilization": 0.1, "max_model_len": 4096}
ANIMALS = ["cat", "dog", "owl", "fox", "bee", "elk", "ant", "eel"]
LONG = {"max_tokens": 600, "ignore_eos": True, "logprobs": 0}
SCHEMA = {"type": "array", "items": {"enum": ANIMALS}, "minItems": 60, "maxItems": 60}


@pytest.fixture(scope="module")
def pools():
    """They start side by side, since compiling takes longer than the tests."""
    with ThreadPoolExecutor() as threads, ExitStack() as stack:

        def start(speculate):
            return stack.enter_context(Pool(MODEL, speculate=speculate, worker_extension_cls=extension.NAME, **SMALL))

        starting = {choice: threads.submit(start, choice) for choice in ("off", "auto")}
        wait(starting.values())
        yield {choice: pool.result() for choice, pool in starting.items()}


@pytest.fixture
def plain(pools):
    return pools["off"]


@pytest.fixture
def drafting(pools):
    info = pools["auto"].model_info()
    assert (info["speculation"], info["speculation_reason"], info["shared_attention"]) == ("ngrams", None, True)
    pools["auto"].collective_rpc("draft_by_turns")
    return pools["auto"]


@pytest.fixture(autouse=True)
def each_test_has_steps_with_drafts(drafting):
    [before] = drafting.collective_rpc("count_drafting_steps")
    yield
    assert drafting.collective_rpc("count_drafting_steps")[0] > before + 50


def lists_to_go_on_with():
    rng = random.Random(0)
    return [f"{', '.join(rng.sample(ANIMALS, 5))}, " * 4 for _ in range(48)]


def agreement(ones, others):
    """For how many tokens the samples are the same on average, and how far their logprobs are apart until then."""
    lengths, distances = [], []
    for one, other in zip(*([output.outputs[0] for output in outputs] for outputs in (ones, others)), strict=True):
        pairs = zip(one.token_ids, other.token_ids, strict=True)
        same = [token for token, _ in takewhile(lambda pair: pair[0] == pair[1], pairs)]
        lengths.append(len(same))
        tops = zip(same, one.logprobs, other.logprobs, strict=False)
        distances += [abs(mine[token].logprob - its[token].logprob) for token, mine, its in tops]
    return statistics.mean(lengths), statistics.mean(distances)


@pytest.mark.parametrize("sampling", [{"temperature": 0}, {"temperature": 0.8, "top_p": 0.95, "seed": 1}])
def test_answers_agree_with_off_as_closely_as_two_batchings_do(plain, drafting, sampling):
    prompts, params = lists_to_go_on_with(), SamplingParams(**LONG, **sampling)
    expected = plain.generate(prompts, params)
    in_sixes = [output for first in range(0, 48, 6) for output in plain.generate(prompts[first : first + 6], params)]
    usual_length, usual_distance = agreement(expected, in_sixes)
    length, distance = agreement(expected, drafting.generate(prompts, params))
    print(f"The same for {length:.0f} tokens, not {usual_length:.0f}; {distance:.4f} apart, not {usual_distance:.4f}")
    assert length > 0.7 * usual_length
    assert distance < 1.5 * usual_distance + 1e-3


def test_unseeded_samples_have_the_distribution_that_their_logprobs_state(drafting):
    """Accepting a draft too readily would make the likeliest token more common than its probability says."""
    params = SamplingParams(**LONG | {"logprobs": 3}, temperature=1, n=4)
    counts = Counter()
    for output in drafting.generate(lists_to_go_on_with(), params):
        for sample in output.outputs:
            for token, top in zip(sample.token_ids, sample.logprobs, strict=True):
                best = min(top, key=lambda each: (-top[each].logprob, each))
                chance = math.exp(top[best].logprob)
                counts.update(seen=token == best, expected=chance, variance=chance * (1 - chance))
    assert abs(counts["seen"] - counts["expected"]) < 4 * counts["variance"] ** 0.5


def test_a_run_says_how_many_tokens_a_step_gave_and_keeps_to_a_schema_and_a_stop(shell, drafting):
    rows = [{"prompt": prompt, "sampling_params": LONG | {"temperature": 0}} for prompt in lists_to_go_on_with()]
    write_rows(shell.folder / "in.jsonl", rows)
    said = shell.run("run", "in.jsonl", "-o", "out.jsonl", "--broker", drafting.address).stderr
    assert float(re.search(r"a step gave each row ([\d.]+) tokens", said)[1]) > 1.5

    params = SamplingParams(max_tokens=600, temperature=0, structured_outputs={"json": SCHEMA})
    many = lists_to_go_on_with() * 3  # vLLM makes the masks of more than 128 rows on several threads.
    assert {len(json.loads(output.text)) for output in drafting.generate(many, params)} == {60}
    params = SamplingParams(max_tokens=600, min_tokens=300, ignore_eos=True, temperature=0, stop=",")
    stopped = [output.outputs[0] for output in drafting.generate(lists_to_go_on_with(), params)]
    last_tokens = {sample.token_ids[-1] for sample in stopped if sample.stop_reason == ","}
    assert last_tokens == set(drafting.tokenize(",", add_special_tokens=False))
