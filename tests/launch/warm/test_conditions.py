"""What must be the same for warm engines to be used. No process starts here."""

import os
from datetime import timedelta

import pytest

from promptmill import Pool, UsageError
from promptmill.launch.warm import keepers
from promptmill.launch.warm.conditions import conditions_of, devices_of
from promptmill.launch.warm.link import SOCKET_NAME
from promptmill.protocol import addresses
from promptmill.worker.supervision import quick_start
from promptmill.worker.supervision.settings import Settings
from tests.support import SIM


@pytest.fixture(autouse=True)
def two_gpus(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1")


def conditions(*words, model="m", **options):
    return conditions_of(Settings.of(model, {"gpus": "0"} | options, words))


def test_the_spelling_of_an_option_and_the_idle_time_make_no_difference():
    assert conditions("--max-model-len", "64", "--enforce-eager") == conditions(
        enforce_eager=True, max_model_len=64, keep_warm="1h"
    )


def test_any_option_and_the_gpus_do():
    others = [{"model": "n"}, {"max_num_seqs": 8}, {"gpus": "1"}, {"gpus": "0,1"}, {"workers": 2}, {"engine": "sim"}]
    others += [{"served_model_name": "n"}, {"shared_attention": False}, {"tensor_parallel_size": 1}]
    assert len({conditions(), *(conditions(**other) for other in others)}) == len(others) + 1


def test_so_do_the_engines_variables_and_the_installed_versions(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "kernels-1.0.dist-info").mkdir()
    first = conditions()
    monkeypatch.setenv("EDITOR", "another")
    assert conditions() == first
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    second = conditions()
    (tmp_path / "kernels-1.0.dist-info").rename(tmp_path / "kernels-1.1.dist-info")
    assert len({first, second, conditions()}) == 3


def test_packages_that_a_library_has_brought_along_do_not(monkeypatch, tmp_path):
    first = conditions()
    (tmp_path / "site-packages/setuptools/_vendor/wheel-1.0.dist-info").mkdir(parents=True)
    monkeypatch.syspath_prepend(tmp_path / "site-packages/setuptools/_vendor")
    assert conditions() == first


@pytest.mark.slow
def test_a_script_that_imports_vllm_has_the_conditions_of_one_that_does_not(shell):
    show = "print(conditions_of(Settings('m')))"
    imports = "from promptmill.launch.warm.conditions import Settings, conditions_of"
    printed = shell.python("-c", f"{imports}; {show}; from vllm import LLM; import setuptools; {show}").stdout.split()
    assert printed[0] == printed[-1]


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("engine.yaml", ["--config", "engine.yaml"]),
        ("parser.py", ["--tool-parser-plugin=parser.py"]),
        ("my_processors.py", ["--logits-processors", "my_processors:Ban"]),
        ("my_workers/extension.py", ["--worker-extension-cls", "my_workers.extension.Extension"]),
    ],
)
def test_so_does_an_edit_to_a_file_that_an_option_names(name, words, monkeypatch, tmp_path):
    (file := tmp_path / name).parent.mkdir(exist_ok=True)
    file.write_text("seed: 1")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    before = conditions(*words)
    assert conditions(*words) == before
    file.write_text("seed: 22")
    assert conditions(*words) != before


def test_the_same_relative_path_may_be_another_model(monkeypatch, tmp_path):
    found = set()
    for folder in (tmp_path / "a", tmp_path / "b"):
        (folder / "checkpoint").mkdir(parents=True)
        monkeypatch.chdir(folder)
        found.add(conditions(model="checkpoint"))
    assert len(found) == 2


def test_only_the_gpus_that_get_a_worker_are_needed():
    def devices(**options):
        return set(devices_of(Settings.of("m", options)))

    first, second = devices(gpus="0"), devices(gpus="1")
    assert first.isdisjoint(second) and devices(gpus="0,1") == first | second
    assert devices(gpus="0,1", workers=1) == first and not devices(workers=0)
    assert (first | devices()).isdisjoint(devices(gpus="0", engine="sim") | devices(base_url="http://127.0.0.1:1/v1"))


def test_engines_that_are_kept_are_compiled_also_for_a_small_job(monkeypatch, tmp_path):
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path))
    assert quick_start.suits(Settings("m", job_tokens=100), [["0"]])
    assert not quick_start.suits(Settings("m", job_tokens=100, keep_warm=60), [["0"]])


def test_a_folder_that_another_account_could_have_made_is_not_looked_into(shell):
    own, open_to_all, others = folders = [addresses.private_folder() for _ in range(3)]
    for folder in folders:
        (folder / SOCKET_NAME).touch()
    open_to_all.chmod(0o777)
    (shell.temporary / "promptmill-link").symlink_to(own)
    if os.getuid() == 0:
        os.chown(others, 12345, 12345)
    else:
        (others / SOCKET_NAME).unlink()
    assert keepers.sockets() == [own / SOCKET_NAME]
    assert keepers.list_engines() == []


@pytest.mark.parametrize(("given", "seconds"), [("15m", 900), ("0", 0), (2.5, 2.5), (timedelta(hours=1), 3600)])
def test_the_idle_time(given, seconds):
    assert Settings.of("m", {"keep_warm": given}).keep_warm == seconds


@pytest.mark.parametrize("given", ["15", "soon", "", -1, True, float("inf"), float("nan")])
def test_a_time_that_is_unclear_is_refused(given):
    with pytest.raises(UsageError, match=r"keep_warm: .* is not a time with its unit"):
        Pool("echo", engine="sim", keep_warm=given)


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["--broker", "ipc://none"], "--keep-warm is not an option for --broker"),
        (["--model", "m", "--base-url", "http://127.0.0.1:1/v1"], "engines on this machine alone"),
        ([*SIM, "--launcher", "ray"], "engines on this machine alone"),
    ],
)
def test_engines_that_are_not_the_commands_own_cannot_be_kept(shell, words, cause):
    assert cause in shell.call("run", "--prompt", "a", "--keep-warm", "1m", *words, status=2).stderr
