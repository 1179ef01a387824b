"""What `vllm.LLM` itself gives, from a process of its own."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import cloudpickle

_MAIN = """
import pickle, sys
from vllm import LLM
with open(sys.argv[1], "rb") as file:
    model, options, work = pickle.load(file)
result = work(LLM(model, kv_cache_memory_bytes=2**29, **options))
with open(sys.argv[1], "wb") as file:
    pickle.dump(result, file)
"""
ENV = {"TORCH_COMPILE_DISABLE": "1", "VLLM_ENABLE_V1_MULTIPROCESSING": "0", "VLLM_CPU_OMP_THREADS_BIND": "nobind"}


def with_llm(model, options, work):
    """`work(llm)`, which must return plain data."""
    module = sys.modules[work.__module__]
    cloudpickle.register_pickle_by_value(module)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "work")
        path.write_bytes(cloudpickle.dumps((model, options, work)))
        env = os.environ | ENV | {"TMPDIR": folder}  # vLLM leaves files there
        done = subprocess.run([sys.executable, "-c", _MAIN, path], env=env, capture_output=True, text=True)
        assert done.returncode == 0, (done.stdout + done.stderr)[-5000:]
        return cloudpickle.loads(path.read_bytes())
