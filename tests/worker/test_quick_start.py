"""A small job's first start skips compiling."""

import pytest

from promptmill.worker.engines import EngineSpec
from promptmill.worker.engines.options import EngineOptions
from promptmill.worker.supervision import quick_start
from promptmill.worker.supervision.settings import Settings
from tests.support import MODEL, write_rows

SMALL = quick_start.SMALL_JOB_TOKENS


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path / "cache"))


@pytest.mark.parametrize(
    ("tokens", "gpus", "is_quick"),
    [(SMALL, [["0"]], True), (SMALL + 1, [["0"]], False), (2 * SMALL, [["0"], ["1"]], True), (None, [["0"]], False)],
)
def test_only_a_job_that_is_known_to_be_small_starts_quickly(tokens, gpus, is_quick):
    assert quick_start.suits(Settings("m", job_tokens=tokens), gpus) == is_quick


def test_the_second_start_of_a_configuration_compiles():
    quick_start.note_start(Settings("m"))
    assert not quick_start.suits(Settings("m", job_tokens=1), [["0"]])
    assert quick_start.suits(Settings("m", job_tokens=1, tensor_parallel_size=2), [["0", "1"]])


@pytest.mark.vllm
@pytest.mark.parametrize(
    ("arguments", "options", "is_given"),
    [
        (["--dtype", "float32"], {}, False),
        (["-O2"], {}, True),
        (["-cc.mode=3"], {}, True),
        (["--no-enforce-eager"], {}, True),
        ([], {"cudagraph_capture_sizes": [8]}, True),
    ],
)
def test_any_compile_option_of_the_users_wins(arguments, options, is_given):
    from promptmill.worker.engines.vllm.options import Options

    assert Options(EngineSpec("vllm", MODEL, EngineOptions(tuple(arguments), options))).say_how_to_compile() == is_given


@pytest.mark.vllm
@pytest.mark.slow
@pytest.mark.timeout(600)
def test_run_sizes_its_job_and_says_when_it_does_not_compile(shell):
    # With a GPU's name, the supervisor treats this engine as it would one on a GPU.
    shell.env |= {"TORCH_COMPILE_DISABLE": "1", "VLLM_CPU_OMP_THREADS_BIND": "nobind"}
    write_rows(shell.folder / "in.jsonl", [{"prompt": "Hello"}])
    words = "run", "in.jsonl", "--model", MODEL, "--gpus=0", "--dtype=float32", "--max-model-len=256", "--max-tokens=2"
    first, second = (shell.run(*words).stderr for _ in range(2))
    assert ("was not compiled" in first, "was not compiled" in second) == (True, False)
    assert first.count("Using vLLM's attention, because shared attention needs a Hopper GPU") == 1
