"""Embeddings, classes, scores and images on real vLLM, beside `vllm.LLM`."""

import numpy
import pytest

from promptmill import Pool, PoolingParams, SamplingParams
from tests.support import MODEL, read_rows, write_rows
from tests.worker.engines.reference import with_llm

pytestmark = [pytest.mark.vllm, pytest.mark.slow, pytest.mark.timeout(900)]

OPTIONS = {"dtype": "float32", "enforce_eager": True}
QUERY, TEXTS = "Where is Paris?", ["Paris is in France.", "Cats purr."]
LONG = "word " * 2000
CUT = {"tokenization_kwargs": {"truncate_prompt_tokens": 16}}


def same(ours, theirs):
    return ours.keys() == theirs.keys() and all(numpy.allclose(ours[key], theirs[key], atol=1e-4) for key in ours)


def embeddings(llm):
    return {
        "embed": [out.outputs.embedding for out in llm.embed(TEXTS)],
        "truncated": llm.embed(LONG, **CUT)[0].outputs.embedding,
        "encode": llm.encode(TEXTS[0], pooling_task="embed")[0].outputs.data.tolist(),
        "score": [out.outputs.score for out in llm.score(QUERY, TEXTS)],
    }


def scores(llm):
    return {
        "score": [out.outputs.score for out in llm.score(QUERY, TEXTS)],
        "truncated": llm.score(QUERY, LONG, **CUT)[0].outputs.score,
        "classify": [out.outputs.probs for out in llm.classify(TEXTS)],
    }


def test_embeddings_are_the_same(shell):
    model = "sentence-transformers/all-MiniLM-L6-v2"
    expected = with_llm(model, OPTIONS, embeddings)
    with Pool(model, **OPTIONS) as pool:
        assert same(embeddings(pool), expected)
        too_long, fine = pool.embed([LONG, "fine"], PoolingParams(use_activation=False))
        assert (too_long.error.code, fine.outputs.data.shape) == ("context_length_exceeded", (384,))
        assert pool.generate("a")[0].error.code == pool.classify("a")[0].error.code == "unsupported"
        assert pool.tokenize("a") == [101, 1037, 102]

        write_rows(shell.folder / "gap.jsonl", ["", *TEXTS])
        said = shell.run("run", "gap.jsonl", "--broker", pool.address, status=3).stderr
        assert "A typical failure: line " in said and "as with --task embed" in said

        write_rows(shell.folder / "in.jsonl", [*TEXTS, LONG])
        run = ["run", "in.jsonl", "--broker", pool.address, "--task", "embed"]
        rows = read_rows(shell.run(*run, status=3).stdout)
        assert numpy.allclose([row["embedding"] for row in rows[:2]], expected["embed"], atol=1e-4)
        write_rows(shell.folder / "lists.jsonl", [{"query": TEXTS[0], "documents": TEXTS[:2]}])
        [row] = read_rows(shell.run("run", "lists.jsonl", "--broker", pool.address, "--task", "score").stdout)
        assert row["scores"] == pytest.approx(numpy.dot(expected["embed"], expected["embed"][0])[:2], abs=1e-3)
        last = read_rows(shell.run(*run, "--truncate-prompt-tokens", 16).stdout)[-1]
        assert numpy.allclose(last["embedding"], expected["truncated"], atol=1e-4)


def test_scores_and_classes_are_the_same(shell):
    model = "cross-encoder/ms-marco-MiniLM-L6-v2"
    expected = with_llm(model, OPTIONS, scores)
    with Pool(model, **OPTIONS) as pool:
        assert same(scores(pool), expected)
        write_rows(shell.folder / "in.jsonl", [{"query": QUERY, "document": text} for text in TEXTS])
        rows = read_rows(shell.run("run", "in.jsonl", "--broker", pool.address, "--task", "score").stdout)
        assert [row["score"] for row in rows] == pytest.approx(expected["score"], abs=1e-4)
        write_rows(shell.folder / "lists.jsonl", [{"query": QUERY, "documents": TEXTS}])
        [row] = read_rows(shell.run("run", "lists.jsonl", "--broker", pool.address, "--task", "score").stdout)
        assert row["scores"] == pytest.approx(expected["score"], abs=1e-4)
        assert row["ranks"][numpy.argmax(expected["score"])] == 1
        job = pool.submit(TEXTS[:1], PoolingParams())
        [row] = read_rows(shell.run("results", job.name, "--broker", pool.address).stdout)
        assert row["probs"] == pytest.approx(pool.classify(TEXTS[0])[0].outputs.probs, abs=1e-4)


def picture():
    from PIL import Image, ImageDraw

    image = Image.new("RGB", (128, 128), "white")
    ImageDraw.Draw(image).ellipse((20, 20, 108, 108), fill="red")
    return image


def descriptions(llm, params):
    prompt = "<|im_start|>User:<image>What is this?<end_of_utterance>\nAssistant:"
    parts = [{"type": "image_pil", "image_pil": picture()}, {"type": "text", "text": "What is this?"}]
    outputs = llm.generate({"prompt": prompt, "multi_modal_data": {"image": picture()}}, params)
    outputs += llm.chat([{"role": "user", "content": parts}], params)
    return [(out.prompt_token_ids, out.outputs[0].text) for out in outputs]


def test_an_image_is_described_in_the_same_words(shell):
    model = "HuggingFaceTB/SmolVLM-256M-Instruct"
    options = OPTIONS | {"max_model_len": 512, "max_num_seqs": 2, "limit_mm_per_prompt": {"image": 1}}
    options |= {"mm_processor_kwargs": {"size": {"longest_edge": 512}, "do_image_splitting": False}}

    def work(llm):
        import vllm

        return descriptions(llm, vllm.SamplingParams(temperature=0, max_tokens=10))

    expected = with_llm(model, options, work)
    with Pool(model, **options) as pool:
        assert descriptions(pool, SamplingParams(temperature=0, max_tokens=10)) == expected
        picture().save(shell.folder / "dot.png")
        write_rows(shell.folder / "in.jsonl", [{"prompt": "What is this?", "picture": "dot.png"}])
        run = ["run", "in.jsonl", "--broker", pool.address, "--image-column", "picture"]
        [row] = read_rows(shell.run(*run, "--temperature", 0, "--max-tokens", 10).stdout)
        assert row["text"] == expected[1][1]


def test_a_pair_and_a_chat_are_cached_only_under_their_own_salt():
    text = "word " * 300
    with Pool(MODEL, **OPTIONS, max_model_len=1024, runner="pooling", enable_prefix_caching=True) as pool:
        for call in (
            lambda salt: pool.embed({"messages": [{"role": "user", "content": text}], "cache_salt": salt}),
            lambda salt: pool.encode({"query": text, "document": text, "cache_salt": salt}, pooling_task="score"),
        ):
            first, again, other = (call(salt)[0].num_cached_tokens for salt in "aab")
            assert again > first == other
