"""From the arguments of `vllm.LLM`, which may be vLLM's own objects, to those of `Pool`."""

import dataclasses
import math
from collections.abc import Mapping
from contextlib import suppress
from enum import Enum
from typing import Any

from promptmill.errors import UsageError
from promptmill.worker.supervision.gpus import visible_gpus

_SIZES = ("tensor_parallel_size", "pipeline_parallel_size", "data_parallel_size")
_ONLY_IN_ENGINE_ARGS = "_api_process_count"


def pool_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """As in vLLM, it takes only the GPUs that its parallel sizes need, unless it is told otherwise."""
    if _ONLY_IN_ENGINE_ARGS in options:
        options = _without_defaults(options)
    plain = {name: _plain(name, value) for name, value in options.items() if value is not None}
    if isinstance(plain.get("compilation_config"), int):
        plain["compilation_config"] = {"mode": plain["compilation_config"]}
    sizes = [plain.get(name, 1) for name in _SIZES]
    is_told = plain.keys() & {"gpus", "workers", "launcher", "nnodes", "config", "tp"}
    if not is_told and all(isinstance(size, int) for size in sizes) and (gpus := visible_gpus()):
        plain["gpus"] = gpus[: math.prod(sizes)]
    return plain


def _without_defaults(options: Mapping[str, Any]) -> dict[str, Any]:
    """vLLM's examples pass every field of an `EngineArgs`. A default among them must not count as the user's choice."""
    from vllm import EngineArgs

    blank = EngineArgs()
    return _changed(_changed(options, vars(blank)), dataclasses.asdict(blank))


def _changed(values: Mapping[str, Any], defaults: Mapping[str, Any]) -> dict[str, Any]:
    changed = {name: value for name, value in values.items() if name not in defaults or value != defaults[name]}
    nested = [name for name in changed if isinstance(changed[name], dict) and isinstance(defaults.get(name), dict)]
    return changed | {name: _changed(changed[name], defaults[name]) for name in nested}


def _plain(name: str, value: Any) -> Any:
    """Options go to other processes, so each becomes the text or the dict that vLLM takes in its place."""
    if isinstance(value, Enum):
        return value.value if isinstance(value, int | str) else value.name
    if isinstance(value, type):
        return _import_path(name, value)
    if dataclasses.is_dataclass(value):
        return _plain(name, _fields_that_were_set(value))
    if isinstance(value, Mapping):
        return {key: _plain(name, each) for key, each in value.items()}
    if isinstance(value, list | tuple | set):
        return [_plain(name, each) for each in (sorted(value) if isinstance(value, set) else value)]
    if type(value).__module__ == "torch" and type(value).__name__ == "dtype":
        return str(value).removeprefix("torch.")
    return value


def _import_path(name: str, kind: type) -> str:
    if kind.__module__ == "__main__" or "<locals>" in kind.__qualname__:
        raise UsageError(f"{name}: the workers import {kind.__name__} by name, so define it in a module of its own")
    return f"{kind.__module__}{':' if name == 'logits_processors' else '.'}{kind.__qualname__}"


def _fields_that_were_set(config: Any) -> dict[str, Any]:
    """A config fills in some fields as it is made, so it is compared with a blank one where it has one."""
    blank = None
    with suppress(TypeError, ValueError):
        blank = type(config)()
    fields = [field for field in dataclasses.fields(config) if field.init]
    defaults = {field.name: getattr(blank, field.name, field.default) for field in fields}
    return {name: getattr(config, name) for name, default in defaults.items() if getattr(config, name) != default}
