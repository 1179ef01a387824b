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


def folder_of(model: str, revision: str | None, *, download: bool) -> Path:
    if Path(model).is_dir():
        return Path(model)
    if model.startswith(("/", ".")):
        raise PoolError(f"there is no folder {model}")
    wanted = ["*.json", "*.safetensors"]
    if download:
        return Path(huggingface_hub.snapshot_download(model, revision=revision, allow_patterns=wanted))
    return Path(huggingface_hub.hf_hub_download(model, "config.json", revision=revision, local_files_only=True)).parent


def check(model: str) -> None:
    """vLLM would load what there is of a checkpoint that is still being saved, and keep the rest of the old one."""
    if not (files := _files(folder_of(model, None, download=True))):
        raise PoolError(f"there are no weights in {model}")
    if (shard := _SHARD.fullmatch(files[0].name)) and len(files) < int(shard["count"]):
        raise PoolError(f"the checkpoint in {model} is not whole: it has {len(files)} of {int(shard['count'])} files")


def digest(model: str, revision: str | None, loading: Any) -> str:
    """From samples of the files, so that a copy in another place is the same model, and a fine-tune is not."""
    if loading.load_format == "dummy":
        return "dummy"
    files = _files(Path(model))
    if not files:
        with contextlib.suppress(OSError, ValueError):  # It raises ValueError for a name that is not a repository's.
            # With no file allowed, it finds the snapshot even if that has only the files that vLLM needs.
            where = {"revision": revision, "cache_dir": loading.download_dir, "allow_patterns": []}
            files = _files(Path(huggingface_hub.snapshot_download(model, local_files_only=True, **where)))
    if not files:
        return f"{model}@{revision or 'main'}"
    return sampled_digest(files)


def _files(path: Path) -> list[Path]:
    return [path] if path.is_file() else next(filter(None, (sorted(path.glob(p)) for p in _PATTERNS)), [])
