"""The files that shape a model's answers, and their digests. This needs no engine, so a run can use it too."""

import json
import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from promptmill.fingerprint import UNSET

from .file_digests import FileState, digest_of_file, digest_of_text

# A trainer keeps other files in the same folder, and the Hub's cache has only those that something has asked for.
# So these are the names that vLLM and its libraries read. A numbered folder is a layer of a sentence transformer.
_TOKENIZER = (
    *("tokenizer*", "tokenization_*.py", "special_tokens_map.json", "added_tokens.json"),
    *("vocab.*", "merges.txt", "bpe.codes", "*.model", "*.spm", "*.tiktoken", "tekken*.json"),
)
_CHAT_TEMPLATE = ("chat_template.*", "additional_chat_templates/*")
_CONFIG = (
    *("config.json", "params.json", "*quant*_config.json"),
    *("modules.json", "sentence_*config.json", "config_sentence_transformers.json", "[0-9]_*/config.json"),
)
_PROCESSOR = ("*processor_config.json",)
_GENERATION = ("generation_config.json",)
_TRAINERS_FILES = ("training_args", "optimizer", "scheduler", "scaler", "rng_state", "adapter_")


class KnownFiles(NamedTuple):
    """What is known of some weights, or of an adapter."""

    digest: str
    old_digest: str  # by which release 0.2 knew them
    changed_at: float


class ModelFiles:
    """A model's files as they are now, by the field of the fingerprint that stands for them.

    `options` are the engine's, by their names with dashes. Nothing is downloaded.
    """

    def __init__(self, model: str, options: Mapping[str, Any], engine: str = "vllm") -> None:
        if engine == "sim" and not os.path.isdir(model):  # noqa: PTH112, which unlike `Path.is_dir` takes any text
            model = ""  # The simulated engine takes any name, and looks for none on the Hub.
        revision = options.get("revision")
        own = find_folder(model, revision)

        def folder_named_by(option: str, its_revision: str | None) -> Path | None:
            return find_folder(str(options[option]), its_revision) if options.get(option) else own

        tokenizer = folder_named_by("tokenizer", options.get("tokenizer-revision") or revision)
        if options.get("tokenizer-revision") and not options.get("tokenizer"):
            tokenizer = find_folder(model, options["tokenizer-revision"])
        config = folder_named_by("hf-config-path", revision)
        names_no_folder = options.get("generation-config") in (None, "auto", "vllm")
        generation = config if names_no_folder else folder_named_by("generation-config", revision)
        code = _matching(find_folder(model, options.get("code-revision") or revision), ["*.py"])

        self._is_dummy = options.get("load-format") == "dummy"
        self.weights = [] if self._is_dummy else find_weights(model, options)
        self._others = {
            "tokenizer-files": _matching(tokenizer, _TOKENIZER),
            "chat-template-files": _matching(tokenizer, _CHAT_TEMPLATE) + _matching(own, _CHAT_TEMPLATE),
            "config-files": _matching(config, _CONFIG) + (code if options.get("trust-remote-code") else []),
            "generation-config-files": _matching(generation, _GENERATION),
            "processor-files": _matching(own, _PROCESSOR),
        }
        # A template that is given takes the place of the model's. It is the same one whether it is a file or a text.
        self._template: str | None = None
        if options.get("chat-template"):
            self._template = str(options["chat-template"])
            self._others["chat-template-files"] = []
            with suppress(OSError, ValueError):
                path = Path(self._template)
                self._template, self._others["chat-template-files"] = path.read_text(), [path]
        self.paths = [*self.weights, *(file for files in self._others.values() for file in files)]
        self.local_states = local_states(self.paths)

    @property
    def are_here(self) -> bool:
        """Whether this machine has the model."""
        return bool(self._others["config-files"] if self._is_dummy else self.weights)

    @property
    def changed_at(self) -> float:
        """When the newest of them was written."""
        return changed_at(self.paths)

    def digests(self) -> dict[str, str]:
        """This reads each file that has changed since it was last read. Weights that are not here are left out."""
        digests = {name: digest_of_files(files) if files else UNSET for name, files in self._others.items()}
        if self._template:
            digests["chat-template-files"] = digest_of_text(self._template)
        if self._is_dummy or self.weights:
            digests["weights"] = "dummy" if self._is_dummy else digest_of_files(self.weights)
        return digests


def find_folder(name: str, revision: str | None = None, cache_dir: str | None = None) -> Path | None:
    """The folder that `name` is or lies in, or else that of this repository in the Hub's cache."""
    if not name:
        return None
    # The Hub's library raises ValueError for a name that is not a repository's.
    with suppress(ImportError, OSError, ValueError):
        if Path(name).exists():
            return Path(name) if Path(name).is_dir() else Path(name).parent
        from huggingface_hub import snapshot_download

        # With no file allowed, it finds the snapshot even if that has only the files that vLLM needs.
        found = snapshot_download(
            name, revision=revision, cache_dir=cache_dir, allow_patterns=[], local_files_only=True
        )
        return Path(found)
    return None


def find_weights(model: str, options: Mapping[str, Any]) -> list[Path]:
    """The files of the first format that the model has, in vLLM's order of preference."""
    with suppress(OSError, ValueError):
        if Path(model).is_file():
            return [Path(model)]
    folder = find_folder(model, options.get("revision"), options.get("download-dir"))
    only_suffix = {"pt": "pt", "npcache": "bin"}.get(options.get("load-format", "auto"))
    for suffix in [only_suffix] if only_suffix else ["safetensors", "bin", "pt", "gguf"]:
        # An index says which of the files are loaded, and may name some in another folder.
        indexes = _matching(folder, [f"*.{suffix}.index.json"])
        found = {*_matching(folder, [f"*.{suffix}", f"[0-9]_*/*.{suffix}"]), *named_by_index(indexes)}
        if weights := [file for file in sorted(found) if not file.name.startswith(_TRAINERS_FILES)]:
            return [*weights, *indexes]
    return []


def digest_of_files(files: Sequence[Path]) -> str:
    """A file's name says what it is for. Only a checkpoint that is one file may have any name."""
    names = [file.name for file in files] if len(files) > 1 else []
    return digest_of_text(repr((names, [digest_of_file(file) for file in files])))


def local_states(files: Iterable[Path]) -> list[FileState]:
    """The states of those files that are not in the Hub's cache, where each revision has a folder of its own."""
    return [FileState.of(file) for file in files if not _is_from_the_hub(file)]


def changed_at(files: Iterable[Path]) -> float:
    """When the newest of the files was written. Those from the Hub do not count, since a download is no change."""
    return max((state.modified_ns / 1e9 for state in local_states(files)), default=0.0)


def _is_from_the_hub(file: Path) -> bool:
    return any(part.startswith("models--") for part in file.parts) and "snapshots" in file.parts


def _matching(folder: Path | None, patterns: Iterable[str]) -> list[Path]:
    found = {file for pattern in patterns for file in folder.glob(pattern)} if folder else set()
    return sorted(file for file in found if file.is_file() and not file.name.startswith("."))


def named_by_index(indexes: Iterable[Path]) -> set[Path]:
    """Those files of a checkpoint's index that are there."""
    named: set[Path] = set()
    for index in indexes:
        with suppress(ValueError, LookupError, TypeError, AttributeError):  # The engine says what is wrong with it.
            named |= {index.parent / name for name in json.loads(index.read_bytes())["weight_map"].values()}
    return {file for file in named if file.is_file()}
