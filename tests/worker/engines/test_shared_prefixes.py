"""A real engine computes each document once, also if its model has a sliding window or recurrent layers."""

import pytest

from promptmill import Pool, SamplingParams
from tests.support import EXACT, wait_until, write_rows
from tests.worker.engines import tiny_models

pytestmark = [pytest.mark.vllm, pytest.mark.slow, pytest.mark.timeout(600)]

# The match unit is a block of the CPU's cache, or less.
UNIT, DOCUMENTS = 128, 4
LONG = EXACT | {"max_model_len": 4096, "hf_overrides": {"max_position_embeddings": 4096}}


@pytest.fixture(scope="module", params=[tiny_models.sliding_window, tiny_models.mamba_hybrid])
def pool(request, tmp_path_factory):
    with Pool(request.param(tmp_path_factory.mktemp("model")), **LONG) as pool:
        yield pool


def documents(job):
    """Each has about 1,500 tokens."""
    lengths = enumerate(range(190, 190 + 7 * DOCUMENTS, 7))
    return [f"{job} {number}." + "".join(f" Wave {wave} is wet." for wave in range(waves)) for number, waves in lengths]


def question(number):
    """It is long enough that the end of a prompt is no use to its siblings."""
    return f"\n\nQuestion {number}:" + " Why?" * 100


def tokens_of(pool, texts):
    return sum(len(pool.get_tokenizer().encode(text)) for text in texts)


def test_run_computes_each_document_once(pool, shell):
    texts = documents("Run")
    write_rows(
        shell.folder / "in.jsonl", [{"prompt": text + question(number)} for number in range(3) for text in texts]
    )
    before = pool.status()["totals"]["cached_tokens"]
    shell.run("run", "in.jsonl", "--broker", pool.address, "--max-tokens", 2)
    least = 2 * (tokens_of(pool, texts) - DOCUMENTS * UNIT)
    wait_until(lambda: pool.status()["totals"]["cached_tokens"] - before >= least, timeout_s=10)


def test_map_computes_each_document_once_for_questions_that_come_one_after_another(pool):
    async def ask(llm, row):
        outputs = [await llm.chat(row["text"] + question(number), max_tokens=2) for number in range(3)]
        return {"cached": [output.num_cached_tokens for output in outputs]}

    for row in pool.map(ask, [{"text": text} for text in documents("Map")]):
        assert min(row["cached"][1:]) >= tokens_of(pool, [row["text"]]) - 2 * UNIT


def test_rows_that_share_a_prefix_get_the_answers_that_they_get_alone(pool):
    [system, *texts] = [text[: 700 * length] for length, text in enumerate(documents("Same"), start=1)]
    prompts = [system + text + question(number)[: 20 + 150 * number] for text in texts[:2] for number in range(2)]
    params = SamplingParams(n=2, seed=1, max_tokens=140, top_k=20, ignore_eos=True, logprobs=0)
    together = pool.generate(prompts, params)
    alone = pool.generate([{"prompt": text, "cache_salt": str(number)} for number, text in enumerate(prompts)], params)
    assert sum(output.num_cached_tokens for output in together) > 2 * tokens_of(pool, [system])
    for one, other in zip(together, alone, strict=True):
        for sample, expected in zip(one.outputs, other.outputs, strict=True):
            assert sample.token_ids == expected.token_ids
            assert sample.cumulative_logprob == pytest.approx(expected.cumulative_logprob, abs=0.01)
