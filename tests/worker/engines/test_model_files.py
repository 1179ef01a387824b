"""A model is known by every byte that shapes its answers, and by nothing else."""

import json
import os
import random
import shutil

import pytest

from promptmill import Pool, PoolError
from promptmill.fingerprint import differences
from promptmill.worker.answer_fingerprints import AnswerFingerprints, RequestFacts
from promptmill.worker.engines import EngineInfo, file_digests
from promptmill.worker.engines.adapter_files import adapter_version
from promptmill.worker.engines.file_digests import digest_of_file
from promptmill.worker.engines.model_files import ModelFiles
from promptmill.worker.engines.sampled_digest import sampled_digest
from tests.support import wait_until
from tests.worker.engines.identities import identity_of

FILES = {
    "model-00001-of-00002.safetensors": "the checkpoint",
    "tensors/model-00002-of-00002.safetensors": "the checkpoint",
    "2_Dense/model.safetensors": "the checkpoint",
    "tokenizer.json": "the tokenizer",
    "tokenizer_config.json": "the tokenizer",
    "special_tokens_map.json": "the tokenizer",
    "merges.txt": "the tokenizer",
    "spiece.model": "the tokenizer",
    "chat_template.jinja": "the chat template",
    "additional_chat_templates/tools.jinja": "the chat template",
    "config.json": "the model's configuration",
    "1_Pooling/config.json": "the model's configuration",
    "generation_config.json": "the generation config",
    "preprocessor_config.json": "the processor's configuration",
}


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
    return path


def flip_a_byte(path, place=0):
    """It keeps the file's size, its inode and its time of modification."""
    before = path.stat()
    with path.open("r+b") as file:
        file.seek(place)
        byte = file.read(1)
        file.seek(place)
        file.write(bytes([byte[0] ^ 1]))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def digests(model, **options):
    return ModelFiles(str(model), {name.replace("_", "-"): value for name, value in options.items()}).digests()


@pytest.fixture
def model(tmp_path):
    for name in FILES:
        write(tmp_path / "model" / name, name.encode())
    index = {"weight_map": {"a": "model-00001-of-00002.safetensors", "b": "tensors/model-00002-of-00002.safetensors"}}
    write(tmp_path / "model/model.safetensors.index.json", json.dumps(index).encode())
    return tmp_path / "model"


