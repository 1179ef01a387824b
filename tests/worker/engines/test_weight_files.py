"""Finding and comparing weight files, which needs no engine."""

import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy
import pytest
from huggingface_hub import hf_hub_download
from safetensors.numpy import save_file

from promptmill import PoolError
from promptmill.worker.engines.vllm import weight_files
from tests.support import MODEL, ROOT
from tests.worker.hub import MEMBER, Hub

COMMIT = "abc1" * 10
SHARDS = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"]


def checkpoint(folder, value=0):
    folder.mkdir(parents=True)
    for name in SHARDS:
        save_file({name: numpy.full(4, value)}, folder / name)
    return folder


def config(download_dir=None, token=None, *, is_tied=False):
    loading = SimpleNamespace(load_format="auto", download_dir=download_dir)
    hf_config = SimpleNamespace(tie_word_embeddings=is_tied, num_hidden_layers=2)
    model = SimpleNamespace(hf_token=token, hf_config=hf_config, hf_text_config=hf_config)
    return SimpleNamespace(load_config=loading, model_config=model)


def digest(model, revision=None, download_dir=None):
    return weight_files.old_digest(str(model), revision, config(download_dir))


@pytest.mark.parametrize("absent", SHARDS)
def test_a_checkpoint_that_is_still_being_saved_is_refused(tmp_path, absent):
    folder = checkpoint(tmp_path / "step-1")
    weight_files.check(str(folder), config(), {})
    (folder / absent).unlink()
    with pytest.raises(PoolError, match="not whole: it has 1 of 2 files"):
        weight_files.check(str(folder), config(), {})


def test_new_weights_are_fetched_with_the_engines_token_into_its_download_folder(shell):
    program = f"""
from promptmill.worker.engines.vllm import weight_files
from tests.worker.engines.test_weight_files import config
given = config("downloads", "{MEMBER}")
weight_files.check("lab/gated", given, {{}})
print(weight_files.folder_of("lab/gated", None, given, download=False))
"""
    with Hub(checkpoint(shell.folder / "served")).running(shell):
        shell.env["PYTHONPATH"] = f"{ROOT}:{ROOT / 'src'}"
        folder = shell.folder / shell.python("-c", program).stdout.strip()
    assert folder.is_relative_to(shell.folder / "downloads")
    assert sorted(file.name for file in folder.iterdir()) == SHARDS


def test_a_copy_has_the_same_digest_also_in_a_download_folder_and_a_fine_tune_has_another(tmp_path):
    original = checkpoint(tmp_path / "original")
    repository = tmp_path / "downloads/models--lab--model"
    shutil.copytree(original, repository / "snapshots" / COMMIT)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(COMMIT)
    for revision in (None, COMMIT):
        assert digest("lab/model", revision, str(repository.parent)) == digest(original)
    assert digest(checkpoint(tmp_path / "tuned", 1)) != digest(original)


@pytest.mark.vllm
def test_a_model_is_found_in_the_hubs_cache_though_only_some_of_its_files_are_there():
    folder = Path(hf_hub_download(MODEL, "model.safetensors")).parent
    assert digest(MODEL) == digest(MODEL, folder.name) == digest(folder)


@pytest.mark.parametrize("model", ["lab/absent", "s3://bucket/a/model"])
def test_weights_that_are_not_on_this_machine_are_known_by_their_name(tmp_path, model):
    assert digest(model, "v2", str(tmp_path)) == f"{model}@v2"
