"""An engine of several processes: data-parallel ranks, and a core that must not be forked."""

import os
from types import SimpleNamespace
from unittest import mock

import pytest

from promptmill import Pool, SamplingParams
from promptmill.worker.engines.vllm.steps import Steps
from promptmill.worker.supervision.settings import Settings
from tests.support import EXACT, EXACT_FLAGS, MODEL, read_rows, ready_workers, sentences, wait_until, write_rows
from tests.worker.engines import tiny_models
from tests.worker.engines.images import data_url


def test_the_ranks_last_reports_are_added_up():
    steps = Steps(ranks=4)
    for rank, running, usage in [(0, 9, 0.9), (1, 20, 0.5), (0, 10, 1.0), (2, 5, 0.5)]:
        steps.note(rank, SimpleNamespace(num_running_reqs=running, kv_cache_usage=usage))
    assert (steps.count, steps.running, steps.cache_usage) == (4, 35, 0.5)


@pytest.mark.vllm
@pytest.mark.slow
@pytest.mark.timeout(600)
def test_two_ranks_from_a_config_file_run_two_full_batches(tmp_path):
    model, file = tiny_models.llama(tmp_path / "model"), tmp_path / "engine.yaml"
    file.write_text("data-parallel-size: 2\nenable-expert-parallel: true\nmax-num-seqs: 4\nserved-model-name: experts")
    # vLLM cannot send tokens to experts on a CPU. A dense model that claims to have some runs the same cores.
    with Pool(model, config=file, hf_overrides={"num_local_experts": 2}, kv_cache_memory_bytes=2**25, **EXACT) as pool:
        assert [worker["model"] for worker in ready_workers(pool)] == ["experts"]
        assert pool.model_info()["max_num_seqs"] == 8
        pool.submit(sentences(200), SamplingParams(max_tokens=500, ignore_eos=True))
        wait_until(lambda: ready_workers(pool)[0]["running"] == 8, 60)


@pytest.mark.vllm
@pytest.mark.parametrize(
    ("model", "given", "method"),
    [(MODEL, None, "fork"), (tiny_models.VISION_MODEL, None, "spawn"), (tiny_models.VISION_MODEL, "fork", "fork")],
)
@mock.patch.dict(os.environ)
def test_on_a_cpu_only_a_vision_models_core_is_spawned(model, given, method):
    from promptmill.worker.engines.vllm import options

    os.environ.pop("VLLM_WORKER_MULTIPROC_METHOD", None)
    os.environ.update({"VLLM_WORKER_MULTIPROC_METHOD": given} if given else {})
    options.engine_config(options.Options(Settings.of(model, EXACT).engine_spec()).engine)
    assert os.environ["VLLM_WORKER_MULTIPROC_METHOD"] == method


@pytest.mark.vllm
@pytest.mark.slow
@pytest.mark.timeout(600)
def test_a_vision_model_loads_with_several_threads(shell):
    shell.env["OMP_NUM_THREADS"] = "2"
    shell.env.pop("VLLM_WORKER_MULTIPROC_METHOD", None)
    content = [{"type": "image_url", "image_url": {"url": data_url("red")}}, {"type": "text", "text": "What is it?"}]
    write_rows(shell.folder / "in.jsonl", [{"messages": [{"role": "user", "content": content}]}])
    flags = "--max-tokens=2", "--param=ignore_eos=true", f"--kv-cache-memory-bytes={2**25}", *EXACT_FLAGS
    done = shell.run("run", "in.jsonl", "--model", tiny_models.vision(shell.folder / "model"), *flags)
    assert read_rows(done.stdout)[0]["output_tokens"] == 2
