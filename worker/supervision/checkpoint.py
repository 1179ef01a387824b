"""A model's configuration and the size of its weights, from a folder or the Hub, without fetching the weights."""

import contextlib
import json
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

# In vLLM's order of preference. Only these count, since a repository may hold its weights in several forms.
_WEIGHTS = ("model.safetensors", "pytorch_model.bin")


class Checkpoint(NamedTuple):
    """What a model's files say."""

    config: dict[str, Any]
    size_bytes: int


def read_checkpoint(model: str, options: Mapping[str, Any]) -> Checkpoint | None:
    """None if it cannot be told. The engine then loads the model as it is, or says why it cannot."""
    # The Hub's errors have no common class, and differ between versions of its library.
    with contextlib.suppress(Exception):
        if Path(model).is_dir():
            return _in_folder(Path(model))
        if not os.environ.get("VLLM_USE_MODELSCOPE"):
            return _on_the_hub(model, options)
    return None


def _in_folder(folder: Path) -> Checkpoint | None:
    names = ("*.safetensors", "*.bin", "*.index.json")
    sizes = {file.name: file.stat().st_size for name in names for file in folder.glob(name)}
    return _of_files(sizes, folder.joinpath)


def _on_the_hub(model: str, options: Mapping[str, Any]) -> Checkpoint | None:
    import huggingface_hub as hub  # It comes with vLLM.

    revision, cache, token = (options.get(name) for name in ("revision", "download-dir", "hf-token"))
    cached = hub.try_to_load_from_cache(model, "config.json", cache_dir=cache, revision=revision)
    if isinstance(cached, str) and (found := _in_folder(Path(cached).parent)):
        return found
    files = hub.model_info(model, revision=revision, files_metadata=True, token=token, timeout=10).siblings
    return _of_files(
        {file.rfilename: file.size for file in files},
        lambda name: Path(hub.hf_hub_download(model, name, revision=revision, cache_dir=cache, token=token)),
    )


def _of_files(sizes: Mapping[str, int], fetch: Callable[[str], Path]) -> Checkpoint | None:
    for whole in _WEIGHTS:
        index = f"{whole}.index.json"
        names = set(json.loads(fetch(index).read_bytes())["weight_map"].values()) if index in sizes else {whole}
        if names <= sizes.keys():
            return Checkpoint(dict(json.loads(fetch("config.json").read_bytes())), sum(sizes[name] for name in names))
    return None
