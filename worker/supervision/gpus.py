"""This machine's GPUs, from NVIDIA's NVML or from `amd-smi`. Asking torch would start CUDA in this process."""

import functools
import json
import os
import shutil
import subprocess
from collections.abc import Callable
from typing import Any, NamedTuple

import pynvml

from .. import machine

MAX_SIDE_WORKERS = 2
_CORES_AN_ENGINE = 2
_RAM_AN_ENGINE = 5 * 2**30
_PATIENCE_S = 60.0
_MIB = 2**20
_MOST_RESERVED_RAM = 4 * 2**30  # An AMD GPU that reports no more is part of the processor, and uses the machine's RAM.


class Gpu(NamedTuple):
    """A card, or a MIG instance."""

    name: str  # as CUDA_VISIBLE_DEVICES takes it
    uuid: str = ""
    total_bytes: int | None = None  # None for a MIG instance, and where the memory is the machine's RAM
    suits_side_workers: bool = False
    compute_capability: float | None = None


def restricting_variable() -> str | None:
    """The variable by which the user or a cluster manager has said which GPUs to use, if there is one."""
    if os.environ.get("HIP_VISIBLE_DEVICES") and _are_amds():
        return "HIP_VISIBLE_DEVICES"
    return "CUDA_VISIBLE_DEVICES" if "CUDA_VISIBLE_DEVICES" in os.environ else None


def visible_gpus() -> list[str]:
    """Their names, as CUDA_VISIBLE_DEVICES takes them."""
    if variable := restricting_variable():
        return _listed_in(variable)
    return [gpu.name for gpu in _installed()]


def selecting(names: list[str]) -> dict[str, str]:
    """The variables that give a process these GPUs. On ROCm, vLLM refuses to start if the two differ."""
    variables = ["CUDA_VISIBLE_DEVICES", *(["HIP_VISIBLE_DEVICES"] if _are_amds() else [])]
    return dict.fromkeys(variables, ",".join(names))


def identity_of(name: str) -> str:
    """The same text for one GPU, whether it is named by its number or by its UUID."""
    return _named(name).uuid or name


def smallest_memory(names: list[str]) -> int | None:
    """The bytes that the smallest of these GPUs has, or None if that is not known for each of them."""
    sizes = [_named(name).total_bytes or 0 for name in names]
    return min(sizes, default=0) or None


def compute_capability() -> float | None:
    """The lowest of the machine's NVIDIA cards, or None if it has none."""
    return min(filter(None, (gpu.compute_capability for gpu in _nvidia_gpus())), default=None)


