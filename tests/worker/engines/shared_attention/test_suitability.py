"""Each thing that shared attention cannot do rules it out, by name."""

from types import SimpleNamespace

import pytest

pytestmark = pytest.mark.vllm

LAYER = {"sliding_window": (-1, -1), "sinks": None, "alibi_slopes": None, "logits_soft_cap": 0, "attn_type": "decoder"}
LAYER |= {"kv_sharing_target_layer_name": None, "head_size": 128, "num_queries_per_kv": 4, "vllm_flash_attn_version": 3}


@pytest.fixture
def suitability(monkeypatch):
    from promptmill.worker.engines.vllm.shared_attention import suitability

    hopper = SimpleNamespace(is_cuda=lambda: True, is_device_capability_family=lambda family: family == 90)
    monkeypatch.setattr(suitability, "current_platform", hopper)
    return suitability


@pytest.fixture(scope="module")
def config():
    from vllm.engine.arg_utils import EngineArgs

    from tests.support import MODEL

    config = EngineArgs(MODEL, max_model_len=1024).create_engine_config()
    config.parallel_config.worker_cls = "vllm.v1.worker.gpu_worker.Worker"
    return config


@pytest.mark.parametrize(
    ("change", "word"),
    [
        ({"sliding_window": (4095, 0)}, "needs vLLM 0.36"),
        ({"sinks": [0.0]}, "needs vLLM 0.36"),
        ({"alibi_slopes": [0.5]}, "ALiBi"),
        ({"logits_soft_cap": 50.0}, "needs vLLM 0.36"),
        ({"attn_type": "encoder_only"}, "causal"),
        ({"head_size": 96}, "size 96"),
        ({"vllm_flash_attn_version": 2}, "FlashAttention 2"),
    ],
)
def test_a_layer_that_does_not_suit(suitability, change, word):
    assert suitability.objection_to_layer(SimpleNamespace(**LAYER)) is None
    assert word in suitability.objection_to_layer(SimpleNamespace(**LAYER | change))


@pytest.mark.parametrize(
    ("part", "name", "value", "word"),
    [
        ("attention_config", "backend", SimpleNamespace(name="FLASHINFER"), "another attention backend"),
        ("parallel_config", "worker_cls", "their.Worker", "another worker class"),
        ("parallel_config", "decode_context_parallel_size", 2, "divided among GPUs"),
        ("cache_config", "enable_prefix_caching", False, "prefix caching"),
    ],
)
def test_a_configuration_that_does_not_suit(suitability, config, monkeypatch, part, name, value, word):
    assert suitability.objection_to_config(config) is None
    monkeypatch.setattr(getattr(config, part), name, value)
    assert word in suitability.objection_to_config(config)


def test_a_vllm_that_is_too_new(suitability, config, monkeypatch):
    monkeypatch.setattr("vllm.__version_tuple__", (1, 0, 0))
    assert "does not know vLLM" in suitability.objection_to_config(config)
