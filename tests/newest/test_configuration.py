"""vLLM accepts all that we add to its configuration, and its core keeps it."""

import pytest
from vllm.utils.import_utils import resolve_obj_by_qualname

from promptmill.worker.engines import Placement
from promptmill.worker.engines.vllm.scheduling import admission
from tests.newest.starts import in_the_core, set_up

KINDS = ["dense", "window", "hybrid", "experts", "sinks"]


def decode_sizes(config):
    return config.compilation_config.decode_cudagraph_capture_request_sizes


@pytest.mark.parametrize("kind", KINDS)
def test_a_full_start_has_every_speed_up(models, kind):
    setup = set_up(models[kind], placement=Placement(max_side_workers=2))
    config = in_the_core(setup.config)
    assert decode_sizes(config)[-1] == config.scheduler_config.max_num_seqs == 1024
    assert config.compilation_config.cudagraph_mode.name == "FULL_AND_PIECEWISE"
    if kind != "sinks":  # It keeps vLLM's own graphs, which reach a full batch.
        with_prompts = config.compilation_config.prefill_cudagraph_capture_token_sizes
        assert with_prompts == [*range(32, 256, 32), *range(256, 512, 16), *range(512, 1025, 64)]
    assert setup.shared_attention_reason is None
    assert resolve_obj_by_qualname(config.parallel_config.worker_cls).__name__ == "SharingGpuRank"
    assert admission.is_chosen(config)
    assert config.cache_config.enable_extensible_kv_cache
    assert config.cache_config.use_replayssm == (kind == "hybrid")


@pytest.mark.parametrize("kind", KINDS)
def test_a_quick_start_has_few_graphs_and_is_not_compiled(models, kind):
    setup = set_up(models[kind], quick_start=True)
    config = in_the_core(setup.config)
    # For gpt-oss, vLLM's own graphs reach a full batch.
    assert decode_sizes(config) == [4, 16, 32, 64, 128, 192, 256, 384, 512, *([1024] if kind == "sinks" else [])]
    assert (setup.is_quick_start, config.compilation_config.mode, setup.shared_attention_reason) == (True, 0, None)


@pytest.mark.parametrize("quick_start", [False, True])
@pytest.mark.parametrize("sequences", [1, 100, 600])
def test_graphs_end_with_the_batch_that_the_user_chose(models, sequences, quick_start):
    config = in_the_core(set_up(models["dense"], {"max_num_seqs": sequences}, quick_start=quick_start).config)
    assert decode_sizes(config)[-1] == {600: 512 if quick_start else 576}.get(sequences, sequences)


@pytest.mark.parametrize(
    ("options", "largest"),
    [
        ({"cudagraph_capture_sizes": [8, 24]}, 24),
        ({"compilation_config": {"max_decode_cudagraph_capture_requests": 48}}, 48),
        ({"compilation_config": {"cudagraph_mode": "PIECEWISE"}}, 1024),
    ],
)
def test_the_users_own_graphs_stand(models, options, largest):
    assert decode_sizes(in_the_core(set_up(models["dense"], options, quick_start=True).config))[-1] == largest


def test_the_check_sees_sizes_that_are_edited_after_the_configuration_is_made(models):
    config = set_up(models["dense"]).config
    config.compilation_config.cudagraph_capture_sizes.append(2048)
    config.compilation_config.max_cudagraph_capture_size = 2048
    with pytest.raises(ValueError, match="cannot be combined"):
        in_the_core(config)


@pytest.mark.parametrize("kind", ["small", "hybrid"])
def test_without_speed_ups_the_configuration_is_vllms_own(models, kind):
    setup = set_up(models[kind], has_speedups=False, quick_start=True, placement=Placement(max_side_workers=2))
    config = in_the_core(setup.config)
    assert (setup.is_quick_start, setup.side_workers, decode_sizes(config)[-1]) == (False, 0, 512)
    assert config.parallel_config.worker_cls == "vllm.v1.worker.gpu_worker.Worker"
    assert not (admission.is_chosen(config) or config.cache_config.use_replayssm)


def test_states_are_not_replayed_against_the_users_wish(models):
    assert not in_the_core(set_up(models["hybrid"], {"use_replayssm": False}).config).cache_config.use_replayssm


def test_without_shared_attention_the_scratch_memory_is_still_limited(models):
    config = set_up(models["dense"], {"shared_attention": False}).config
    assert resolve_obj_by_qualname(config.parallel_config.worker_cls).__name__ == "GpuRank"


def test_a_small_model_leaves_room_for_side_workers_which_have_fixed_caches(models):
    main = set_up(models["small"], placement=Placement(max_side_workers=2))
    side = in_the_core(set_up(models["small"], placement=Placement(side_cache_bytes=main.side_cache_bytes)).config)
    assert main.side_workers == 2
    assert in_the_core(main.config).cache_config.gpu_memory_utilization < 0.75
    assert (side.cache_config.kv_cache_memory_bytes, side.cache_config.enable_extensible_kv_cache) == (6 * 2**30, False)
