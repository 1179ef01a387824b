"""What must be the same for one command to use the engines that another has started, and what they occupy."""

import hashlib
import importlib.util
import json
import os
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from promptmill.worker.engines.file_digests import FileState
from promptmill.worker.engines.model_files import ModelFiles
from promptmill.worker.supervision.config_file import options_in_file
from promptmill.worker.supervision.gpus import identity_of
from promptmill.worker.supervision.settings import JOB_HINTS, Settings

# The variables that an engine or its libraries read, by how their names begin.
_VARIABLES = (
    *("VLLM_", "CUDA_", "HIP_", "ROCR_", "NCCL_", "TORCH_", "PYTORCH_", "TRITON_", "FLASHINFER_", "OMP_"),
    *("HF_", "TRANSFORMERS_", "XDG_CACHE_HOME", "PYTHONPATH", "LD_PRELOAD", "SLURM_JOB_ID"),
)
# Importing vLLM sets these, so they would tell a script from a command, and every engine has them anyway.
_SET_BY_VLLM = ("PYTORCH_NVML_BASED_CUDA_CHECK", "TRITON_CACHE_AUTOTUNING")
_NAMES_CODE = re.compile(r"logits-processors|.*-cls")  # The values of these options are classes, by their modules.
_INSIDE_A_PACKAGE = re.compile(r"/(site|dist)-packages/.")
_OUR_CODE = ("promptmill.worker", "promptmill.protocol")  # In a checkout it changes without a new version.


def conditions_of(settings: Settings) -> str:
    """A digest of the options, the files that they name, the GPUs, the installed versions and the environment.

    The model's own files are left to the keeper, since they may have to be downloaded first.
    """
    options = _options(settings)
    ours = settings.as_dict() | dict.fromkeys(("engine_options", "gpus", "keep_warm", *JOB_HINTS))
    named = [_state_of(Path(text)) for text in _texts([settings.model, options])]
    classes = _texts([value for name, value in options.items() if _NAMES_CODE.fullmatch(name)])
    modules = [re.split("[.:]", name)[0] for text in classes for name in text.split()]
    code = [_state_of(file) for module in (*modules, *_OUR_CODE) for file in _source_files(module)]
    environment = {name: os.environ[name] for name in os.environ.keys() - _SET_BY_VLLM if name.startswith(_VARIABLES)}
    # A number is text on a command line, and a number in Python.
    as_text = {name: value if isinstance(value, dict) else str(value) for name, value in options.items()}
    facts = [ours, as_text, list(filter(None, named)), code, settings.gpu_groups(), _versions(), environment]
    return hashlib.sha256(json.dumps(facts, sort_keys=True, default=str).encode()).hexdigest()


def model_files(settings: Settings) -> ModelFiles:
    """As they are now."""
    return ModelFiles(settings.model, _options(settings), settings.engine)


def devices_of(settings: Settings) -> list[str]:
    """The GPUs that these engines take. With none they take the CPU and its memory."""
    groups = settings.gpu_groups()[: None if settings.workers == "auto" else settings.workers]
    names = [identity_of(name) for group in groups for name in group] or ["cpu"]
    # A simulated engine only pretends to use a device, and one behind an API uses none.
    return [f"{settings.engine} {name}" for name in names] if groups else []


def _options(settings: Settings) -> dict[str, Any]:
    return options_in_file(settings.engine_options) | settings.engine_options.by_name()


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str | os.PathLike):
        yield os.fspath(value)
    elif isinstance(value, dict | list | tuple):
        for each in [value[name] for name in sorted(value, key=str)] if isinstance(value, dict) else value:
            yield from _texts(each)


def _state_of(path: Path) -> FileState | str | None:
    """None if it is no path. The same relative path may lead elsewhere, and a file may have been edited."""
    with suppress(OSError, ValueError):
        real = path.resolve(strict=True)
        return FileState.of(real) if real.is_file() else str(real)
    return None


def _source_files(name: str) -> list[Path]:
    """Those of a module or a package, unless it is installed and so counts by its version."""
    with suppress(ImportError, ValueError):
        module = importlib.util.find_spec(name)
        folders = module and module.submodule_search_locations
        if module and "site-packages" not in (module.origin or ""):
            in_package = sorted(file for folder in folders or () for file in Path(folder).rglob("*.py"))
            return in_package or [Path(module.origin or "")]
    return []


def _versions() -> list[str]:
    """Each package's folder of metadata has its version in its name, which is far quicker than reading them all."""
    # Importing setuptools or Ray puts the packages that they bring along on the path. Those count by their owner.
    folders = [Path(entry) for entry in sys.path if not _INSIDE_A_PACKAGE.search(entry)]
    installed = {each.name for folder in folders for each in folder.glob("*.dist-info")}
    return [sys.prefix, sys.version, *sorted(installed)]
