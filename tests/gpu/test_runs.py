"""Engines as users start them, each with the whole GPU.

The models have real widths and few layers. The cache takes whatever the weights leave, so that makes no more room.
"""

import random
import statistics

import pytest

from benchmarks.gpu import shapes
from promptmill import Pool, SamplingParams
from tests.gpu import extension, models
from tests.gpu.plain_vllm import PlainVllm, samples_of
from tests.support import MODEL, read_rows, ready_workers, wait_until, write_rows

LAYERS = {"dense": 4, "window": 6, "hybrid": 4, "experts": 2}
WORDS = "the a cat dog runs sees over under red blue house tree and then it was".split()  # noqa: SIM905


def text(rng, words):
    return " ".join(rng.choices(WORDS, k=words))


def uneven_rows(waves):
    """Bursts of short rows behind a long prefix, between long rows that take a while to tokenize, and some samples."""
    rng, rows = random.Random(0), []

    def add(prompt, most_tokens, n=1):
        params = {"max_tokens": rng.randint(1, most_tokens), "n": n, "ignore_eos": True}
        rows.append({"prompt": prompt, "sampling_params": params})

    for wave in range(waves):
        prefix, longest = text(rng, rng.choice([450, 1500, 3000])), [20, 140, 400][wave % 3]
        for _ in range(rng.randrange(200, 900)):
            add(f"{prefix} {text(rng, rng.randint(1, longest))}", 60)
        for _ in range(20):
            add(text(rng, rng.randrange(1000, 7000)), 60, n=rng.choice([1, 1, 12]))
    return rows


@pytest.mark.parametrize(("kind", "is_quick"), [*((kind, False) for kind in LAYERS), ("dense", True)])
def test_run_takes_each_kind_of_model_through_uneven_rows_with_no_restart(shell, kind, is_quick):
    model = shapes.write(shell.folder / kind, models.with_layers(shapes.MODELS[kind], LAYERS[kind]))
    rows = uneven_rows(waves=6)[: 300 if is_quick else None]
    write_rows(shell.folder / "in.jsonl", rows)
    options = {"load_format": "dummy", "max_model_len": 8192} | (models.HYBRID_OPTIONS if kind == "hybrid" else {})
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    said = shell.run("run", "in.jsonl", "-o", "out.jsonl", "--model", model, *flags).stderr
    print(said)
    assert [
        words for words in ("Restarting", "speed-ups", "vLLM's attention", "Going on without") if words in said
    ] == []
    assert ("was not compiled" in said) == is_quick
    asked = [row["sampling_params"]["max_tokens"] * row["sampling_params"]["n"] for row in rows]
    assert [row["output_tokens"] for row in read_rows(shell.folder / "out.jsonl")] == asked


def float32_difference(samples):
    """The mean distance of the samples' logprobs from those of a forward pass in float32."""
    import torch
    from transformers import AutoModelForCausalLM

    model, differences = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).cuda(), []
    for prompt, tokens, logprobs in samples:
        with torch.no_grad():
            logits = model(torch.tensor([prompt + tokens[:-1]]).cuda(), logits_to_keep=len(tokens)).logits[0]
        differences += (logits.log_softmax(1)[range(len(tokens)), tokens].cpu() - torch.tensor(logprobs)).abs().tolist()
    return statistics.mean(differences)


def test_a_small_model_with_real_weights_has_side_workers_and_the_logprobs_of_float32(tmp_path, caplog):
    rng = random.Random(1)
    # `LLM` has taken its memory by the time that the pool, which has to compile, measures what is free.
    small = {"enforce_eager": True, "gpu_memory_utilization": 0.01, "kv_cache_memory_bytes": 2**30, "max_num_seqs": 128}
    with PlainVllm(MODEL, small) as plain, Pool(MODEL, tmp_path, worker_extension_cls=extension.NAME) as pool:
        system = text(rng, 600)
        documents = [f"{system}\n{text(rng, 400)}" for _ in range(6)]
        prompts = [
            pool.tokenize(f"{each}\nStory {number}: Once upon a time") for each in documents for number in range(4)
        ]
        params = {"n": 3, "max_tokens": 100, "logprobs": 0, "ignore_eos": True}
        pool.collective_rpc("share_eagerly_and_count_preemptions")
        ours = samples_of(prompts, pool.generate(prompts, SamplingParams(**params)))
        vllms = plain.samples(prompts, [params] * len(prompts))

        wait_until(lambda: len(ready_workers(pool)) == 3, timeout_s=200)
        short = pool.generate([f"{number} {text(rng, 30)}" for number in range(10_000)], SamplingParams(max_tokens=16))
        workers = ready_workers(pool)
        assert {output.worker for output in short} == {worker["id"] for worker in workers}
        assert "Restarting" not in caplog.text
        assert max(steps for [steps] in pool.collective_rpc("shared_attention_steps")) > 50
    ours, vllms = map(float32_difference, (ours, vllms))
    print(f"\nThe mean difference from float32 is {ours:.4f} for us, and {vllms:.4f} for LLM")
    assert ours < 1.2 * vllms < 0.05


def test_a_full_gpu_takes_new_weights_and_comes_back_from_a_lack_of_memory_with_more_to_spare(tmp_path, caplog):
    prompts, params = [f"{number}. Once upon a" for number in range(50)], SamplingParams(max_tokens=8, temperature=0)
    with Pool(MODEL, tmp_path, workers=1, enforce_eager=True, worker_extension_cls=extension.NAME) as pool:
        [before], [answer] = ready_workers(pool), pool.generate(prompts[0], params)
        pool.collective_rpc("spoil_weights")
        pool.reload_weights(MODEL, "again")
        assert pool.generate(prompts[0], params)[0].outputs[0].text == answer.outputs[0].text

        pool.collective_rpc("run_out_of_memory_in_the_next_step")
        assert [output.error for output in pool.generate(prompts, params)] == [None] * len(prompts)
        [after] = ready_workers(pool)
    assert "out of memory" in caplog.text
    assert after["cache_tokens"] == pytest.approx(0.9 * before["cache_tokens"], rel=0.01)
