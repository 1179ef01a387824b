"""Calls as programs that were written for vLLM make them."""

import asyncio

import numpy
import pytest

from promptmill import AsyncClient, LoRARequest, PoolingParams, SamplingParams
from tests.support import texts


def test_vllms_defaults_may_be_spelt_out(pool):
    options = {"priority": None, "mm_processor_kwargs": {}, "on_progress": bool, "progress_interval": None}
    assert texts(pool.generate("a b", SamplingParams(skip_clone=True), **options)) == ["a b"]
    assert texts(pool.submit("a b", priority=None).results()) == ["a b"]
    pool.start_profile("prefix")


def test_an_adapter_has_vllms_fields(pool, tmp_path):
    lora = LoRARequest("a", 7, tmp_path, load_inplace=True)
    assert (lora.name, lora.adapter_id, lora.path) == ("a", 7, str(tmp_path))
    assert pool.generate("a", lora_request=lora)[0].lora_version.startswith("a@")


def test_a_sleeping_pool_is_paused_and_waking_says_when_it_is_wholly_awake(pool):
    pool.sleep()
    assert (pool.is_paused(), pool.wake_up(["weights"]), pool.is_paused()) == (True, False, True)
    assert (pool.wake_up(["kv_cache"]), pool.is_paused()) == (True, False)


def test_an_index_may_be_numpys(pool):
    assert pool.submit(["a", "b"]).result(numpy.int64(1)).index == 1
    with pool.session() as session:
        session.add("a", SamplingParams(ignore_eos=True))
        session.abort(numpy.int64(0))
        assert session.get()[0].outputs[0].finish_reason == "abort"


def test_pooling_params_make_any_call_a_pooling_one(pool):
    async def encoded():
        async with AsyncClient(pool.address) as client:
            return [output async for output in client.encode("a b", PoolingParams(), "id", None, None, 0)]

    [expected] = pool.embed("a b")
    stored = pool.submit(["a b"], PoolingParams(task="embed")).results()
    streamed = dict(pool.as_completed(["a b"], [PoolingParams()])).values()
    outputs = [*pool.encode("a b"), *stored, *streamed, *asyncio.run(encoded())]
    assert [output.outputs.embedding for output in outputs] == [expected.outputs.embedding] * 4
    assert expected.outputs.hidden_size == len(expected.outputs.embedding)
    assert pool.submit("a", PoolingParams(task="classify")).result(0).error.code == "unsupported"


def test_the_simulated_engine_scores_by_shared_words(pool):
    assert [output.outputs.score for output in pool.score("a b", ["b a", "c"])] == pytest.approx([1, 0])
