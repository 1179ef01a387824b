"""These tests run the official vLLM's own code for an H100, on a CPU: `.venv/newest/bin/pytest tests/newest`.

In any other environment, `tests/worker/engines/test_versions.py` starts them there.
"""

import sys
from pathlib import Path
from unittest import mock

import pytest

from benchmarks.gpu import shapes
from tests.newest import h100

if Path(sys.prefix).name == "newest":
    h100.stand_in()
else:
    collect_ignore_glob = ["test_*.py"]


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    """A folder for each kind of model, with its real shapes and no weights."""
    return {kind: shapes.write(tmp_path_factory.mktemp(kind), config) for kind, config in shapes.MODELS.items()}


@pytest.fixture
def compiled(monkeypatch):
    """The names of the kernels that Triton compiles for an H100 from now on. It launches none."""
    import triton
    from triton.backends.compiler import GPUTarget

    driver = mock.Mock(**{"get_current_target.return_value": GPUTarget("cuda", 90, 32)})
    monkeypatch.setattr(triton.runtime.driver, "_active", driver)
    run, names = triton.JITFunction.run, []
    monkeypatch.setattr(triton.JITFunction, "run", lambda *args, **kwargs: run(*args, **kwargs | {"warmup": True}))
    monkeypatch.setattr(triton.knobs.runtime, "jit_post_compile_hook", lambda fn, **_: names.append(fn.name))
    return names
