"""An engine's values for the fields of the fingerprint, in a form that is the same on every machine."""

import hashlib
import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from promptmill.fingerprint import JOIN, REUSE, select

from . import weight_files
from .options import Options
from .versions import load_chat_template


def fingerprint_of(llm: Any, options: Options) -> dict[str, str]:
    """Every field that the workers of one model must agree on, or that a stamp on an answer covers."""
    config, model = llm.vllm_config, llm.model_config
    template = load_chat_template(options.chat_template) or getattr(llm.renderer.tokenizer, "chat_template", None)
    # Where vLLM works a value out, that counts, so `--dtype auto` is the same as the type that it stands for.
    resolved = {
        "weights": weight_files.digest(model.model, model.revision, config),
        "model-config": _config_digest(model),
        "dtype": str(model.dtype).removeprefix("torch."),
        "quantization": model.quantization,
        "kv-cache-dtype": config.cache_config.cache_dtype,
        "max-model-len": model.max_model_len,
        "runner": model.runner_type,
        "convert": model.convert_type,
        "pooler-config": model.pooler_config,
        "chat-template": template and _digest(json.dumps(template, sort_keys=True).encode()),
        "generation-config": model.get_diff_sampling_param(),
        "reasoning-parser": config.structured_outputs_config.reasoning_parser,
        "enable-lora": config.lora_config is not None,
        # A folder may have another path on each machine.
        **{
            name: _digest(b"".join(file.read_bytes() for file in sorted(Path(path).glob("*.json"))))
            for name in ("tokenizer", "hf-config-path")
            if (path := options.by_name.get(name)) and Path(path).is_dir()
        },
    }
    given = options.by_name | resolved
    values = select(JOIN, given) | select(REUSE, given) | {"engine": "vllm"}
    return {name: _as_text(value or "unset") for name, value in values.items()}


def _config_digest(model: Any) -> str | None:
    """The same weights answer otherwise under another config.json, and dummy weights are told apart only by it."""
    with suppress(OSError, ValueError):
        return _digest(weight_files.config_file(model.model, model.revision).read_bytes())
    return None


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:12]


def _as_text(value: object) -> str:
    text = value if isinstance(value, str) else json.dumps(value, sort_keys=True, default=str)
    return text if len(text) < 200 else _digest(text.encode())
