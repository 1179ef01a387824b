"""Our attention takes FlashAttention's place in vLLM, for the layers that suit it."""

from types import SimpleNamespace

import pytest
import torch
from vllm.config import set_current_vllm_config
from vllm.v1.attention import selector
from vllm.v1.attention.backends import registry
from vllm.v1.worker.gpu.attn_utils import init_attn_backend

from promptmill.worker.engines.vllm.ranks import attention_registry
from promptmill.worker.engines.vllm.ranks.split_limit import most_splits
from promptmill.worker.engines.vllm.shared_attention import startup
from promptmill.worker.engines.vllm.shared_attention.backend import SharedAttentionBackend, SharedAttentionImpl
from promptmill.worker.engines.vllm.shared_attention.suitability import objection_to_layer
from tests.newest.cores import Plan


@pytest.fixture
def backends(monkeypatch):
    monkeypatch.setattr(registry, "_ATTN_OVERRIDES", {})
    attention_registry.register(SharedAttentionBackend)
    selector._cached_get_attn_backend.cache_clear()
    yield registry.AttentionBackendEnum
    selector._cached_get_attn_backend.cache_clear()


def attention(backend, **changes):
    layer = {"num_heads": 16, "head_size": 256, "scale": 0.1, "num_kv_heads": 8, "kv_cache_dtype": "auto"}
    return backend.get_class().get_impl_cls()(**layer | {"alibi_slopes": None, "sliding_window": None} | changes)


@pytest.mark.parametrize(
    ("changes", "objection"),
    [
        ({"sliding_window": 1024, "logits_soft_cap": 50.0}, None),
        ({"head_size": 512}, None),
        ({"kv_cache_dtype": "fp8"}, None),
        ({"sliding_window": 128}, "the model's window has only 128 tokens"),
    ],
)
def test_the_layers_that_share(backends, changes, objection):
    assert objection_to_layer(attention(backends.FLASH_ATTN, **changes)) == objection


@pytest.mark.parametrize(
    ("model", "options", "kinds"),
    [
        ("window", {}, [(40, 5, None), (8, 1, None)]),
        ("window", {"attention_backend": "TRITON_FLASH_ATTN", "max_model_len": 2048}, [(40, 5, None), (8, 1, None)]),
        ("sinks", {}, [(12, 1, "the model's window has only 128 tokens"), (12, 1, None)]),
    ],
)
def test_each_kind_of_layer_has_one_plan_for_all_its_block_tables(backends, models, model, options, kinds):
    plan = Plan(models[model], options)
    with set_current_vllm_config(plan.config):
        groups, *_ = init_attn_backend(plan.cache, plan.config, torch.device("cpu"))
    found = startup._kinds(SimpleNamespace(vllm_config=plan.config, attn_groups=groups))
    assert {(len(kind.layers), len(kind.builders), startup._objection_to(kind)) for kind in found} == set(kinds)


def test_a_gemma_that_takes_images_shares_in_its_other_steps(backends):
    assert type(attention(backends.TRITON_FLASH_ATTN, sliding_window=1024).causal_impl) is SharedAttentionImpl


@pytest.mark.parametrize(
    ("tokens", "longest_query", "longest_context", "splits"),
    [(16_384, 100, 2000, 1), (2000, 100, 50_000, 8), (600, 1, 2000, 27), (2000, 1500, 2000, 1), (2000, 100, 300, 1)],
)
def test_a_step_is_split_only_as_far_as_a_full_steps_memory_goes(tokens, longest_query, longest_context, splits):
    step = SimpleNamespace(num_actual_tokens=tokens, max_query_len=longest_query, max_seq_len=longest_context)
    assert most_splits(step, heads=32, sms=132, full_step_tokens=16_384) == splits
