"""The files of a LoRA adapter, which a trainer may write again while a pool uses them."""

import os
import re
from functools import lru_cache
from pathlib import Path

from promptmill.errors import RequestError

from .file_digests import FileState, digest_of_text
from .model_files import KnownFiles, changed_at, digest_of_files, find_folder
from .sampled_digest import sampled_digest

_HUB_NAME = re.compile(r"\w[\w.-]*/[\w.-]+")


def adapter_version(name: str, path: str) -> str:
    """Its name, with a mark that changes when its files do. Cached prefixes belong to one version."""
    try:
        states = [FileState.of(file) for file in _files_in(path)]
    except (OSError, ValueError):
        if not is_on_the_hub(path):
            raise RequestError(f"lora_request: there is no adapter folder {path}") from None
        states = []
    return f"{name}@{digest_of_text(repr((path, states)))[:12]}"


def is_on_the_hub(path: str) -> bool:
    """Whether it names a repository, and no folder."""
    return bool(_HUB_NAME.fullmatch(path)) and not os.path.isdir(path)  # noqa: PTH112, which takes any text


def adapter_files(path: str) -> list[Path]:
    """Those in this folder, or those that the Hub's cache has of this repository."""
    folder = find_folder(path)
    return [Path(file) for file in _files_in(str(folder))] if folder else []


@lru_cache(maxsize=8192)
def known_adapter(path: str, version: str) -> KnownFiles:
    """This reads the files only the first time for each version. An adapter with no files is known by its path."""
    files = adapter_files(path)
    if not files:
        return KnownFiles(path, path, 0.0)
    old_digest = path if is_on_the_hub(path) else sampled_digest(files)
    return KnownFiles(digest_of_files(files), old_digest, changed_at(files))


def _files_in(folder: str) -> list[str]:
    with os.scandir(folder) as entries:
        return sorted(entry.path for entry in entries if entry.name.startswith("adapter_") and entry.is_file())
