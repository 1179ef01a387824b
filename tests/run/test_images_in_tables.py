"""Hugging Face's forms of images reach a real vision model, each in its own place."""

import io

import datasets
import pytest
from PIL import Image

from promptmill import Pool
from tests.support import EXACT
from tests.worker.engines.images import data_url, png
from tests.worker.engines.tiny_models import VISION_MODEL

pytestmark = [pytest.mark.vllm, pytest.mark.slow, pytest.mark.timeout(900)]

QUESTION = {"type": "text", "text": "What colour is this?"}
GREEDY = {"temperature": 0, "max_tokens": 8}


def saved(colour):
    return Image.open(io.BytesIO(png(colour)))


def chat(*parts):
    return [{"role": "user", "content": list(parts)}]


def test_a_model_sees_the_images_of_a_data_set_as_it_sees_openais_parts(tmp_path):
    colours = ["red", "blue"]
    # The image comes after the text, which is not where it would go if its place were ignored.
    placed = chat(QUESTION, {"type": "image"})
    rows = datasets.Dataset.from_dict({"messages": [placed] * 2, "image": [saved(each) for each in colours]})
    rows.to_parquet(tmp_path / "in.parquet")
    processor = {"size": {"longest_edge": 512}, "do_image_splitting": False}
    options = {"mm_processor_kwargs": processor, "limit_mm_per_prompt": {"image": 1}, "max_num_batched_tokens": 128}

    with Pool(VISION_MODEL, **EXACT, **options, max_num_seqs=2, kv_cache_memory_bytes=2**27) as pool:
        as_urls = [chat(QUESTION, {"type": "image_url", "image_url": {"url": data_url(each)}}) for each in colours]
        expected = [(output.text, output.num_prompt_tokens) for output in pool.chat(as_urls, GREEDY)]
        assert "red" in expected[0][0].lower() and "blue" in expected[1][0].lower()

        for table in (rows, tmp_path / "in.parquet"):
            result = pool.map(None, table, image_column="image", **GREEDY)
            assert [(row["text"], row["prompt_tokens"]) for row in result] == expected

        with_own = [chat(QUESTION, {"type": "image", "image": saved(each)}) for each in colours]
        assert [(output.text, output.num_prompt_tokens) for output in pool.chat(with_own, GREEDY)] == expected
