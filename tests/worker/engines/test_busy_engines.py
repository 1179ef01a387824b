"""Divided requests, recalled rows and urgent calls on real vLLM, whose answers must be the same as without them."""

import pytest

from promptmill import Pool, SamplingParams
from tests.support import EXACT, MODEL, wait_until

pytestmark = [pytest.mark.vllm, pytest.mark.slow, pytest.mark.timeout(900)]
SMALL = EXACT | {"kv_cache_memory_bytes": 2**28}


def tokens(outputs):
    return [[sample.token_ids for sample in output.outputs] for output in outputs]


def greedy(max_tokens):
    return SamplingParams(temperature=0, max_tokens=max_tokens, ignore_eos=True)


def test_two_engines_share_the_samples_of_a_request_and_the_rows_that_wait():
    with Pool(MODEL, workers=2, **SMALL | {"max_num_seqs": 4}) as pool:
        wait_until(lambda: [worker["state"] for worker in pool.status()["workers"]] == ["ready"] * 2, 600)
        # Alone, a request is divided. Among many, it stays whole.
        seeded = SamplingParams(n=16, seed=7, max_tokens=4, logprobs=1)
        [divided] = pool.generate("My favourite word is", seeded)
        whole = pool.generate(["My favourite word is"] + ["Yes"] * 20, [seeded] + [greedy(1)] * 20)[0]
        assert tokens([divided]) == tokens([whole])
        assert len({sample.text for sample in divided.outputs}) > 8
        assert [sample.index for sample in divided.outputs] == list(range(16))

        # The long answers sort first, so one worker is given them all.
        prompts = [f"Fact number {number}:" for number in range(16)]
        outputs = pool.generate(prompts, [greedy(24)] * 8 + [greedy(1)] * 8)
        assert len({output.worker for output in outputs[:8]}) == 2
        assert tokens(outputs[:8]) == tokens(pool.generate(prompts[:8], greedy(24)))
        assert pool.status()["totals"]["retries"] == 0


@pytest.mark.parametrize("full", ["batch", "cache"])
def test_an_urgent_call_finishes_before_any_row_of_a_full_engine_and_changes_no_answer(full):
    # The cache has nine blocks of 128 tokens beside vLLM's own, and each row takes three.
    limit = {"max_num_seqs": 3} if full == "batch" else {"num_gpu_blocks_override": 10, "max_model_len": 512}
    prompts = [f"Story {number}:" + " and so on" * 88 for number in range(6)]
    urgent, long = "A short story:" + " and then" * 80, SamplingParams(seed=3, max_tokens=60, ignore_eos=True)
    with Pool(MODEL, workers=1, **SMALL | limit) as pool:
        expected = tokens(pool.generate(prompts[:3], long))
        job = pool.submit(prompts, long)
        wait_until(lambda: job.status()["unfinished_tokens"], 300)
        answer = pool.generate(urgent, greedy(4), priority=-1)
        assert job.status()["completed"] == 0
        assert tokens(job.results())[:3] == expected
        assert tokens(answer) == tokens(pool.generate(urgent, greedy(4)))
