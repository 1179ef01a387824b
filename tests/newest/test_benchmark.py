"""vLLM accepts the options of the GPU benchmark's `expert`, and they have their effect."""

import pytest
from vllm import EngineArgs
from vllm.usage.usage_lib import UsageContext

from benchmarks.gpu.systems import experts_options
from tests.newest.starts import USUAL, in_the_core


@pytest.mark.parametrize("kind", ["dense", "window", "hybrid"])
def test_the_expert_has_graphs_for_full_batches_and_a_hybrids_options(models, kind):
    arguments = EngineArgs(model=models[kind], **USUAL, **experts_options(models[kind]))
    config = in_the_core(arguments.create_engine_config(UsageContext.LLM_CLASS))
    assert config.compilation_config.decode_cudagraph_capture_request_sizes[-1] == 1024
    assert config.scheduler_config.max_num_seqs == 1024
    cache = config.cache_config
    assert (cache.use_replayssm, cache.prefix_match_unit == 64) == (kind == "hybrid",) * 2
