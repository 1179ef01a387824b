"""Each way to install gives the whole package. Nothing is downloaded: the dependencies are this environment's."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from promptmill import UsageError
from promptmill.gateway.dashboard import STATIC
from tests.support import MODEL, ROOT, SIM, read_rows

UV = [Path(sys.executable).with_name("uv"), "--quiet", "--no-cache"]
OFFLINE = ["--no-index", "--no-build-isolation", "--python", sys.executable]
HEAVY = {"torch", "vllm", "transformers", "ray", "fastapi", "uvicorn", "pyarrow", "fsspec"}


def built(kind, source, folder):
    subprocess.run([*UV, "build", f"--{kind}", source, "--out-dir", folder, *OFFLINE], check=True)
    return next(folder.glob("promptmill-*"))


def repository(folder):
    """Of its own, since the checkout may be shallow, or an export with no history."""
    for name in ("src", "broker", "client", "worker"):
        shutil.copytree(ROOT / name, folder / name, symlinks=True)
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    git = ["git", "-C", folder, "-c", "user.name=test", "-c", "user.email=test@example.org"]
    for words in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "--no-verify", "-m", "All"]):
        subprocess.run([*git, *words], check=True, capture_output=True)
    return folder


@pytest.mark.parametrize("way", ["wheel", "sdist", "git"])
def test_an_installed_copy_runs_a_file_outside_the_checkout(shell, way):
    if way == "git":
        package = f"git+{repository(shell.folder / 'repository').as_uri()}"
    else:
        source = built("sdist", ROOT, shell.folder / "sdist") if way == "sdist" else ROOT
        package = built("wheel", source, shell.folder / "wheel")
    site = shell.folder / "site"
    subprocess.run([*UV, "pip", "install", "--no-deps", "--target", site, package, *OFFLINE], check=True)
    shell.env["PYTHONPATH"] = str(site)
    assert shell.python("-c", "import promptmill; print(promptmill.__file__)").stdout.startswith(str(site))
    assert read_rows(shell.run("run", "--prompt", "a b", *SIM).stdout)[0]["text"] == "a b"
    assert all((site / "promptmill/gateway/dashboard/static" / file.name).exists() for file in STATIC.iterdir())


def test_the_help_loads_no_engine_server_or_parquet_library(shell):
    timings = shell.python("-X", "importtime", "-m", "promptmill", "--help").stderr
    loaded = {line.rpartition("|")[2].strip() for line in timings.splitlines()}
    assert "click" in loaded and loaded & HEAVY == set()


def test_a_commands_first_message_makes_no_lock_between_processes(shell):
    """That takes long enough for a SIGTERM to arrive in the middle, which tqdm turns into a traceback."""
    timings = shell.python("-X", "importtime", "-m", "promptmill", "run", "absent.jsonl", *SIM, status=2).stderr
    assert "Error: " in timings and "multiprocessing.synchronize" not in timings


def test_what_needs_a_package_that_is_missing_names_it(shell, pool, monkeypatch):
    harness = (
        "import runpy, sys; sys.modules['vllm'] = None; runpy.run_module('promptmill.lm_eval', run_name='__main__')"
    )
    said = shell.python("-c", harness, status=1).stderr
    assert "Install lm-eval, and" in said
    monkeypatch.setitem(sys.modules, "pandas", None)
    with pytest.raises(UsageError, match="to_pandas needs pandas"):
        pool.map("{prompt}", ["a"]).to_pandas()


@pytest.mark.vllm
@pytest.mark.slow
def test_a_tokenizer_loads_beside_a_torchvision_that_was_built_for_another_torch(shell):
    for name, version in {"torch": "2.13.0+cpu", "torchvision": "0.28.0"}.items():
        (info := shell.folder / f"{name}-{version}.dist-info").mkdir()
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")
    (shell.folder / "torchvision.py").write_text("raise RuntimeError('operator torchvision::nms does not exist')")
    program = f"""
from promptmill.client.controls import _load_tokenizer
tokenizer = _load_tokenizer({{"tokenizer": "{MODEL}", "tokenizer_revision": None}}, False)
print(tokenizer.tokenize("Paris"))
"""
    assert shell.python("-c", program).stdout == "['Paris']\n"
