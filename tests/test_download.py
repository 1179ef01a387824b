"""scripts/download, against a stand-in for a mirror of the Hub that lists only branches."""

from pathlib import Path

import pytest

from tests.support import ROOT
from tests.worker.hub import Hub

SCRIPT = ROOT / "scripts/download"
AS_VLLM_DOES = """
from huggingface_hub import snapshot_download
try:
    print(snapshot_download("lab/open"))
except OSError as error:
    raise SystemExit(error)
"""
NEEDED = {"config.json": "{}", "merges.txt": "a b", "model.safetensors": "weights"}


@pytest.fixture(autouse=True)
def mirror(shell):
    (folder := shell.folder / "model").mkdir()
    for name, text in (NEEDED | {"model.onnx": "the same weights"}).items():
        (folder / name).write_text(text)
    with Hub(folder).running(shell) as hub:
        hub.lists_commits = False
        yield


def test_vllms_way_of_downloading_finds_the_whole_model_afterwards(shell):
    assert "404 Not Found" in shell.python("-c", AS_VLLM_DOES, status=1).stderr
    shell.python(SCRIPT, "lab/open")
    snapshot = Path(shell.python("-c", AS_VLLM_DOES).stdout.strip())
    assert {file.name: file.read_text() for file in snapshot.iterdir()} == NEEDED


@pytest.mark.parametrize("model", ["lab/missing", "lab/gated"])
def test_a_model_that_is_refused_is_named(model, shell):
    assert f"Could not download {model}: 401" in shell.python(SCRIPT, model, status=1).stderr
