"""An engine's values for the fields of the fingerprint, in a form that is the same on every machine."""

import concurrent.futures
import hashlib
import json
from pathlib import Path
from typing import Any, NamedTuple

from promptmill.errors import PoolError
from promptmill.fingerprint import JOIN, REUSE, UNSET, select

from ..file_digests import digest_of_text
from ..lasting_thread import on_a_lasting_thread
from ..model_files import ModelFiles, find_folder
from . import weight_files
from .options import Options
from .versions import commit_of, load_chat_template

_MAY_NAME_A_FOLDER = ("tokenizer", "hf-config-path")


class Fingerprint(NamedTuple):
    """The fields of `EngineInfo` that say which model an engine has."""

    fields: dict[str, str]
    old_fields: dict[str, str]
    files_changed_at: float


class Fingerprinter:
    """Make one before the engine starts, so that the model's files are hashed while it loads."""

    def __init__(self, options: Options) -> None:
        self._options, self._model = options, options.by_name["model"]
        self._files_before = ModelFiles(self._model, options.by_name)
        self._hashing = on_a_lasting_thread(self._files_before.digests)

    def finish(self, llm: Any) -> Fingerprint:
        """Call this once the engine has loaded, and has thus downloaded whatever was missing."""
        concurrent.futures.wait([self._hashing])
        model = llm.model_config
        given = self._options.by_name | {"revision": commit_of(model.revision)}
        if given.get("tokenizer") or given.get("tokenizer-revision"):
            given["tokenizer-revision"] = commit_of(model.tokenizer_revision)
        files = ModelFiles(self._model, given)
        digests = {"weights": f"{self._model}@{model.revision or 'main'}"} | files.digests()
        # vLLM may load another model than the one that was named, such as the one that a speculator was trained for.
        loaded = ModelFiles(model.model, given)
        if loaded.weights != files.weights:
            digests["loaded-files"] = digest_of_text(repr(loaded.digests()))
        if ModelFiles(self._model, given).local_states != self._files_before.local_states:
            raise PoolError(f"the files of {self._model} changed while it was loading. Start again once they are saved")
        fields = _fields(llm, self._options, digests)
        return Fingerprint(fields, _old_fields(llm, self._options), max(files.changed_at, loaded.changed_at))


def _fields(llm: Any, options: Options, digests: dict[str, str]) -> dict[str, str]:
    """Every field that the workers of one model must agree on, or that an answer's fingerprint covers."""
    config, model = llm.vllm_config, llm.model_config
    template = load_chat_template(options.chat_template) or getattr(llm.renderer.tokenizer, "chat_template", None)
    # Where vLLM works a value out, that counts, so `--dtype auto` is the same as the type that it stands for.
    resolved = {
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
        # A folder may have another path on each machine, and the digests of its files stand for it.
        **dict.fromkeys(_folders(options)),
    }
    given = options.by_name | resolved | digests
    values = select(JOIN, given) | select(REUSE, given) | {"engine": "vllm"}
    return {name: _as_text(value or UNSET) for name, value in values.items()}


def _old_fields(llm: Any, options: Options) -> dict[str, str]:
    """The fields that release 0.2 worked out in another way, as it would have."""
    model = llm.model_config
    fields = {"weights": weight_files.old_digest(model.model, model.revision, llm.vllm_config)}
    folder = find_folder(model.model, model.revision)
    if folder and (folder / "config.json").is_file() and not Path(model.model).is_file():
        fields["model-config"] = _digest((folder / "config.json").read_bytes())
    for name, path in _folders(options).items():
        fields[name] = _digest(b"".join(file.read_bytes() for file in sorted(path.glob("*.json"))))
    return fields


def _folders(options: Options) -> dict[str, Path]:
    paths = {name: Path(options.by_name[name]) for name in _MAY_NAME_A_FOLDER if options.by_name.get(name)}
    return {name: path for name, path in paths.items() if path.is_dir()}


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:12]


def _as_text(value: object) -> str:
    text = value if isinstance(value, str) else json.dumps(value, sort_keys=True, default=str)
    return text if len(text) < 200 else _digest(text.encode())
