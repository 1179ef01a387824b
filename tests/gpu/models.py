"""Small models of each kind, which have the heads of real ones. `trained_scale.py` gives them their weights."""

import importlib.util

import torch
from safetensors.torch import save_file

from benchmarks.gpu import shapes

VOCABULARY, WIDTH, LAYERS = 2048, 512, 4
# vLLM takes FlashInfer's kernel for Gated DeltaNet without asking whether it is installed.
HYBRID_OPTIONS = {} if importlib.util.find_spec("flashinfer") else {"gdn_prefill_backend": "triton"}


def with_layers(config, layers):
    kinds = {"layer_types": config["layer_types"][:layers]} if "layer_types" in config else {}
    return config | {"num_hidden_layers": layers, **kinds}


def small(config, layers=LAYERS, **changes):
    sizes = {"vocab_size": VOCABULARY, "hidden_size": WIDTH, "intermediate_size": 2 * WIDTH}
    config = with_layers(config, layers) | sizes | changes
    return {name: value for name, value in config.items() if value is not None}


def dense(heads, kv_heads, head_size):
    return small(shapes.QWEN3_8B, num_attention_heads=heads, num_key_value_heads=kv_heads, head_dim=head_size)


EXPERTS = small(shapes.QWEN3_30B_A3B, num_experts=8, num_experts_per_tok=4, moe_intermediate_size=256)
HYBRID = small(shapes.QWEN3_5_9B)
SINKS = small(shapes.GPT_OSS_20B, quantization_config=None, num_local_experts=8)
WINDOW = small(shapes.GEMMA_3_12B, layers=6)
_ALTERNATING = {"layer_types": ["sliding_attention", "full_attention"] * 2, "sliding_window": 512}
SOFT_CAP = small(WINDOW | _ALTERNATING, architectures=["Gemma2ForCausalLM"], model_type="gemma2")
SOFT_CAP |= {"attn_logit_softcapping": 10.0}
# Gemma 4's layers of full attention have heads of 512.
LARGE_HEADS = small(WINDOW | _ALTERNATING, architectures=["Gemma4ForCausalLM"], model_type="gemma4_text")
LARGE_HEADS |= {"num_key_value_heads": 2, "global_head_dim": 512, "hidden_size_per_layer_input": 0}


def random_adapter(folder):
    generator = torch.Generator().manual_seed(0)
    weights = {
        f"base_model.model.model.layers.{layer}.mlp.down_proj.lora_{half}.weight": 0.05
        * torch.randn(shape, generator=generator)
        for layer in range(LAYERS)
        for half, shape in (("A", (8, 2 * WIDTH)), ("B", (WIDTH, 8)))
    }
    folder.mkdir()
    save_file(weights, folder / "adapter_model.safetensors")
    config = '{"peft_type": "LORA", "r": 8, "lora_alpha": 8, "target_modules": ["down_proj"]}'
    (folder / "adapter_config.json").write_text(config)
    return str(folder)
