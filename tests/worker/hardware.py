"""Stand-ins for NVIDIA's library and for the program `amd-smi`. They refuse what they were not taught."""

import ctypes
import functools
import json
import os
import shlex
from typing import NamedTuple

import pynvml

from promptmill.worker import machine
from promptmill.worker.supervision import gpus
from tests.worker.nvml import give, give_handle

H100_MIB, L4_MIB, MI300X_MIB = 81_559, 23_034, 196_592


class Card(NamedTuple):
    mib: int | None = H100_MIB  # None where the library cannot tell
    mode: int = pynvml.NVML_COMPUTEMODE_DEFAULT
    instances: int | None = None  # None is with MIG off
    capability: tuple[int, int] = (9, 0)


class Nvml:
    """A card's handle is 100 times its number from 1, and its MIG instances have the handles after that."""

    def __init__(self, cards):
        self._cards = cards

    def _at(self, handle):
        number, slot = divmod(ctypes.cast(handle, ctypes.c_void_p).value, 100)
        return self._cards[number - 1], number - 1, slot

    def nvmlInitWithFlags(self, flags):
        return pynvml.NVML_SUCCESS if self._cards else pynvml.NVML_ERROR_DRIVER_NOT_LOADED

    def nvmlShutdown(self):
        return pynvml.NVML_SUCCESS

    def nvmlDeviceGetCount_v2(self, out):
        return give(out, len(self._cards))

    def nvmlDeviceGetHandleByIndex_v2(self, index, out):
        return give_handle(out, 100 * (index.value + 1))

    def nvmlDeviceGetUUID(self, handle, out, size):
        _, index, slot = self._at(handle)
        out.value = (f"MIG-{index}-{slot - 1}" if slot else f"GPU-{index}f2c-77").encode()
        return pynvml.NVML_SUCCESS

    def nvmlDeviceGetMemoryInfo(self, handle, out):
        mib = self._at(handle)[0].mib
        out._obj.total = (mib or 0) * 2**20
        return pynvml.NVML_SUCCESS if mib else pynvml.NVML_ERROR_NOT_SUPPORTED

    def nvmlDeviceGetComputeMode(self, handle, out):
        return give(out, self._at(handle)[0].mode)

    def nvmlDeviceGetCudaComputeCapability(self, handle, major, minor):
        version = self._at(handle)[0].capability
        return give(major, version[0]) or give(minor, version[1])

    def nvmlDeviceGetMigMode(self, handle, current, pending):
        has_mig = self._at(handle)[0].instances is not None
        return give(current, pynvml.NVML_DEVICE_MIG_ENABLE) if has_mig else pynvml.NVML_ERROR_NOT_SUPPORTED

    def nvmlDeviceGetMaxMigDeviceCount(self, handle, out):
        return give(out, 7)

    def nvmlDeviceGetMigDeviceHandleByIndex(self, handle, slot, out):
        card, index, _ = self._at(handle)
        is_there = slot.value < card.instances
        return give_handle(out, 100 * (index + 1) + slot.value + 1) if is_there else pynvml.NVML_ERROR_NOT_FOUND


class Hardware:
    """A machine with many cores, a vLLM for GPUs, and only the programs that a test installs."""

    def __init__(self, folder, monkeypatch):
        self.folder, self._patch = folder, monkeypatch
        folder.mkdir()
        for name in [name for name in os.environ if name.startswith(("CUDA_", "HIP_", "ROCR_", "VLLM_USE_", "DG_"))]:
            monkeypatch.delenv(name)
        monkeypatch.setenv("PATH", str(folder))
        monkeypatch.setenv("ROCM_PATH", str(folder.parent / "rocm"))
        monkeypatch.setattr(machine, "usable_cores", lambda: 64)
        monkeypatch.setattr(machine, "available_ram", lambda: 2**40)
        self.vllm("vllm 0.32.0")
        self.nvidia()

    def vllm(self, build):
        self._patch.setattr(machine, "vllm_builds", lambda: [build])

    def nvidia(self, *cards):
        self._patch.setattr(pynvml, "nvmlLib", Nvml(cards))
        self._patch.setattr(pynvml, "_nvmlGetFunctionPointer_cache", {})
        self._patch.setattr(gpus, "_nvidia_gpus", functools.cache(gpus._nvidia_gpus.__wrapped__))

    def amd(self, *mibs, wrapped=True):
        cards = [{"gpu": n, "vram": {"type": "HBM", "size": {"value": m, "unit": "MB"}}} for n, m in enumerate(mibs)]
        printed = json.dumps({"gpu_data": cards} if wrapped else cards, indent=4)
        self.program("amd-smi", {"static --vram --json": printed})

    def program(self, name, answers):
        """It prints the answer for its arguments, and fails if there is none."""
        cases = "".join(f"{shlex.quote(words)}) echo {shlex.quote(text)};;\n" for words, text in answers.items())
        file = self.folder / name
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(f'#!/bin/sh\ncase "$*" in\n{cases}*) echo "It has failed."; exit 9;;\nesac\n')
        file.chmod(0o755)
        gpus._run_once.cache_clear()
