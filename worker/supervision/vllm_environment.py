"""vLLM, from a process that does not import it: a worker's environment, its cache folder, and its options."""

import contextlib
import functools
import hashlib
import importlib.metadata
import importlib.util
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from promptmill.cpu_torch import torchvision_cannot_load
from promptmill.processes.child import findable

from .. import machine
from .gpus import selecting

_USUAL_NVCC = "/usr/local/cuda/bin/nvcc"


def environment(gpus: list[str], processes: int, scratch: Path) -> dict[str, str]:
    """The variables to set before torch is imported. Without `gpus`, so many `processes` divide the cores."""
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
        forced |= selecting(gpus)
        defaults |= _without_kernels_that_cannot_be_built()
    else:
        # Compiling takes minutes on a CPU, and without a C++ compiler it kills the engine.
        defaults["TORCH_COMPILE_DISABLE"] = "1"
        defaults["VLLM_CPU_OMP_THREADS_BIND"] = "nobind"
        defaults["OMP_NUM_THREADS"] = str(max(1, machine.usable_cores() // processes))
    has_mig = any(name.startswith("MIG-") for name in gpus)
    if site := "mig_site" if has_mig else "cpu_site" if torchvision_cannot_load() else None:
        paths = [str(Path(__file__).parents[1] / "engines" / "vllm" / site), os.environ.get("PYTHONPATH")]
        forced["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    return {name: value for name, value in defaults.items() if name not in os.environ} | forced


def cache_file(folder: str, *key: object) -> Path:
    """A file for `key` and this version of vLLM. It is in vLLM's cache folder, so that it goes when that is emptied."""
    root = os.environ.get("VLLM_CACHE_ROOT", Path(os.environ.get("XDG_CACHE_HOME", "~/.cache"), "vllm"))
    digest = hashlib.sha256(json.dumps([machine.vllm_builds(), *key], sort_keys=True, default=str).encode())
    return Path(root, folder, digest.hexdigest()[:32]).expanduser()


@functools.cache
def options_with_values() -> list[str] | None:
    """The options that vLLM's parser wants a value for, or None if vLLM cannot be imported on this machine.

    The import takes many seconds, so it happens in a process of its own, and once for each version of vLLM.
    """
    file, names = cache_file("promptmill_options"), None
    with contextlib.suppress(OSError, ValueError):
        return list(json.loads(file.read_text()))
    # If only the cache cannot be written, the names are still returned.
    with contextlib.suppress(OSError, subprocess.CalledProcessError), tempfile.TemporaryDirectory() as scratch:
        command = [sys.executable, "-P", "-m", "promptmill.worker.engines.vllm.startup.print_options_taking_values"]
        env = findable(os.environ | environment([], 1, Path(scratch)))
        printed = subprocess.check_output(command, env=env, stdin=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        names = json.loads(printed.splitlines()[-1])  # vLLM logs to standard output too.
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(json.dumps(names))
    return names


def _without_kernels_that_cannot_be_built() -> dict[str, str]:
    """Turns off the libraries that vLLM compiles at their first use. It checks for `nvcc` only in later versions."""
    home = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH")
    nvcc = shutil.which(f"{home}/bin/nvcc") if home else shutil.which("nvcc") or shutil.which(_USUAL_NVCC)
    can_run = {
        # Of FlashInfer's two packages of kernels, `flashinfer-cubin` lacks the sampler.
        "VLLM_USE_FLASHINFER_SAMPLER": (nvcc and shutil.which("ninja"))
        or importlib.util.find_spec("flashinfer_jit_cache"),
        "VLLM_USE_DEEP_GEMM": nvcc or os.environ.get("DG_JIT_NVCC_COMPILER"),
    }
    return {name: "0" for name, can in can_run.items() if not can}
