"""The environment of a vLLM worker's process. It must be set before torch is imported."""

import importlib.metadata
import os
import tempfile
from pathlib import Path

from .. import machine
from .settings import Settings


def environment(settings: Settings, gpus: list[str], sharers: int, scratch: Path) -> dict[str, str]:
    defaults = {
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_HOST_IP": "127.0.0.1",  # an engine never spans machines
        "VLLM_RPC_BASE_PATH": str(scratch),  # its ipc paths must be short, and are then removed with ours
        "TORCHINDUCTOR_CACHE_DIR": f"{tempfile.gettempdir()}/torchinductor_{os.getuid()}",  # it must outlast TMPDIR
        "VLLM_LOGGING_COLOR": "0",
        "VLLM_MAX_STOP_STRINGS": "1024",  # its default of 4 is OpenAI's, and would fail every row of a job
        "RAYON_NUM_THREADS": str(min(4, machine.usable_cores())),  # the tokenizer's
    }
    forced = {
        "PYTHONUNBUFFERED": "1",
        "TMPDIR": str(scratch),  # vLLM leaves a file there at each start
        "VLLM_API_KEY": "",  # with one, vLLM would refuse our own OpenAI bodies
    }
    if gpus:
        forced["CUDA_VISIBLE_DEVICES"] = ",".join(gpus)
    else:
        processes = sharers * settings.tensor_parallel_size * settings.pipeline_parallel_size
        # Compiling takes minutes on a CPU, and without a C++ compiler it kills the engine.
        defaults["TORCH_COMPILE_DISABLE"] = "1"
        defaults["VLLM_CPU_OMP_THREADS_BIND"] = "nobind"
        defaults["OMP_NUM_THREADS"] = str(max(1, machine.usable_cores() // processes))
    if _torchvision_cannot_load():
        paths = [str(Path(__file__).parents[1] / "engines" / "vllm" / "cpu_site"), os.environ.get("PYTHONPATH")]
        forced["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    return {name: value for name, value in defaults.items() if name not in os.environ} | forced


def _torchvision_cannot_load() -> bool:
    """pip may pair a CPU build of torch with PyPI's torchvision, which is built for CUDA."""
    try:
        torch, torchvision = map(importlib.metadata.version, ("torch", "torchvision"))
    except importlib.metadata.PackageNotFoundError:
        return False
    return torch.endswith("+cpu") and not torchvision.endswith("+cpu")
