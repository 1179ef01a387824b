"""A stand-in for the driver of an H100, on which vLLM's own CUDA platform makes its choices. It runs no kernel."""

import os
import sys
import types
from unittest import mock

from tests.worker import nvml

MEMORY_BYTES = 81_559 * 2**20
SMS = 132
_KERNELS = (
    "_C_stable_libtorch",
    "_moe_C_stable_libtorch",
    "vllm_flash_attn._vllm_fa2_C",
    "vllm_flash_attn._vllm_fa3_C",
)


class Library(nvml.Library):
    total_bytes = MEMORY_BYTES

    def nvmlDeviceGetName(self, handle, out, size):
        out.value = b"NVIDIA H100 80GB HBM3"
        return nvml.SUCCESS


def stand_in():
    """Call it before anything has asked vLLM for its platform."""
    os.environ.pop("CUDA_VISIBLE_DEVICES", None)
    for name in _KERNELS:  # They need the real driver.
        sys.modules[f"vllm.{name}"] = types.ModuleType(name)
    import torch
    from vllm.third_party import pynvml

    for question in ("cutlass_scaled_mm_supports_fp8", "cutlass_scaled_mm_supports_block_fp8"):
        setattr(torch.ops._C, question, lambda capability: True)
    pynvml.nvmlLib = Library()
    # vLLM puts up with a Triton that finds no driver only while the GPUs are hidden.
    with mock.patch.dict(os.environ, CUDA_VISIBLE_DEVICES=""):
        import vllm.triton_utils  # noqa: F401
    from vllm.model_executor.models import registry
    from vllm.platforms import current_platform

    assert current_platform.is_cuda()
    type(current_platform).num_compute_units = classmethod(lambda cls, device_id=0: SMS)
    # vLLM would inspect each model's class in a new process, which has no stand-in.
    registry._run_in_subprocess = lambda inspect: inspect()
