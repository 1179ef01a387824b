"""Layers are counted by kind, so that a model with a window or with Mamba is not refused for a cache it never needs."""

import os
from unittest import mock

import pytest

from promptmill import Pool, PoolError, SamplingParams
from promptmill.worker import machine
from promptmill.worker.engines import Placement
from promptmill.worker.engines.layer_kinds import count_layers
from promptmill.worker.engines.vllm.startup import memory
from promptmill.worker.supervision.settings import Settings
from tests.support import EXACT
from tests.worker.engines import tiny_models

CONTEXT = 32_768
LONG = EXACT | {"max_model_len": CONTEXT, "max_num_batched_tokens": 256, "max_num_seqs": 2}
LONG |= {"hf_overrides": {"max_position_embeddings": CONTEXT}}
FULL_LAYER_BYTES = CONTEXT * 2 * 64 * 4


@pytest.mark.parametrize(
    ("config", "counts"),
    [
        ({}, (12, 0, 0, 0)),
        ({"sliding_window": 64}, (0, 12, 0, 64)),
        ({"sliding_window": 64, "use_sliding_window": False}, (12, 0, 0, 0)),
        ({"sliding_window": 64, "sliding_window_pattern": 6}, (2, 10, 0, 64)),
        ({"sliding_window": 64, "layer_types": ["sliding_attention", "full_attention"] * 6}, (6, 6, 0, 64)),
        ({"layer_types": ["sliding_attention", "something_new"] * 6}, (12, 0, 0, 0)),
        ({"attention_chunk_size": 99, "layer_types": ["chunked_attention", "full_attention"] * 6}, (6, 6, 0, 99)),
        ({"full_attention_interval": 4}, (3, 0, 9, 0)),
        ({"attn_layer_period": 6}, (2, 0, 10, 0)),
        ({"hybrid_override_pattern": "M-M*ME" * 2}, (2, 0, 6, 0)),
        ({"layers_block_type": ["mamba", "mamba", "hybrid"] * 4}, (4, 0, 12, 0)),
    ],
)
def test_each_familys_way_to_name_its_layers(config, counts):
    assert count_layers(config.get, 12) == counts


def cache_on_a_small_machine(model, **options):
    """It has memory for the cache of one and a half layers of full attention."""
    from promptmill.worker.engines.vllm import options as vllm_options

    with mock.patch.dict(os.environ), mock.patch.object(machine, "available_ram", lambda: 3 * FULL_LAYER_BYTES):
        spec = Settings.of(model, LONG | options).engine_spec()
        config = vllm_options.engine_config(vllm_options.Options(spec).engine)
        memory.fit(config, Placement())
    return config.cache_config.kv_cache_memory_bytes


@pytest.mark.vllm
@pytest.mark.slow
@pytest.mark.timeout(600)
@pytest.mark.parametrize("make", [tiny_models.sliding_window, tiny_models.mamba_hybrid])
def test_vllm_runs_in_the_cache_that_was_counted_for_two_layers_of_which_one_is_full(tmp_path, make):
    model = make(tmp_path)
    with Pool(model, kv_cache_memory_bytes=cache_on_a_small_machine(model), **LONG) as pool:
        [output] = pool.generate("The sea is wet. " * 100, SamplingParams(max_tokens=4, ignore_eos=True))
    assert len(output.outputs[0].token_ids) == 4


@pytest.mark.vllm
@pytest.mark.slow
def test_a_window_counts_in_full_where_vllm_does_not_free_its_blocks(tmp_path):
    with pytest.raises(PoolError, match="lower --max-model-len"):
        cache_on_a_small_machine(tiny_models.sliding_window(tmp_path), disable_hybrid_kv_cache_manager=True)
