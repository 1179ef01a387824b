"""The other versions of vLLM: the oldest runs, the newest runs but for its kernels, and those between are read."""

import ast
import importlib.util
import shutil
import subprocess
import tomllib
from pathlib import Path

import pytest

from promptmill import PoolingParams, SamplingParams
from promptmill.worker.engines.vllm import versions
from promptmill.worker.engines.vllm.startup import load_phases
from tests.support import ROOT
from tests.worker.engines.vllm_source import Ours, Source, reliances

SOURCES, NEWEST = ROOT / ".venv/vllm-sources", ROOT / ".venv/newest"
READ = ["0.33.0", "0.34.0", "0.35.0", "0.36.0"]

# What has moved since the installed version, with the reason why we still work.
KNOWN = {
    "skip_special_tokens default": "parsers.py takes None for True",
    "CacheConfig.gpu_memory_utilization default": "versions.py resolves None",
    "Request.skip_reading_prefix_cache": "we read this name only on the parameters",
    ".log_stats": "versions.stop_token_statistics knows both names",
    "FullAttentionManager.kv_cache_spec": "we read this name only on an attention group",
    "OutputProcessor.num_cached_tokens": "we read this name only on an output",
    ".get_kv_cache_spec": "we use this name only on a Mamba layer, and only before 0.35",
    ".get_kv_cache_spec()": "we use this name only on a Mamba layer, and only before 0.35",
    "CompilationConfig.mode default": "we set this, or read what vLLM has made of it",
    "CompilationConfig.cudagraph_mode default": "we only set this",
    "PoolingIOProcessor.chat_template": "we use this name only on objects of our own",
    "PoolingIOProcessor.chat_template_content_format": "we use this name only among the options",
    "PoolingIOProcessor.template_kwargs": "we use this name only on objects of our own",
    "SpeculativeConfig.num_lookahead_tokens": "we read this name only on the scheduler",
    "SpeculativeConfig.vocab_size": "we read this name only on the runner's rows",
    "SpeculativeConfig.hf_config": "we read this name only on the model's configuration",
    "RejectionSampler._verify()": "we override this only from 0.36 on, where tests/newest runs it",
    "StructuredOutputsWorker.device": "we never read this name on that class",
    "KVCacheBlock.block_hash()": "the property has become an attribute, which reads the same",
}


@pytest.fixture(scope="module")
def installed():
    return Source(Path(importlib.util.find_spec("vllm").origin).parent.parent)


@pytest.fixture(scope="module")
def moved(installed):
    """What we rely on in the installed version, which the other tests run, and another source lacks."""
    ours = Ours()
    relied_on = reliances(installed, ours)

    def moved(source):
        found = reliances(source, ours)
        return {name for name, fact in relied_on.items() if found.get(name) != fact and not name.endswith((*KNOWN,))}

    return moved


@pytest.mark.slow
@pytest.mark.parametrize("version", READ)
def test_nothing_that_we_rely_on_has_moved(moved, version):
    assert moved(Source(SOURCES / version)) == set()


@pytest.mark.slow
def test_a_moved_name_argument_or_default_is_noticed(moved, tmp_path):
    shutil.copytree(SOURCES / READ[-1], tmp_path, dirs_exist_ok=True)
    for file, old, new in [
        ("v1/request.py", "class RequestStatus(", "class Status("),
        ("v1/engine/async_llm.py", "stat_loggers:", "loggers:"),
        ("sampling_params.py", "max_tokens: int | None = 16", "max_tokens: int | None = 32"),
    ]:
        path = tmp_path / "vllm" / file
        path.write_text(path.read_text().replace(old, new))
    expected = {"RequestStatus", "AsyncLLM.from_vllm_config(stat_loggers)", "SamplingParams.max_tokens default"}
    assert moved(Source(tmp_path)) >= expected


@pytest.mark.slow
@pytest.mark.parametrize("version", READ)
@pytest.mark.parametrize(("ours", "module"), [(SamplingParams, "sampling_params"), (PoolingParams, "pooling_params")])
def test_our_parameters_have_each_versions_fields(version, ours, module):
    _, theirs = Source(SOURCES / version).find(f"vllm.{module}", ours.__name__)
    fields = {node.target.id for node in theirs.body if isinstance(node, ast.AnnAssign)}
    internal = {"skip_clone", "output_text_buffer_length", "requires_token_ids", "late_interaction_params"}
    assert {name for name in fields - internal if not name.startswith("_")} - ours.model_fields.keys() == set()


@pytest.mark.slow
@pytest.mark.parametrize("version", READ)
def test_each_version_has_the_words_that_we_look_for_in_a_starts_log(version):
    folders = [SOURCES / version / "vllm" / name for name in ("v1", "compilation", "config")]
    source = "".join(file.read_text() for folder in folders for file in folder.rglob("*.py"))
    assert [phase for phase, signs in load_phases.SIGNS.items() if not any(sign in source for sign in signs)] == []
    failures = ("than the derived max_model_len", "max seq len", "maximum model length is", "No available memory for")
    assert [words for words in failures if words not in source] == []


def test_the_gpu_extra_installs_the_newest_version_that_we_know_and_no_other():
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    assert extras["gpu"] == [f"vllm=={READ[-1]}"]
    assert f"vllm=={READ[-1]}" in (ROOT / "requirements/newest.txt").read_text().splitlines()
    assert f"vLLM {READ[-1]}" in (ROOT / "README.md").read_text()
    assert READ[-1].startswith("{}.{}.".format(*versions.NEWEST))


@pytest.mark.timeout(600)
@pytest.mark.parametrize("marks", ["not slow", pytest.param("slow", marks=pytest.mark.slow)])
def test_the_newest_version_takes_all_that_we_add_to_it(marks):
    pytest_there = [NEWEST / "bin/python", "-m", "pytest", "-q", "--disable-warnings"]
    subprocess.run([*pytest_there, "-m", marks, "tests/newest"], cwd=ROOT, check=True)


@pytest.mark.slow
@pytest.mark.vllm
@pytest.mark.timeout(1200)
def test_the_oldest_version_keeps_the_engines_contract():
    python = ROOT / ".venv/oldest/bin/python"
    says = subprocess.check_output([python, "-c", "import vllm; print(vllm.__version__)"], text=True)
    assert "{}.{}.".format(*versions.OLDEST) in says
    contract = Path(__file__).with_name("test_contract.py")
    subprocess.run([python, "-m", "pytest", "-q", "-m", "vllm", contract], cwd=ROOT, check=True)


@pytest.mark.parametrize(("version", "is_warned"), [("0.36.2", False), ("0.37.0", True), ("1.0.0rc1", True)])
def test_a_version_that_we_do_not_know_gets_a_warning_and_is_tried(shell, version, is_warned):
    build = shell.folder / "site" / f"vllm-{version}.dist-info"
    build.mkdir(parents=True)
    (build / "METADATA").write_text(f"Metadata-Version: 2.1\nName: vllm\nVersion: {version}\n")
    program = f"""
import sys
sys.path.insert(0, {str(build.parent)!r})
from promptmill.worker.supervision.settings import Settings
Settings("org/model").check_can_start()
"""
    assert (f"vllm {version} is installed" in shell.python("-c", program).stderr) == is_warned
