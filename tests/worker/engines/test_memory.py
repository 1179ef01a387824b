"""How a GPU's memory and its batch are divided, which needs no GPU."""

import copy
import os
import sys
from types import SimpleNamespace
from unittest import mock

import pytest

from promptmill.worker.engines import Placement
from promptmill.worker.engines.vllm.startup import memory
from promptmill.worker.engines.vllm.startup.memory import GIB
from promptmill.worker.supervision.settings import Settings
from tests.support import EXACT, MODEL

# The layers, the width and the heads of Qwen3's models.
SMALL = {"layers": 28, "width": 1024, "inner": 3072, "heads": 16}  # 0.6B
MEDIUM = {"layers": 28, "width": 2048, "inner": 6144, "heads": 16}  # 1.7B
LARGE = {"layers": 36, "width": 4096, "inner": 12288, "heads": 32}  # 8B
MAIN = Placement(max_side_workers=2)


def config(shape, *, context=4096, utilization=0.9, cache_bytes=None, blocks=None, sequences=1024, **traits):
    """The parts of vLLM's configuration that the sizing reads."""
    kinds = "is_multimodal_model", "is_moe", "is_hybrid", "is_attention_free", "enable_sleep_mode"
    model = SimpleNamespace(
        **dict.fromkeys(kinds, False) | traits,
        max_model_len=context,
        dtype=SimpleNamespace(itemsize=2),
        hf_text_config=SimpleNamespace(intermediate_size=shape["inner"]),
        get_num_layers=lambda _: shape["layers"],
        get_total_num_hidden_layers=lambda: shape["layers"],
        get_num_attention_heads=lambda _: shape["heads"],
        get_num_kv_heads=lambda _: 8,
        get_head_size=lambda: 128,
        get_hidden_size=lambda: shape["width"],
        get_vocab_size=lambda: 151_936,
    )
    return SimpleNamespace(
        model_config=model,
        cache_config=SimpleNamespace(
            gpu_memory_utilization=utilization, kv_cache_memory_bytes=cache_bytes, num_gpu_blocks_override=blocks
        ),
        scheduler_config=SimpleNamespace(
            max_num_seqs=sequences, max_num_batched_tokens=8192, disable_hybrid_kv_cache_manager=False
        ),
        device_config=SimpleNamespace(device_type="cuda"),
        parallel_config=SimpleNamespace(pipeline_parallel_size=1, data_parallel_size=1),
        speculative_config=None,
    )


@pytest.mark.parametrize(
    ("card_gib", "given", "placement", "utilization", "cache_gib", "side_workers", "side_cache_gib"),
    [
        pytest.param(80, config(SMALL), Placement(), 0.9, 0, 0, 0, id="alone"),
        # A side worker of the small model takes 1.4 GiB of weights, 6 of cache, 2 of overhead and 1.3 of logits.
        pytest.param(80, config(SMALL), MAIN, 0.632, 0, 2, 6, id="two side workers"),
        pytest.param(80, config(SMALL), Placement(max_side_workers=1), 0.766, 0, 1, 6, id="cores for one"),
        pytest.param(40, config(SMALL), MAIN, 0.632, 0, 1, 6, id="a card with room for one"),
        pytest.param(24, config(SMALL), MAIN, 0.9, 0, 0, 0, id="a card with room for none"),
        pytest.param(80, config(SMALL, utilization=0.5), MAIN, 0.366, 0, 1, 6, id="a lower utilization"),
        pytest.param(80, config(SMALL, context=65_024), MAIN, 0.754, 0, 1, 7, id="a side cache holds a context"),
        pytest.param(80, config(MEDIUM), MAIN, 0.9, 0, 0, 0, id="two copies would take over 8%"),
        pytest.param(140, config(MEDIUM), MAIN, 0.807, 0, 1, 6, id="two copies fit a larger card"),
        pytest.param(140, config(LARGE), MAIN, 0.9, 0, 0, 0, id="a large model"),
        pytest.param(80, config(SMALL, is_moe=True), MAIN, 0.9, 0, 0, 0, id="experts"),
        pytest.param(80, config(SMALL, enable_sleep_mode=True), MAIN, 0.9, 0, 0, 0, id="sleep mode"),
        pytest.param(80, config(SMALL, cache_bytes=GIB), MAIN, 0.9, 0, 0, 0, id="the user's bytes"),
        pytest.param(80, config(SMALL, blocks=99), MAIN, 0.9, 0, 0, 0, id="the user's blocks"),
        pytest.param(80, config(SMALL), Placement(sharers=3), 0.294, 0, 0, 0, id="the first of three"),
        pytest.param(80, config(SMALL), Placement(3, cache_blocks=99), 0.01, 72, 0, 0, id="a follower"),
        pytest.param(80, config(SMALL, cache_bytes=GIB), Placement(3, cache_blocks=99), 0.01, 1, 0, 0, id="sized"),
        pytest.param(80, config(SMALL), Placement(side_cache_bytes=6 * GIB), 0.01, 6, 0, 0, id="a side worker"),
    ],
)
def test_an_engines_share_of_a_gpu(card_gib, given, placement, utilization, cache_gib, side_workers, side_cache_gib):
    before = copy.copy(given.cache_config)
    share = memory.gpu_share(card_gib * GIB, given, placement)
    assert share.utilization == pytest.approx(utilization, abs=0.001)
    assert share[1:] == (cache_gib * GIB or None, side_workers, side_cache_gib * GIB or None)
    assert given.cache_config == before


