"""What bears on an engine's answers, in a form that is the same on every machine."""

import hashlib
import json
from pathlib import Path
from typing import Any

from .options import Options

_WEIGHT_FILES = ("model*.safetensors", "*.safetensors", "pytorch_model*.bin", "*.gguf", "*.pt")
_SAMPLES, _SAMPLE_BYTES = 128, 4096


def traits_of(llm: Any, options: Options) -> dict[str, str]:
    config, model = llm.vllm_config, llm.model_config
    template = options.chat_template
    if template and len(template) < 256 and Path(template).is_file():
        template = Path(template).read_text()
    template = template or getattr(llm.renderer.tokenizer, "chat_template", None)
    traits = {
        "engine": "vllm",
        "weights": "dummy" if config.load_config.load_format == "dummy" else _weights(model.model, model.revision),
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
    return {name: _as_text(value) for name, value in traits.items() if value}


def _weights(model: str, revision: str | None) -> str:
    """From samples of the files, so that a copy in another place is the same model, and a fine-tune is not."""
    folder = Path(model)
    if not folder.exists():
        from huggingface_hub import try_to_load_from_cache

        found = try_to_load_from_cache(model, "config.json", revision=revision) if model.count("/") < 2 else None
        folder = Path(found).parent if isinstance(found, str) else folder
    files = [folder] if folder.is_file() else next(filter(None, (sorted(folder.glob(p)) for p in _WEIGHT_FILES)), [])
    return _digest(b"".join(map(_samples, files))) if files else f"{model}@{revision or 'main'}"


def _samples(path: Path) -> bytes:
    size = path.stat().st_size
    parts = [b"%d" % size]
    with path.open("rb", buffering=0) as file:
        for number in range(_SAMPLES):
            file.seek(size * number // _SAMPLES)
            parts.append(file.read(_SAMPLE_BYTES))
    return hashlib.sha256(b"".join(parts)).digest()


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:12]


def _as_text(value: object) -> str:
    text = value if isinstance(value, str) else json.dumps(value, sort_keys=True, default=str)
    return text if len(text) < 200 else _digest(text.encode())
