"""What bears on an engine's answers, in a form that is the same on every machine."""

import contextlib
import hashlib
import json
from pathlib import Path
from typing import Any

from huggingface_hub import constants

from .options import Options
from .versions import load_chat_template

_WEIGHT_FILES = ("model*.safetensors", "*.safetensors", "pytorch_model*.bin", "*.gguf", "*.pt")
_SAMPLES, _SAMPLE_BYTES = 128, 4096


def traits_of(llm: Any, options: Options) -> dict[str, str]:
    config, model = llm.vllm_config, llm.model_config
    template = load_chat_template(options.chat_template) or getattr(llm.renderer.tokenizer, "chat_template", None)
    traits = {
        "engine": "vllm",
        "weights": _weights(model.model, model.revision, config.load_config),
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


def _weights(model: str, revision: str | None, loading: Any) -> str:
    """From samples of the files, so that a copy in another place is the same model, and a fine-tune is not."""
    if loading.load_format == "dummy":
        return "dummy"
    files = _weight_files(Path(model))
    if not files:
        with contextlib.suppress(OSError):
            cache = Path(loading.download_dir or constants.HF_HUB_CACHE, f"models--{model.replace('/', '--')}")
            name = cache / "refs" / (revision or "main")
            files = _weight_files(cache / "snapshots" / (name.read_text().strip() if name.exists() else name.name))
    return _digest(b"".join(map(_samples, files))) if files else f"{model}@{revision or 'main'}"


def _weight_files(path: Path) -> list[Path]:
    return [path] if path.is_file() else next(filter(None, (sorted(path.glob(p)) for p in _WEIGHT_FILES)), [])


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
