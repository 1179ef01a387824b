"""A checkpoint's files: where they are, and which tensors they have."""

import contextlib
import math
import re
from pathlib import Path
from typing import Any

import huggingface_hub
from safetensors import SafetensorError, safe_open

from promptmill.errors import PoolError

from ..layer_kinds import names_draft_head
from ..model_files import find_weights, named_by_index
from ..sampled_digest import sampled_digest

Tensors = dict[str, int]  # how many values each one has, by its name

_SHARD = re.compile(r".+-\d+-of-(?P<count>\d+)\.\w+")
_OLD_PATTERNS = ("model*.safetensors", "*.safetensors", "pytorch_model*.bin", "*.gguf", "*.pt", "*.bin")
_TIED_HEAD = re.compile(r"(^|\.)(lm_head|embed_out)\.weight$")
_DRAFT_HEAD = re.compile(r"(^|\.)(mtp\w*|nextn\w*)\.")
_LAYER = re.compile(r"^model\.(?:language_model\.)?layers\.(\d+)\.")
# Old versions of transformers saved these tables, which nothing trains and vLLM works out for itself.
_COMPUTED = re.compile(r"(\.inv_freq|\.(cos|sin)_cached|\.position_ids|\.attn\.bias|\.attention\.bias|\.masked_bias)$")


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


def files_in(folder: Path, config: Any) -> list[Path]:
    """The files of the weights in this folder, in the format that the engine of `config` loads."""
    return find_weights(str(folder), {"load-format": config.load_config.load_format})


def check(model: str, config: Any, needed: Tensors) -> None:
    """vLLM would load what there is of a checkpoint, and keep the rest of the old one.

    `needed` are the tensors of the checkpoint that the engine started with.
    """
    files = files_in(folder_of(model, None, config, download=True), config)
    if not files:
        raise PoolError(f"there are no weights in {model}")
    shards = [shard for file in _loaded_of(files, config) if (shard := _SHARD.fullmatch(file.name))]
    if shards and len(shards) < int(shards[0]["count"]):
        count = int(shards[0]["count"])
        raise PoolError(f"the checkpoint in {model} is not whole: it has {len(shards)} of {count} files")
    present = tensors_in(files, config)
    missing = sorted(needed.keys() - present.keys())
    # Trainers rename tensors, and fuse them, in ways that vLLM follows. As many values are then there all the same.
    renamed_values = sum(present[name] for name in present.keys() - needed.keys())
    if missing and renamed_values != sum(needed[name] for name in missing):
        raise PoolError(
            f"the checkpoint in {model} lacks {len(missing):,} of the model's {len(needed):,} tensors, "
            f"such as {', '.join(missing[:3])}. Save the whole model"
        )


def tensors_in(files: list[Path], config: Any) -> Tensors:
    """Without those that a whole checkpoint may leave out. Only the files' headers are read."""
    tensors: Tensors = {}
    for file in _loaded_of(files, config):
        tensors |= _read_tensors(file)
    return {name: values for name, values in tensors.items() if not _may_be_left_out(name, config.model_config)}


def has_draft_head(config: Any) -> bool:
    """Whether the engine's checkpoint has the tensors of one. Only a model that names one is downloaded to see."""
    model = config.model_config
    if not names_draft_head(lambda name: getattr(model.hf_text_config, name, None)):
        return False
    if config.load_config.load_format == "dummy":
        return True
    return holds_draft_head(folder_of(model.model, model.revision, config, download=True), config)


def holds_draft_head(folder: Path, config: Any) -> bool:
    """Whether the checkpoint in this folder has tensors of a draft head."""
    names = (name for file in _loaded_of(files_in(folder, config), config) for name in _read_tensors(file))
    return any(_is_of_draft_head(name, config.model_config) for name in names)


def _loaded_of(files: list[Path], config: Any) -> list[Path]:
    """A folder may have the weights twice: also in Mistral's format, or from an earlier save that no index names."""
    mistrals = [file for file in files if file.name.startswith("consolidated")]
    if mistrals and config.load_config.load_format in ("auto", "mistral"):
        return mistrals
    others = [file for file in files if file not in mistrals]
    return sorted(named_by_index(file for file in others if file.name.endswith(".index.json"))) or others


def _read_tensors(file: Path) -> Tensors:
    if file.suffix == ".safetensors":
        try:
            with safe_open(file, "numpy") as opened:
                return {name: math.prod(opened.get_slice(name).get_shape()) for name in opened.keys()}  # noqa: SIM118
        except SafetensorError as error:
            raise PoolError(f"{file} is not whole: {error}") from None
    if file.suffix in (".bin", ".pt"):
        import torch

        saved = torch.load(file, map_location="meta", weights_only=True)
        return {name: tensor.numel() for name, tensor in saved.items() if isinstance(tensor, torch.Tensor)}
    return {}


def _may_be_left_out(name: str, model_config: Any) -> bool:
    if _TIED_HEAD.search(name):
        configs = model_config.hf_config, model_config.hf_text_config
        return any(getattr(each, "tie_word_embeddings", False) for each in configs)
    return _is_of_draft_head(name, model_config) or bool(_COMPUTED.search(name))


def _is_of_draft_head(name: str, model_config: Any) -> bool:
    """Some models keep their draft head as one more layer."""
    layer, layers = _LAYER.match(name), getattr(model_config.hf_text_config, "num_hidden_layers", math.inf)
    return bool(_DRAFT_HEAD.search(name)) or (layer is not None and int(layer[1]) >= layers)


def old_digest(model: str, revision: str | None, config: Any) -> str:
    """The digest that release 0.2 gave these weights."""
    if config.load_config.load_format == "dummy":
        return "dummy"
    files = [Path(model)] if Path(model).is_file() else []
    # The Hub's library raises ValueError for a name that is not a repository's.
    with contextlib.suppress(OSError, ValueError, PoolError):
        for pattern in _OLD_PATTERNS:
            files = files or sorted(folder_of(model, revision, config, download=False).glob(pattern))
    return sampled_digest(files) if files else f"{model}@{revision or 'main'}"