@pytest.fixture
def large_file(tmp_path, monkeypatch):
    """It is remembered, and has several pieces that each take several reads."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(file_digests, "_PIECE_BYTES", 2**19)
    monkeypatch.setattr(file_digests, "_READ_BYTES", 200_000)
    return write(tmp_path / "model.safetensors", random.Random(0).randbytes(3 * 2**19 + 5))


@pytest.mark.parametrize("name", FILES)
def test_a_change_to_one_byte_of_any_file_is_named(model, name):
    before = digests(model)
    flip_a_byte(model / name)
    assert differences(before, digests(model)) == [f"{FILES[name]} has changed"]


def test_a_copy_is_the_same_model_whatever_else_a_trainer_keeps_beside_it(model, tmp_path):
    copy = shutil.copytree(model, tmp_path / "copy", copy_function=shutil.copy)
    for name in ("README.md", "trainer_state.json", "optimizer.pt", "training_args.bin", "checkpoint-5/config.json"):
        write(copy / name, b"unread")
    assert digests(copy) == digests(model)


def test_a_model_in_the_hubs_cache_is_the_same_as_its_copy_and_has_no_time(model, tmp_path):
    repository = tmp_path / "downloads/models--lab--model"
    shutil.copytree(model, repository / "snapshots" / ("abc1" * 10))
    write(repository / "refs/main", b"abc1" * 10)
    files = ModelFiles("lab/model", {"download-dir": str(repository.parent)})
    assert (files.digests()["weights"], files.changed_at) == (digests(model)["weights"], 0)


def test_the_files_that_options_name_take_the_place_of_the_models_own(model, tmp_path):
    other = shutil.copytree(model, tmp_path / "other")
    options = {"tokenizer": str(other), "hf_config_path": str(other), "generation_config": str(other)}
    before = digests(model, **options)
    assert before == digests(model)
    for name in ("tokenizer.json", "config.json", "generation_config.json"):
        flip_a_byte(model / name)
        assert digests(model, **options) == before
    for name in ("tokenizer.json", "config.json", "generation_config.json"):
        flip_a_byte(other / name)
    assert len(differences(before, digests(model, **options))) == 3


def test_a_template_that_is_given_counts_by_its_text(model, tmp_path):
    file = write(tmp_path / "mine.jinja", b"{{ messages }}")
    assert digests(model, chat_template=str(file)) == digests(model, chat_template="{{ messages }}") != digests(model)


def test_the_models_own_code_counts_where_it_is_run(model):
    before = digests(model, trust_remote_code=True)
    write(model / "modeling_mine.py", b"pass")
    assert digests(model) == before != digests(model, trust_remote_code=True)


@pytest.mark.parametrize("place", [5000, 200_000, 2**19 - 1, 2**19, 3 * 2**19 + 4])
def test_every_byte_of_a_large_file_counts_also_where_the_old_digest_never_looked(large_file, place):
    before, sampled = digest_of_file(large_file), sampled_digest([large_file])
    flip_a_byte(large_file, place)
    assert digest_of_file(large_file) != before
    assert sampled_digest([large_file]) == sampled or place != 5000


def test_a_large_file_is_read_once_on_a_machine(large_file, monkeypatch):
    digest = digest_of_file(large_file)
    file_digests._remembered.cache_clear()
    monkeypatch.setattr(file_digests, "_hashed", None)
    assert digest_of_file(large_file) == digest


def test_a_home_that_cannot_be_written_only_costs_time(large_file, monkeypatch):
    digest = digest_of_file(large_file)
    file_digests._remembered.cache_clear()
    monkeypatch.setenv("XDG_CACHE_HOME", str(large_file))
    assert digest_of_file(large_file) == digest


def test_a_pool_says_what_its_files_say_and_follows_new_weights_and_adapters(model, tmp_path):
    adapter = write(tmp_path / "adapter/adapter_model.safetensors", bytes(2**20))
    os.utime(adapter, (0, 2**32))
    with Pool(str(model), engine="sim", step_ms=0, dtype="half") as pool:
        first, with_adapter = identity_of(pool), identity_of(pool, adapter.parent)
        assert digests(model).items() <= first.parts.items()
        assert differences(first.parts, first.parts | {"dtype": "unset"}) == ["--dtype was half and is now auto"]
        assert first.files_changed_at == pytest.approx(
            (model / "model.safetensors.index.json").stat().st_mtime, abs=0.1
        )
        assert with_adapter.files_changed_at == 2**32

        flip_a_byte(adapter, 5000)
        retrained = identity_of(pool, adapter.parent)
        assert differences(with_adapter.parts, retrained.parts) == ["the adapter has changed"]
        assert retrained.old_fingerprints == with_adapter.old_fingerprints
        assert not set(retrained.fingerprints) & set(with_adapter.fingerprints)

        pool.reload_weights(write(tmp_path / "new/model.safetensors", b"new").parent, "v2")
        assert differences(first.parts, identity_of(pool).parts) == ["the checkpoint has changed"]
        pool.reload_weights(model, "v1")
        assert identity_of(pool).fingerprints == first.fingerprints


def test_an_answer_is_not_reused_if_its_adapter_was_written_while_it_ran(tmp_path):
    file = write(tmp_path / "adapter_model.safetensors", b"epoch 1")
    lora = ("a", str(tmp_path))
    fingerprints = AnswerFingerprints(EngineInfo(100, 1, 1, False, {}, fingerprint={"weights": "w"}))
    early, late = {"lora": adapter_version(*lora)}, {"lora": adapter_version(*lora)}
    fingerprints.add_to(early, RequestFacts(lora, False, False), pool_has_adapters=False)
    file.write_bytes(b"epoch 2")
    fingerprints.add_to(late, RequestFacts(lora, False, False), pool_has_adapters=False)
    assert late["made_by"].endswith("|changed") and not early["made_by"].endswith("|changed")


def test_workers_that_one_call_may_have_changed_stay_alike():
    with Pool("echo", engine="sim", workers=2, step_ms=0) as pool:
        wait_until(lambda: len(pool.status()["workers"]) == 2)
        before = identity_of(pool)
        with pytest.raises(PoolError, match="has no method"):
            pool.collective_rpc("update_weights")
        replies = pool._background.run(pool._async._ask("identity", None, {"lora": None}))
    assert len(replies) == 2
    assert replies[0]["fingerprints"] == replies[1]["fingerprints"] != before.fingerprints
