"""What bears on an engine's answers, in a form that is the same on every machine."""

import hashlib
import json
from typing import Any

from . import weights
from .options import Options
from .versions import load_chat_template


def fingerprint_of(llm: Any, options: Options) -> dict[str, str]:
    config, model = llm.vllm_config, llm.model_config
    template = load_chat_template(options.chat_template) or getattr(llm.renderer.tokenizer, "chat_template", None)
    fingerprint = {
        "engine": "vllm",
        "weights": weights.digest(model.model, model.revision, config.load_config),
        "dtype": str(model.dtype).removeprefix("torch."),
        "quantization": model.quantization,
        "kv-cache-dtype": config.cache_config.cache_dtype,
        "max-model-len": model.max_model_len,
        "runner": model.runner_type,
        "hf-overrides": model.hf_overrides,
        "chat-template": template and _digest(json.dumps(template, sort_keys=True).encode()),
        "default-chat-template-kwargs": options.chat_template_kwargs,
        "generation-config": model.get_diff_sampling_param(),
        "reasoning-parser": config.structured_outputs_config.reasoning_parser,
        "tool-call-parser": options.tool_call_parser,
        "enable-lora": config.lora_config is not None,
    }
    return {name: _as_text(value) for name, value in fingerprint.items() if value}


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:12]


def _as_text(value: object) -> str:
    text = value if isinstance(value, str) else json.dumps(value, sort_keys=True, default=str)
    return text if len(text) < 200 else _digest(text.encode())
