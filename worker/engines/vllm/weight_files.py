"""A model's weight files: where they are, whether they are all there, and a digest that tells models apart."""

import contextlib
import re
from pathlib import Path
from typing import Any

import huggingface_hub

from promptmill.errors import PoolError

from ..sampled_digest import sampled_digest

_PATTERNS = ("model*.safetensors", "*.safetensors", "pytorch_model*.bin", "*.gguf", "*.pt", "*.bin")
_SHARD = re.compile(r".+-\d+-of-(?P<count>\d+)\.\w+")


def folder_of(model: str, revision: str | None, config: Any, *, download: bool) -> Path:
    """A model on the Hub is looked for as the engine of `config` looks for its own: in its folder, with its token."""
    if Path(model).is_dir():
        return Path(model)
    if model.startswith(("/", ".")):
        raise PoolError(f"there is no folder {model}")
    where = {"revision": revision, "cache_dir": config.load_config.download_dir, "token": config.model_config.hf_token}
    # With no file allowed, it finds the snapshot even if that has only the files that vLLM needs.
    wanted = ["*.json", "*.safetensors"] if download else []
    return Path(huggingface_hub.snapshot_download(model, allow_patterns=wanted, local_files_only=not download, **where))


def config_file(model: str, revision: str | None) -> Path:
    """vLLM keeps this in the Hub's usual cache, also where the weights have a download folder of their own."""
    if Path(model).is_dir():
        return Path(model, "config.json")
    return Path(huggingface_hub.hf_hub_download(model, "config.json", revision=revision, local_files_only=True))


def check(model: str, config: Any) -> None:
    """vLLM would load what there is of a checkpoint that is still being saved, and keep the rest of the old one."""
    if not (files := _files(folder_of(model, None, config, download=True))):
        raise PoolError(f"there are no weights in {model}")
    if (shard := _SHARD.fullmatch(files[0].name)) and len(files) < int(shard["count"]):
        raise PoolError(f"the checkpoint in {model} is not whole: it has {len(files)} of {int(shard['count'])} files")


def digest(model: str, revision: str | None, config: Any) -> str:
    """From samples of the files, so that a copy in another place is the same model, and a fine-tune is not."""
    if config.load_config.load_format == "dummy":
        return "dummy"
    files = _files(Path(model))
    if not files:
        # The Hub's library raises ValueError for a name that is not a repository's.
        with contextlib.suppress(OSError, ValueError, PoolError):
            files = _files(folder_of(model, revision, config, download=False))
    if not files:
        return f"{model}@{revision or 'main'}"
    return sampled_digest(files)


def _files(path: Path) -> list[Path]:
    return [path] if path.is_file() else next(filter(None, (sorted(path.glob(p)) for p in _PATTERNS)), [])