def side_workers_allowed(groups: list[list[str]]) -> int:
    """How many side workers each GPU may have, as far as the machine goes. The model has its own say."""
    if len(groups[0]) != 1 or groups[0][0].startswith("MIG"):
        return 0
    if _are_amds() or not all(gpu.suits_side_workers for gpu in _installed()):
        return 0
    engines = min(machine.usable_cores() // _CORES_AN_ENGINE, machine.available_ram() // _RAM_AN_ENGINE)
    return max(0, min(MAX_SIDE_WORKERS, engines // len(groups) - 1))


def _named(name: str) -> Gpu:
    """CUDA also takes the first characters of a UUID."""
    is_uuid = name.startswith("GPU-")
    return next((gpu for gpu in _installed() if gpu.name == name or (is_uuid and gpu.uuid.startswith(name))), Gpu(name))


def _listed_in(variable: str) -> list[str]:
    names = [name.strip() for name in os.environ[variable].split(",") if name.strip()]
    return names[: names.index("-1")] if "-1" in names else names


def _installed() -> list[Gpu]:
    return _amd_gpus() if _are_amds() else _nvidia_gpus()


def _are_amds() -> bool:
    """A machine with both makes uses the one that its vLLM was built for."""
    if any("rocm" in build for build in machine.vllm_builds()):
        return True
    return not _nvidia_gpus() and bool(os.environ.get("HIP_VISIBLE_DEVICES") or _amd_gpus())


@functools.cache
def _nvidia_gpus() -> list[Gpu]:
    """There are none without a driver. Asking can take seconds on a machine with many GPUs."""
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:
        return []
    try:
        handles = {
            index: _asked(pynvml.nvmlDeviceGetHandleByIndex, index)
            for index in range(_asked(pynvml.nvmlDeviceGetCount) or 0)
        }
        cards = {index: card for index, card in handles.items() if card}
        divided = [index for index, card in cards.items() if _has_mig(card)]
        whole = [_whole_card(index, card) for index, card in cards.items() if index not in divided]
        if not divided:
            return whole
        # Beside a card with MIG, CUDA does not number the cards as this library does.
        instances = [instance for index in divided for instance in _mig_instances(cards[index])]
        return [gpu._replace(name=gpu.uuid) for gpu in whole] + instances
    finally:
        pynvml.nvmlShutdown()


def _has_mig(card: Any) -> bool:
    current, _pending = _asked(pynvml.nvmlDeviceGetMigMode, card) or (None, None)
    return bool(current == pynvml.NVML_DEVICE_MIG_ENABLE)


def _whole_card(index: int, card: Any) -> Gpu:
    memory = _asked(pynvml.nvmlDeviceGetMemoryInfo, card)
    total = memory.total if memory and not machine.is_all_the_ram(memory.total) else None
    may_be_shared = _asked(pynvml.nvmlDeviceGetComputeMode, card) == pynvml.NVML_COMPUTEMODE_DEFAULT
    uuid = _asked(pynvml.nvmlDeviceGetUUID, card) or ""
    return Gpu(str(index), uuid, total, bool(total) and may_be_shared, _capability_of(card))


def _mig_instances(card: Any) -> list[Gpu]:
    slots = range(_asked(pynvml.nvmlDeviceGetMaxMigDeviceCount, card) or 0)
    instances = filter(None, (_asked(pynvml.nvmlDeviceGetMigDeviceHandleByIndex, card, slot) for slot in slots))
    uuids = filter(None, (_asked(pynvml.nvmlDeviceGetUUID, instance) for instance in instances))
    return [Gpu(uuid, uuid, compute_capability=_capability_of(card)) for uuid in uuids]


def _capability_of(card: Any) -> float | None:
    version = _asked(pynvml.nvmlDeviceGetCudaComputeCapability, card)
    return float(f"{version[0]}.{version[1]}") if version else None


def _asked(question: Callable[..., Any], *arguments: Any) -> Any:
    """None where the card has no such thing, or this user may not know it."""
    try:
        return question(*arguments)
    except pynvml.NVMLError:
        return None


def _amd_gpus() -> list[Gpu]:
    try:
        printed = json.loads(_output_of("amd-smi", "static", "--vram", "--json"))
        cards = printed["gpu_data"] if isinstance(printed, dict) else printed  # Older versions print the bare list.
        sizes = {str(card["gpu"]): _amd_memory(card.get("vram")) for card in cards}
    except (ValueError, LookupError, TypeError):
        sizes = {}
    if "ROCR_VISIBLE_DEVICES" in os.environ:
        # This hides the others from HIP, which then numbers from 0 those that are left.
        left = _listed_in("ROCR_VISIBLE_DEVICES")
        return [Gpu(str(number), total_bytes=sizes.get(name)) for number, name in enumerate(left)]
    # A desktop's processor often has a GPU too, which is of no use beside a card.
    return [Gpu(name, total_bytes=size) for name, size in sizes.items() if size or not any(sizes.values())]


def _amd_memory(vram: object) -> int | None:
    match vram:
        case {"size": {"value": int(mib), "unit": "MB"}} if mib * _MIB > _MOST_RESERVED_RAM:
            return mib * _MIB
    return None


def _output_of(tool: str, *arguments: str) -> str:
    """What it prints, or nothing if it is absent or fails. ROCm does not always put its tools on the PATH."""
    rocm = os.environ.get("ROCM_PATH", "/opt/rocm")
    path = shutil.which(tool) or shutil.which(tool, path=f"{rocm}/bin")
    return _run_once(path, *arguments) if path else ""


@functools.cache
def _run_once(*command: str) -> str:
    """The tool can take seconds on a machine with many GPUs."""
    try:
        done = subprocess.run(command, capture_output=True, text=True, stdin=subprocess.DEVNULL, timeout=_PATIENCE_S)
    except (OSError, subprocess.TimeoutExpired):
        return ""
    return done.stdout if done.returncode == 0 else ""
