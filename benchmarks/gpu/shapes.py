"""Folders with the shapes of well-known models and no weights, to load with `load_format="dummy"`.

    python -m benchmarks.gpu.shapes FOLDER    # writes FOLDER/dense, FOLDER/hybrid and so on

They run as fast as the real models, and write noise. All have SmolLM2's tokenizer. `vision` takes images.
"""

import json
import shutil
import sys
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download, snapshot_download

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
VISION = "HuggingFaceTB/SmolVLM-256M-Instruct"
Config = dict[str, Any]


def _transformer(architecture: str, kind: str, *, layers: int, width: int, heads: tuple[int, int, int]) -> Config:
    sizes = dict(zip(("num_attention_heads", "num_key_value_heads", "head_dim"), heads, strict=True))
    sizes |= {"num_hidden_layers": layers, "hidden_size": width, "max_position_embeddings": 32_768}
    tokens = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    return {"architectures": [architecture], "model_type": kind, "dtype": "bfloat16", **sizes, **tokens}


def _full_attention_after(others: int, kind: str, times: int) -> list[str]:
    return ([kind] * others + ["full_attention"]) * times


QWEN3_8B = _transformer("Qwen3ForCausalLM", "qwen3", layers=36, width=4096, heads=(32, 8, 128))
QWEN3_8B |= {"intermediate_size": 12_288, "vocab_size": 151_936}

QWEN3_0_6B = _transformer("Qwen3ForCausalLM", "qwen3", layers=28, width=1024, heads=(16, 8, 128))
QWEN3_0_6B |= {"intermediate_size": 3072, "vocab_size": 151_936, "tie_word_embeddings": True}

QWEN3_30B_A3B = _transformer("Qwen3MoeForCausalLM", "qwen3_moe", layers=48, width=2048, heads=(32, 4, 128))
QWEN3_30B_A3B |= {"intermediate_size": 6144, "vocab_size": 151_936, "norm_topk_prob": True}
QWEN3_30B_A3B |= {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}

# The part for text. Three layers of four are Gated DeltaNet, which keeps a state in place of a cache.
QWEN3_5_9B = _transformer("Qwen3_5ForCausalLM", "qwen3_5_text", layers=32, width=4096, heads=(16, 4, 256))
QWEN3_5_9B |= {
    "intermediate_size": 12_288,
    "vocab_size": 248_320,
    "layer_types": _full_attention_after(3, "linear_attention", 8),
    "full_attention_interval": 4,
    "attn_output_gate": True,
    "linear_conv_kernel_dim": 4,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "mamba_ssm_dtype": "float32",
    "mtp_num_hidden_layers": 1,
    "rope_parameters": {"rope_type": "default", "rope_theta": 10_000_000, "partial_rotary_factor": 0.25},
}

# The part for text.
GEMMA_3_12B = _transformer("Gemma3ForCausalLM", "gemma3_text", layers=48, width=3840, heads=(16, 8, 256))
GEMMA_3_12B |= {"intermediate_size": 15_360, "vocab_size": 262_208, "query_pre_attn_scalar": 256}
GEMMA_3_12B |= {"layer_types": _full_attention_after(5, "sliding_attention", 8), "sliding_window": 1024}

GPT_OSS_20B = _transformer("GptOssForCausalLM", "gpt_oss", layers=24, width=2880, heads=(64, 8, 64))
GPT_OSS_20B |= {
    "intermediate_size": 2880,
    "vocab_size": 201_088,
    "max_position_embeddings": 131_072,
    "layer_types": _full_attention_after(1, "sliding_attention", 12),
    "sliding_window": 128,
    "attention_bias": True,
    "num_local_experts": 32,
    "num_experts_per_tok": 4,
    "experts_per_token": 4,
    "swiglu_limit": 7.0,
    "rope_parameters": {
        "rope_type": "yarn",
        "rope_theta": 150_000,
        "factor": 32.0,
        "original_max_position_embeddings": 4096,
        "beta_fast": 32.0,
        "beta_slow": 1.0,
        "truncate": False,
    },
    "quantization_config": {
        "quant_method": "mxfp4",
        "modules_to_not_convert": [
            "model.layers.*.self_attn",
            "model.layers.*.mlp.router",
            "model.embed_tokens",
            "lm_head",
        ],
    },
}

MODELS = {
    "dense": QWEN3_8B,
    "small": QWEN3_0_6B,
    "experts": QWEN3_30B_A3B,
    "hybrid": QWEN3_5_9B,
    "window": GEMMA_3_12B,
    "sinks": GPT_OSS_20B,
}


def write(folder: Path, config: Config) -> str:
    """Returns the folder, as an engine takes it."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(hf_hub_download(TOKENIZER, name), folder / name)
    return str(folder)


def write_vision(folder: Path) -> str:
    """A model for images also needs its processor's files, so these are the real model's."""
    weights = shutil.ignore_patterns("*.safetensors", "onnx")  # which the Hub's cache may hold as well
    shutil.copytree(snapshot_download(VISION, allow_patterns="*.json"), folder, ignore=weights, dirs_exist_ok=True)
    return str(folder)


if __name__ == "__main__":
    for name, config in MODELS.items():
        print(write(Path(sys.argv[1], name), config))
    print(write_vision(Path(sys.argv[1], "vision")))
