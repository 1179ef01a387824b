"""Hugging Face's forms of images reach a real vision model, each in its own place."""

import io

import datasets
import pytest
from PIL import Image

from promptmill import Pool
from tests.support import EXACT, read_rows
from tests.worker.engines.images import data_url, png
from tests.worker.engines.tiny_models import VISION_MODEL

pytestmark = [pytest.mark.vllm, pytest.mark.slow, pytest.mark.timeout(900)]

QUESTION = {"type": "text", "text": "What colour is this?"}
GREEDY = {"temperature": 0, "max_tokens": 8}


def saved(colour):
    return Image.open(io.BytesIO(png(colour)))


def chat(*parts):
    return [{"role": "user", "content": list(parts)}]


def as_url(colour):
    return {"type": "image_url", "image_url": {"url": data_url(colour)}}


def test_a_model_sees_the_images_of_a_data_set_as_it_sees_openais_parts(shell):
    colours = ["red", "blue"]
    # This place comes after the text, which is not where an image goes by itself.
    placed = chat(QUESTION, {"type": "image"})
    rows = datasets.Dataset.from_dict({"q": [QUESTION["text"]] * 2, "image": [saved(each) for each in colours]})
    rows.add_column("messages", [placed] * 2).to_parquet(shell.folder / "in.parquet")
    processor = {"size": {"longest_edge": 512}, "do_image_splitting": False}
    options = {"mm_processor_kwargs": processor, "limit_mm_per_prompt": {"image": 1}, "max_num_batched_tokens": 128}

    with Pool(VISION_MODEL, **EXACT, **options, max_num_seqs=2, kv_cache_memory_bytes=2**27) as pool:

        def answers(chats):
            return [(output.text, output.num_prompt_tokens) for output in pool.chat(chats, GREEDY)]

        image_first = answers([chat(as_url(each), QUESTION) for each in colours])
        image_last = answers([chat(QUESTION, as_url(each)) for each in colours])
        with_own = answers([chat(QUESTION, {"type": "image", "image": saved(each)}) for each in colours])
        from_set = list(pool.map("{q}", rows, image_column="image", **GREEDY))
        flags = "--image-column", "image", "--temperature", 0, "--max-tokens", GREEDY["max_tokens"]
        from_file = read_rows(shell.call("run", "in.parquet", *flags, "--broker", pool.address).stdout)

    assert [(row["text"], row["prompt_tokens"]) for row in from_set] == image_first
    assert [(row["text"], row["prompt_tokens"]) for row in from_file] == with_own == image_last
    assert "red" in image_first[0][0].lower() and "blue" in image_first[1][0].lower()
