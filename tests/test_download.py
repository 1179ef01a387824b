"""scripts/download, against a stand-in for a mirror of the Hub that lists only branches."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import ROOT
from tests.worker.hub import Hub

SCRIPT = ROOT / "scripts/download"
AS_VLLM_DOES = "from huggingface_hub import snapshot_download; print(snapshot_download('lab/open'))"
NEEDED = {"config.json": "{}", "merges.txt": "a b", "model.safetensors": "weights"}


@pytest.fixture
def python(tmp_path):
    """Runs Python behind the mirror, with a cache of its own."""
    (folder := tmp_path / "model").mkdir()
    for name, text in (NEEDED | {"model.onnx": "the same weights"}).items():
        (folder / name).write_text(text)
    with Hub(folder).running() as mirror:
        mirror.lists_commits = False
        env = {name: value for name, value in os.environ.items() if not name.startswith(("HF_", "HUGGING"))}
        env |= {"HF_ENDPOINT": mirror.url, "HF_HOME": str(tmp_path / "cache")}
        yield lambda *words: subprocess.run([sys.executable, *words], env=env, capture_output=True, text=True)


def test_vllms_way_of_downloading_finds_the_whole_model_afterwards(python):
    assert "404 Not Found" in python("-c", AS_VLLM_DOES).stderr
    done = python(SCRIPT, "lab/open")
    assert done.returncode == 0, done.stderr
    snapshot = Path(python("-c", AS_VLLM_DOES).stdout.strip())
    assert {file.name: file.read_text() for file in snapshot.iterdir()} == NEEDED


@pytest.mark.parametrize("model", ["lab/missing", "lab/gated"])
def test_a_model_that_is_refused_is_named(model, python):
    done = python(SCRIPT, model)
    assert done.returncode == 1
    assert f"Could not download {model}: 401" in done.stderr and "Traceback" not in done.stderr
