"""vLLM's own CUDA platform on a stand-in for NVML's library. It prints what vLLM and the sizing find, as JSON."""

import ctypes
import json
import os
import sys
import types

SUCCESS, INVALID_ARGUMENT, NOT_SUPPORTED = 0, 2, 3
CARD, FIRST_INSTANCE = 1, 100  # handles


def _number(handle):
    return ctypes.cast(handle, ctypes.c_void_p).value


def give_handle(out, number):
    ctypes.c_void_p.from_buffer(out._obj).value = number
    return SUCCESS


def give(out, value):
    out._obj.value = value
    return SUCCESS


class Library:
    """One card, with instances `MIG-0-N`. With no `total_bytes`, its memory is unified, as on a DGX Spark."""

    total_bytes = None

    def nvmlInitWithFlags(self, flags):
        return SUCCESS

    def nvmlShutdown(self):
        return SUCCESS

    def nvmlDeviceGetCount_v2(self, out):
        return give(out, 1)

    def nvmlDeviceGetHandleByIndex_v2(self, index, out):
        return INVALID_ARGUMENT if index.value else give_handle(out, CARD)

    def nvmlDeviceGetHandleByUUID(self, uuid, out):
        return give_handle(out, FIRST_INSTANCE + int(uuid.value.split(b"-")[2]))

    def nvmlDeviceGetIndex(self, handle, out):
        """An instance's index counts within its card."""
        return give(out, max(0, _number(handle) - FIRST_INSTANCE))

    def nvmlDeviceIsMigDeviceHandle(self, handle, out):
        return give(out, _number(handle) != CARD)

    def nvmlDeviceGetDeviceHandleFromMigDeviceHandle(self, handle, out):
        return give_handle(out, CARD)

    def nvmlDeviceGetCudaComputeCapability(self, handle, major, minor):
        return give(major, 9) or give(minor, 0)

    def nvmlDeviceGetMemoryInfo(self, handle, out):
        out._obj.total = self.total_bytes or 0
        return SUCCESS if self.total_bytes else NOT_SUPPORTED


def main():
    import psutil
    from vllm.third_party import pynvml

    library = pynvml.nvmlLib = Library()
    library.total_bytes = 80 * 2**30
    for kernels in ("vllm._C", "vllm._C_stable_libtorch"):  # A build for CPUs lacks them.
        sys.modules.setdefault(kernels, types.ModuleType(kernels))
    from vllm.platforms.cuda import NvmlCudaPlatform

    from promptmill.worker.engines.vllm.startup.memory import _gpu_bytes

    found = {"capability": list(NvmlCudaPlatform.get_device_capability()), "instance": _gpu_bytes(NvmlCudaPlatform)}
    os.environ["CUDA_VISIBLE_DEVICES"] = "0"
    for name, total in {"card": 2**37 + 2**36, "unified": None, "as RAM": psutil.virtual_memory().total}.items():
        library.total_bytes = total
        found[name] = _gpu_bytes(NvmlCudaPlatform)
    print(json.dumps(found))


if __name__ == "__main__":
    main()
