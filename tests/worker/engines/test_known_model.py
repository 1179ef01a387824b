"""What one real engine says of its model, while the files under it change."""

import shutil

import pytest
from huggingface_hub import snapshot_download

from promptmill import Client, LoRARequest, Pool, PoolError, SamplingParams
from promptmill.fingerprint import differences
from promptmill.worker.engines.model_files import ModelFiles
from tests.support import EXACT, MODEL
from tests.worker.engines.identities import identity_of
from tests.worker.engines.models import random_adapter

pytestmark = [pytest.mark.vllm, pytest.mark.slow, pytest.mark.timeout(900)]

GREEDY = SamplingParams(temperature=0, max_tokens=4, ignore_eos=True)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    snapshot = snapshot_download(MODEL, allow_patterns=["*.json", "*.txt", "*.safetensors"])
    return shutil.copytree(snapshot, tmp_path_factory.mktemp("known") / "model")


@pytest.fixture(scope="module")
def real(model):
    with Pool(str(model), enable_lora=True, **EXACT) as pool:
        yield pool


def checkpoint(model, folder, change):
    from safetensors.torch import load_file, save_file

    tensors = load_file(model / "model.safetensors")
    change(tensors)
    save_file(tensors, folder / "model.safetensors")
    return folder


def text(pool, **options):
    return pool.generate("The capital of France is", GREEDY, **options)[0].outputs[0].text


def test_the_engine_reports_what_the_files_say_of_the_folder_and_of_the_hubs_copy(real, model):
    identity = identity_of(real)
    assert ModelFiles(str(model), {}).digests() == ModelFiles(MODEL, {}).digests()
    assert ModelFiles(MODEL, {}).digests().items() <= identity.parts.items()
    assert (identity.parts["dtype"], identity.parts["loaded-files"]) == ("float32", "unset")
    assert identity.files_changed_at == pytest.approx(max(file.stat().st_mtime for file in model.glob("*.[js]*")))


def test_it_knows_what_release_0_2_called_the_model_and_its_adapter(real, tmp_path):
    old = "2363d6a7589f|4ebbee0688fd"  # These digests were given by that release itself.
    assert identity_of(real).old_fingerprints == [old, f"{old}|1024"]
    assert identity_of(real, random_adapter(tmp_path, seed=1)).old_fingerprints[0] == f"{old}|99f0c2e8b9e1"


def test_an_adapter_that_was_trained_again_in_place_gives_no_kept_answer(real, tmp_path):
    lora = LoRARequest("a", 1, random_adapter(tmp_path / "adapter", seed=1))

    def with_cache():
        with Client(real.address, cache=tmp_path / "cache") as client:
            return text(client, lora_request=lora)

    before, first = identity_of(real, lora.lora_path), with_cache()
    random_adapter(tmp_path / "adapter", seed=2)
    assert differences(before.parts, identity_of(real, lora.lora_path).parts) == ["the adapter has changed"]
    assert with_cache() == text(real, lora_request=lora) != first


def test_a_checkpoint_that_lacks_a_tensor_is_refused(real, model, tmp_path):
    before, name = identity_of(real), "model.layers.7.self_attn.v_proj.weight"
    with pytest.raises(PoolError, match=f"nothing was changed.*lacks 1 of the model's 272 tensors, such as {name}"):
        real.reload_weights(checkpoint(model, tmp_path, lambda tensors: tensors.pop(name)), "partial")
    assert identity_of(real) == before


def test_reloaded_weights_are_known_as_at_a_start(real, model, tmp_path):
    before = identity_of(real)
    real.reload_weights(checkpoint(model, tmp_path, lambda tensors: tensors["model.norm.weight"].mul_(2)), "v2")
    after = identity_of(real)
    assert differences(before.parts, after.parts) == ["the checkpoint has changed"]
    assert after.parts["weights"] == ModelFiles(str(tmp_path), {}).digests()["weights"]
    real.reload_weights(model, "v1")
    assert identity_of(real).fingerprints == before.fingerprints
