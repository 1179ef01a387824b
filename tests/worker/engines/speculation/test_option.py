import pytest

from promptmill import Pool, UsageError, data
from promptmill.run.request_spec import RequestSpec
from promptmill.run.spec import PoolSpec, RunSpec
from promptmill.worker.supervision.settings import Settings


@pytest.mark.parametrize(
    ("request_options", "settings", "speculates"),
    [
        ({}, {}, True),
        ({"params": {"max_tokens": 257}}, {}, True),
        ({"params": {"max_tokens": 256}}, {}, False),
        ({"params": {"structured_outputs": {"json_object": True}}}, {}, True),
        ({"task": "embed"}, {}, False),
        ({"params": {"max_tokens": 5}}, {"keep_warm": "5m"}, True),
        ({"params": {"max_tokens": 5}}, {"nnodes": 2, "tensor_parallel_size": 2, "master_addr": "127.0.0.1"}, True),
    ],
)
def test_a_run_of_short_answers_loads_no_drafter(request_options, settings, speculates):
    pool = PoolSpec("m", settings=Settings.of("m", settings))
    source = data.Input.of_prompts(["a"], data.ReadOptions(), data.PromptOptions())
    spec = RunSpec(source, RequestSpec(**request_options), pool=pool)
    assert spec.pool_to_start.settings.engine_spec().speculates == speculates


def test_a_pool_says_why_it_drafts_nothing():
    with pytest.raises(UsageError, match="'on' is neither 'auto' nor 'off'"):
        Pool("echo", engine="sim", speculate="on")
    with Pool("echo", engine="sim", speculate="auto") as pool:
        info = pool.model_info()
    assert (info["speculation"], info["speculation_reason"]) == (None, "the engine is not vLLM")
