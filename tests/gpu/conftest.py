"""`pytest tests/gpu` runs these on a Hopper GPU that nothing else uses. Elsewhere they are skipped."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

from promptmill.worker.machine import vllm_is_for_cpu
from tests.support import ROOT


def has_hopper():
    query = ["nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader"]
    return bool(shutil.which(query[0])) and subprocess.run(query, capture_output=True).stdout.startswith(b"9.")


def pytest_collection_modifyitems(items):
    skip = pytest.mark.skipif(vllm_is_for_cpu() or not has_hopper(), reason="it needs a Hopper GPU, and vLLM for it")
    for item in items:
        if item.path.parent == Path(__file__).parent:
            item.add_marker(skip)
            item.add_marker(pytest.mark.timeout(600))


@pytest.fixture(scope="module", autouse=True)
def engines_find_the_extension(the_environment_is_put_back):
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