@pytest.mark.parametrize(
    ("sequences", "placement", "is_given", "slots"),
    [
        (1024, Placement(), False, 1024),
        (1024, Placement(sharers=2), False, 512),
        (1024, Placement(sharers=8), False, 256),
        (128, Placement(sharers=8), False, 128),
        (1024, Placement(sharers=8), True, 1024),
        (1024, Placement(side_cache_bytes=GIB), True, 384),
    ],
)
def test_engines_on_one_gpu_divide_the_default_batch(sequences, placement, is_given, slots):
    assert memory.slots(config(SMALL, sequences=sequences), placement, given=is_given) == slots


def test_data_parallel_ranks_add_their_batches_and_a_follower_gets_one_ranks_blocks():
    given = config(SMALL, sequences=256)
    given.parallel_config.data_parallel_size, given.cache_config.num_gpu_blocks = 4, 400
    assert (memory.slots(given, Placement(), given=False), memory.cache_blocks(given)) == (1024, 100)


@pytest.mark.parametrize(
    ("blocks", "contexts", "is_hybrid", "fewer"),
    [
        (1000, 50, False, 900),
        (1000, 1.05, False, 954),
        (1000, 1, False, 1000),
        (1100, 50, True, 1024),
        (400, 50, True, 360),
    ],
)
def test_the_cache_after_a_lack_of_memory_is_smaller_but_lets_the_engine_start(blocks, contexts, is_hybrid, fewer):
    given = config(SMALL, is_hybrid=is_hybrid)
    given.cache_config.num_gpu_blocks, given.cache_config.kv_cache_max_concurrency = blocks, contexts
    assert memory.fewer_cache_blocks(given) == fewer


def fit(given, placement, total_gib):
    """With no `total_gib`, the GPU's driver cannot tell its size."""
    ask = mock.Mock(side_effect=[total_gib * GIB if total_gib else Exception("Not Supported")])
    platforms = SimpleNamespace(current_platform=SimpleNamespace(is_cpu=lambda: False, get_device_total_memory=ask))
    with mock.patch.dict(sys.modules, {"vllm.platforms": platforms}):
        return memory.fit(given, placement)[0], ask.call_count


@pytest.mark.parametrize(
    ("shape", "placement", "total_gib", "side_workers", "utilization"),
    [
        pytest.param(SMALL, Placement(), 80, 0, None, id="alone"),
        pytest.param(LARGE, MAIN, 80, 0, None, id="no room for side workers"),
        pytest.param(SMALL, MAIN, 80, 2, 0.695, id="side workers"),
        pytest.param(SMALL, Placement(sharers=2), 80, 0, 0.454, id="the first of two"),
        pytest.param(SMALL, Placement(2, cache_blocks=99), 80, 0, 0.01, id="a follower"),
        pytest.param(SMALL, Placement(side_cache_bytes=GIB), 80, 0, 0.01, id="a side worker"),
        pytest.param(SMALL, MAIN, None, 0, None, id="an unknown size has no side workers"),
        pytest.param(SMALL, Placement(sharers=2), None, 0, 0.41, id="an unknown size, divided on request"),
        pytest.param(SMALL, Placement(2, cache_blocks=99), None, 0, 0.01, id="an unknown size, for a follower"),
    ],
)
def test_from_vllm_0_34_only_an_engine_with_a_gpu_to_itself_keeps_the_extensible_cache(
    shape, placement, total_gib, side_workers, utilization
):
    given = config(shape, utilization=None)
    cache = given.cache_config
    cache.enable_extensible_kv_cache, cache.DEFAULT_GPU_MEMORY_UTILIZATION = True, 0.92
    assert fit(given, placement, total_gib) == (side_workers, placement != Placement())
    assert cache.gpu_memory_utilization == pytest.approx(utilization, abs=0.001)
    assert cache.enable_extensible_kv_cache == (utilization is None)


@pytest.mark.vllm
@mock.patch.dict(os.environ)
def test_a_share_is_worked_out_from_vllms_own_configuration_and_put_into_it():
    from promptmill.worker.engines.vllm import options

    real = options.engine_config(options.Options(Settings.of(MODEL, EXACT).engine_spec()).engine)
    assert memory.slots(real, Placement(sharers=8), given=False) == real.scheduler_config.max_num_seqs  # on a CPU
    cache = real.cache_config
    cache.gpu_memory_utilization, cache.kv_cache_memory_bytes = 0.9, None
    card = SimpleNamespace(is_cpu=lambda: False, get_device_total_memory=lambda: 80 * GIB)
    with mock.patch("vllm.platforms.current_platform", card):
        assert memory.fit(real, MAIN) == (2, 6 * GIB)
        assert (cache.gpu_memory_utilization, cache.kv_cache_memory_bytes) == (pytest.approx(0.674, abs=0.001), None)
        memory.fit(real, Placement(cache_blocks=99))
    assert (cache.gpu_memory_utilization, cache.num_gpu_blocks_override) == (0.01, 99) and cache.kv_cache_memory_bytes
