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


WHOLE = {
    "model.embed_tokens.weight": 8,
    "model.layers.0.q.weight": 4,
    "model.layers.1.q.weight": 4,
    "model.layers.1.k.weight": 2,
    "model.layers.1.rotary_emb.inv_freq": 1,
    "model.layers.2.eh_proj.weight": 4,
    "mtp.fc.weight": 4,
    "lm_head.weight": 8,
}


def saved(folder, tensors, name="model.safetensors"):
    folder.mkdir(exist_ok=True)
    save_file({tensor: numpy.zeros(size) for tensor, size in tensors.items()}, folder / name)
    return folder


def check_against_whole(folder, *, is_tied=False):
    given = config(is_tied=is_tied)
    needed = weight_files.tensors_in(weight_files.files_in(saved(folder.parent / "whole", WHOLE), given), given)
    weight_files.check(str(folder), given, needed)


def without(*names):
    return {name: size for name, size in WHOLE.items() if name not in names}


@pytest.mark.parametrize("name", ["model.layers.1.k.weight", "model.embed_tokens.weight", "lm_head.weight"])
def test_a_checkpoint_that_lacks_a_tensor_is_refused_by_its_name(tmp_path, name):
    with pytest.raises(PoolError, match=f"lacks 1 of the model's 5 tensors, such as {name}"):
        check_against_whole(saved(tmp_path / "new", without(name)))


def test_tied_tensors_a_draft_head_and_computed_tables_may_be_left_out(tmp_path):
    check_against_whole(saved(tmp_path / "new", without(*list(WHOLE)[4:])), is_tied=True)


def test_tensors_may_be_renamed_and_fused_but_then_not_left_out(tmp_path):
    others = without("model.layers.1.q.weight", "model.layers.1.k.weight")
    check_against_whole(saved(tmp_path / "new", others | {"model.layers.1.qk.weight": 6}))
    with pytest.raises(PoolError, match="lacks 2"):
        check_against_whole(saved(tmp_path / "new", others | {"model.layers.1.query.weight": 4}))


def test_a_file_that_the_index_does_not_name_makes_up_for_nothing(tmp_path):
    folder = saved(saved(tmp_path / "new", WHOLE, "earlier.safetensors"), without("lm_head.weight"))
    (folder / "model.safetensors.index.json").write_text('{"weight_map": {"any": "model.safetensors"}}')
    with pytest.raises(PoolError, match="lacks 1"):
        check_against_whole(folder)


def test_a_file_that_is_cut_short_is_refused(tmp_path):
    file = saved(tmp_path / "new", WHOLE) / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-8])
    with pytest.raises(PoolError, match="is not whole"):
        check_against_whole(file.parent)


@pytest.mark.vllm
def test_the_tensors_of_a_pickled_checkpoint_are_counted_too(tmp_path):
    import torch

    (folder := tmp_path / "new").mkdir()
    torch.save(
        {name: torch.zeros(size) for name, size in without("lm_head.weight").items()}, folder / "pytorch_model.bin"
    )
    check_against_whole(folder, is_tied=True)
    with pytest.raises(PoolError, match="lacks 1"):
        check_against_whole(folder)
