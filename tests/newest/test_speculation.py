"""`--speculate auto` in vLLM's own configuration, scheduler and sampler. No model runs, and no CUDA graph."""

import json
import os
import pickle
import random
import statistics
import subprocess
import sys
from functools import cache, partial
from unittest import mock

import numpy as np
import pytest
import torch
import triton
from safetensors.numpy import save_file
from triton.backends.compiler import GPUTarget
from vllm.config import CUDAGraphMode
from vllm.model_executor.layers.mamba.abstract import MambaBase
from vllm.model_executor.layers.mamba.checkpoint import align_mamba_prefill_checkpoints
from vllm.platforms import current_platform
from vllm.sampling_params import StructuredOutputsParams
from vllm.v1.worker.gpu import cudagraph_utils, model_runner
from vllm.v1.worker.gpu.spec_decode.mtp.speculator import MTPSpeculator

from benchmarks.gpu import shapes
from promptmill.worker.engines import Placement
from promptmill.worker.engines.vllm.ranks import recurrent_states
from promptmill.worker.engines.vllm.ranks.gpu_rank import GpuRank
from promptmill.worker.engines.vllm.scheduling import admission, shared_prefixes
from promptmill.worker.engines.vllm.speculation import ngram_kernels, verification
from promptmill.worker.engines.vllm.speculation.graphs import capture_fewer, capture_fewer_for
from promptmill.worker.engines.vllm.speculation.resting_head import let_it_rest
from tests.newest.cores import Core, Plan, one_rank_without_a_device
from tests.newest.starts import in_the_core, set_up
from tests.support import wait_until

AUTO = {"speculate": "auto"}


@pytest.fixture(scope="module")
def models(models, tmp_path_factory):
    headless = shapes.MODELS["hybrid"] | {"mtp_num_hidden_layers": 0}
    return models | {"head": models["hybrid"], "hybrid": shapes.write(tmp_path_factory.mktemp("headless"), headless)}


@pytest.fixture(scope="module")
def plan(models):
    return cache(lambda kind: Plan(models[kind], AUTO))


@pytest.fixture(autouse=True)
def an_idle_engine_starts_at_once(monkeypatch):
    monkeypatch.setattr(shared_prefixes, "_GATHER_S", 0)


def graphs(config):
    """For each number of tokens a row, the most rows that have a CUDA graph."""
    most_rows = config.get_decode_cudagraph_query_lens(config.uniform_decode_query_len)
    most_tokens = config.compilation_config.max_cudagraph_capture_size
    return {tokens: min(rows, most_tokens // tokens) for tokens, rows in most_rows.items()}


@pytest.mark.parametrize("kind", ["dense", "window", "head", "experts", "sinks"])
def test_it_keeps_the_other_speed_ups_and_has_graphs_for_each_count(models, kind):
    setup = set_up(models[kind], AUTO, placement=Placement(max_side_workers=2))
    config = in_the_core(setup.config)
    assert (setup.speculation, setup.speculation_reason) == ("draft_head" if kind == "head" else "ngrams", None)
    assert graphs(config) == {1: 1024, 2: 512, 4: 384}
    assert setup.shared_attention_reason is None
    assert admission.is_chosen(config)
    assert config.scheduler_config.async_scheduling
    assert config.cache_config.use_replayssm == (kind == "head")


def test_a_step_that_verifies_drafts_has_a_graph_that_pads_it_little(plan, monkeypatch):
    config = plan("dense").config
    monkeypatch.setattr(cudagraph_utils, "decode_cudagraph_capture_shapes", None)
    capture_fewer()
    lengths = config.get_decode_cudagraph_query_lens(4)
    with one_rank_without_a_device(), mock.patch.object(current_platform, "get_global_graph_pool"):
        manager = cudagraph_utils.ModelCudaGraphManager(config, "meta", CUDAGraphMode.FULL_AND_PIECEWISE, lengths)
    manager._graphs_captured = True
    assert len(manager._capture_descs[CUDAGraphMode.FULL]) < 105
    for length, most_rows in graphs(config).items():
        for rows in range(1, most_rows + 1):
            graph = manager.dispatch(rows, rows * length, length, 0)
            assert (graph.cg_mode, graph.uniform_token_count) == (CUDAGraphMode.FULL, length)
            assert 0 <= graph.num_tokens - rows * length < max(32, rows * length / 4)


def test_a_head_has_graphs_for_the_steps_that_may_draft_and_no_larger_ones(plan):
    head = MTPSpeculator.__new__(MTPSpeculator)
    head.vllm_config, head.device, head.max_num_reqs = plan("head").config, "meta", 1024
    head.enable_adaptive_verification = False
    capture_fewer_for(head)
    with one_rank_without_a_device(), mock.patch.object(current_platform, "get_global_graph_pool"):
        head.init_cudagraph_manager(CUDAGraphMode.FULL_AND_PIECEWISE)

    def most_rows(manager):
        steps = sorted(manager._capture_descs[CUDAGraphMode.FULL], key=lambda step: step.num_reqs)
        return {step.uniform_token_count: step.num_reqs for step in steps}

    assert most_rows(head.prefill_cudagraph_manager) == {1: 512, 2: 512, 4: 384}
    assert most_rows(head.decode_cudagraph_manager) == {1: 384}


def test_a_head_reads_nothing_while_all_answers_are_short(plan):
    core, runner = Core(plan("head"), checks_contents=False), mock.MagicMock()
    assert plan("head").cache.needs_kv_cache_zeroing  # What the head has not written is then no recurrent state.
    propose = runner.speculator.propose
    let_it_rest(runner)

    def head_runs_in_the_next_step():
        propose.reset_mock()
        runner.execute_model(step := pickle.loads(pickle.dumps(core.step())))
        runner.speculator.propose(mock.Mock(num_reqs=2))
        assert propose.called or not step.num_spec_tokens_to_schedule
        return propose.called

    core.add([5] * 30, max_tokens=64)
    assert not head_runs_in_the_next_step()
    long_row = core.add([6] * 30, max_tokens=65)
    assert head_runs_in_the_next_step()
    core.abort(long_row)
    assert not head_runs_in_the_next_step()


def test_a_head_that_guesses_badly_rests_between_trials_until_it_guesses_well(plan):
    core = with_steps_bound_by_reading(Core(plan("head"), checks_contents=False))
    for number in range(50):
        core.add([100 + number] * 30, max_tokens=5000)
    steps = [core.step() for _ in range(300)]
    assert not steps[0].head_rests
    assert 0.7 < statistics.mean(step.head_rests for step in steps[100:]) < 1
    assert not any(step.head_rests and step.num_spec_tokens_to_schedule for step in steps)
    core.acceptance = 0.8
    assert not any([core.step().head_rests for _ in range(300)][200:])


def test_a_heads_blocks_are_no_larger_than_those_without_drafts(models, plan):
    assert plan("head").block_size == Plan(models["head"], {"speculate": "off"}).block_size == 640


def test_samples_that_start_one_token_before_their_prompts_end_find_an_empty_ring(plan, monkeypatch):
    monkeypatch.setattr("vllm.utils.torch_utils.PIN_MEMORY", False)
    core, layers = Core(plan("head"), blocks=40, checks_contents=False), plan("head").layers
    recurrent = [layer for layer in layers.values() if isinstance(layer, MambaBase)]
    for layer in recurrent:
        layer.kv_cache = [torch.full((40, 2), 7)]  # This is what other rows have left in the blocks.
    runner = mock.Mock(device="cpu", **{"compilation_config.static_forward_context": layers})
    recurrent_states.empty_rings_of_checkpoints(runner)

    core.add([5] * (18 * 64 + 1), max_tokens=9, samples=3)
    first = core.step()
    checkpoints = align_mamba_prefill_checkpoints(first.mamba_prefill_checkpoints, list(first.num_scheduled_tokens))
    runner.model_state.preprocess_state(mock.Mock(mamba_prefill_checkpoints=checkpoints), (), plan("head").cache, None)
    second = core.step()
    assert [second.num_scheduled_tokens[row.req_id] for row in second.scheduled_new_reqs] == [1, 1]
    sources = {target: source for source, target in second.kv_cache_block_copies}
    found = [
        layers[name].kv_cache[-1][sources[blocks[-1]]].tolist()
        for row in second.scheduled_new_reqs
        for group, blocks in zip(plan("head").cache.kv_cache_groups, row.block_ids, strict=True)
        for name in group.layer_names
        if layers[name] in recurrent
    ]
    assert found == [[0, 0]] * 2 * 24
    assert sum(int((layer.kv_cache[-1] == 0).sum()) for layer in recurrent) == 2 * 24


def test_short_answers_still_get_drafts_from_text(plan):
    core = Core(plan("dense"), checks_contents=False)
    core.scheduler._draft_count.choose = lambda rows: 3
    core.add([5] * 30, max_tokens=64)
    assert core.step().num_spec_tokens_to_schedule == 3


def test_a_small_batch_still_has_graphs_for_steps_without_drafts(models):
    assert graphs(in_the_core(set_up(models["dense"], AUTO | {"max_num_seqs": 64}).config)) == {1: 64, 2: 63, 4: 62}


@pytest.mark.parametrize(("tensor", "source"), [("mtp.fc.weight", "draft_head"), ("model.norm.weight", None)])
def test_a_head_is_used_only_if_the_checkpoint_has_its_tensors(tmp_path, tensor, source):
    model = shapes.write(tmp_path, shapes.MODELS["hybrid"])
    save_file({tensor: np.zeros(4, np.float32)}, tmp_path / "model.safetensors")
    assert set_up(model, AUTO | {"load_format": "auto"}).speculation == source


@pytest.mark.parametrize(
    ("kind", "options", "reason"),
    [
        ("dense", {"speculate": "off"}, "is off"),
        ("dense", {"async_scheduling": False}, "how rows are scheduled"),
        ("dense", {"enable_lora": True, "max_num_batched_tokens": 2048}, "too few tokens"),
        ("head", {"use_replayssm": False}, "recurrent state"),
        ("hybrid", {}, "no draft head"),
        ("small", {}, "side workers"),
    ],
)
def test_what_cannot_work_with_it_runs_without_drafts(models, kind, options, reason):
    setup = set_up(models[kind], AUTO | options, placement=Placement(max_side_workers=2))
    assert (setup.speculation, setup.config.speculative_config) == (None, None)
    assert reason in setup.speculation_reason


@pytest.mark.parametrize(("tensor", "is_reloaded"), [("mtp.fc.weight", True), ("model.norm.weight", False)])
def test_new_weights_without_a_head_leave_the_old_head_in_place(models, tmp_path, tensor, is_reloaded):
    save_file({tensor: np.zeros(4, np.float32)}, tmp_path / "model.safetensors")
    rank, runner = GpuRank.__new__(GpuRank), mock.MagicMock(extensible_kv_cache=None)
    rank.vllm_config = runner.vllm_config = set_up(models["head"], AUTO).config
    rank.vllm_config.load_config.load_format = "auto"
    rank.model_runner, rank._kv_cache_reclaimable = runner, False
    runner.reload_weights = partial(model_runner.GPUModelRunner.reload_weights, runner)
    with mock.patch.object(model_runner, "reload_weights") as reload:
        rank.reload_weights(weights_path=str(tmp_path))
    reloaded = [call.args[1] for call in reload.call_args_list]
    assert reloaded == [runner.get_draft_model()] * is_reloaded + [runner.get_model()]


def test_the_users_own_configuration_wins(models):
    setup = set_up(models["dense"], AUTO | {"speculative_config": {"method": "suffix", "num_speculative_tokens": 2}})
    drafting = in_the_core(setup.config).speculative_config
    assert (setup.speculation, drafting.method, drafting.num_speculative_tokens) == ("speculative_config", "suffix", 2)


@pytest.mark.slow
def test_a_new_process_knows_the_drafter_from_the_configuration_alone(models):
    code = "from tests.newest import h100; h100.stand_in(); import pickle, sys; config = pickle.load(sys.stdin.buffer)"
    code += "; config.__post_init__(); print(config.speculative_config.speculator_config.speculator_class)"
    config = pickle.dumps(set_up(models["dense"], AUTO).config)
    printed = subprocess.check_output([sys.executable, "-c", code], input=config, text=False)
    assert printed.decode().endswith("promptmill.worker.engines.vllm.speculation.drafter.Drafter\n")


def with_steps_bound_by_reading(core):
    core.scheduler.clock = lambda: 0.02 * core.steps
    return core


@pytest.mark.parametrize("kind", ["dense", "window", "head"])
def test_drafts_save_steps_and_each_prefix_is_still_computed_once(plan, kind):
    core = with_steps_bound_by_reading(Core(plan(kind), acceptance=0.8))
    for document in range(3):
        for question in range(4):
            core.add([100 + document] * 1500 + [200 + question] * 50, max_tokens=900)
    core.run()
    assert [row.num_output_tokens for row in core.rows] == [900] * 12
    assert core.steps < 900 / 2
    assert core.prompt_tokens <= 3 * 1500 + 12 * (50 + 64)


def test_next_turns_start_from_the_state_at_which_drafts_ended_a_block(plan):
    core, rng = Core(plan("head"), acceptance=0.7), random.Random(0)
    core.scheduler._draft_count.choose = lambda rows: rng.choice([0, 1, 3, 3])
    firsts = [core.add([100 + number] * (560 + number), max_tokens=100) for number in range(60)]
    core.run()
    before = core.prompt_tokens
    for row in firsts:
        core.add([*row.all_token_ids, 5, 6], max_tokens=100)
    core.run()
    assert core.prompt_tokens - before == sum(row.num_tokens + 2 - 640 for row in firsts)


def blocks_of_each_step(plan, seed):
    """Which blocks the ranks are told to use and to copy, and which prefixes are cached at the end."""
    core, rng, told = Core(plan, checks_contents=False, acceptance=0.7), random.Random(seed), []
    core.scheduler._draft_count.choose = lambda rows: rng.choice([0, 1, 3, 3])
    for number in range(24):
        length = rng.choice([64, 640, 704, 1408]) + rng.randrange(-5, 6)
        core.add([100 + number // 3] * length + [200 + number] * rng.randrange(3), rng.randrange(1, 1600))
    while core.scheduler.has_unfinished_requests():
        step = core.step()
        told.append((step.num_scheduled_tokens, step.scheduled_cached_reqs.new_block_ids, step.kv_cache_block_copies))
    return told, [block.block_hash for block in core.scheduler.kv_cache_manager.block_pool.blocks]


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("kind", ["dense", "head"])
def test_skipping_the_bookkeeping_inside_blocks_changes_no_step(plan, kind, seed):
    with mock.patch.object(admission, "skip_bookkeeping") as skipping:
        expected = blocks_of_each_step(plan(kind), seed)
    assert skipping.called
    assert blocks_of_each_step(plan(kind), seed) == expected


def test_rows_that_outgrow_the_cache_all_end(plan):
    core = with_steps_bound_by_reading(Core(plan("dense"), blocks=150, acceptance=0.8))
    for number in range(12):
        core.add([100 + number] * 100, max_tokens=1500)
    core.run()
    assert [row.num_output_tokens for row in core.rows] == [1500] * 12


def test_siblings_share_a_scope_and_tenants_share_none(plan):
    core = Core(plan("dense"))
    for prompt, salt in [([5, 6], "ours"), ([5, 6], "ours"), ([7], "ours"), ([5, 6], "theirs")]:
        core.add(prompt, cache_salt=salt)
    first, *others = (new.draft_scopes for new in pickle.loads(pickle.dumps(core.step())).scheduled_new_reqs)
    shared = [[mine == its for mine, its in zip(first, other, strict=True)] for other in others]
    assert shared == [[False, True, True], [False, False, True], [False, False, False]]


@pytest.mark.parametrize("rows", [3, 130])
def test_a_schemas_rows_get_one_mask_in_a_step_without_drafts_and_four_in_one_with_them(plan, rows):
    core = Core(plan("dense"), checks_contents=False)
    scheduler, choice = core.scheduler, StructuredOutputsParams(regex="a{9}")
    choice._backend = "xgrammar"
    for _ in range(rows):
        row = core.add([5, 6], max_tokens=9, structured_outputs=choice)
        scheduler.structured_output_manager.grammar_init(row)
    wait_until(lambda: all(row.structured_output_request.grammar for row in core.rows))
    step = scheduler.schedule()
    plain = scheduler.get_grammar_bitmask(step).grammar_bitmask
    step.scheduled_spec_decode_tokens = {core.rows[0].request_id: [-1] * 3}
    wide = scheduler.get_grammar_bitmask(step).grammar_bitmask
    assert (len(plain), len(wide)) == (rows, 4 * rows)
    assert (plain == wide[::4]).all()
    assert 0 < np.unpackbits(plain[0].view(np.uint8)).sum() < 10


@pytest.mark.slow
@pytest.mark.timeout(400)
def test_greedy_and_seeded_rows_get_the_same_tokens_and_logprobs_whatever_is_drafted(models):
    command = [sys.executable, "-m", "tests.newest.interpreted_sampling", models["dense"]]
    interpreting = {"TRITON_INTERPRET": "1", "VLLM_USE_FLASHINFER_SAMPLER": "0"}
    printed = subprocess.check_output(command, env=os.environ | interpreting, text=True)
    (tokens, logprobs, steps), *drafted = json.loads(printed.splitlines()[-1])
    assert len(set(map(tuple, tokens))) == len(tokens)
    for its_tokens, its_logprobs, its_steps in drafted:
        assert its_tokens == tokens
        assert np.allclose(its_logprobs, logprobs)
        assert its_steps < steps


@pytest.mark.parametrize(
    ("kernel", "types", "constants"),
    [
        (ngram_kernels.index_new_tokens, "*i64 *i64 *i32 *i32 *i32 i32 *i32 i32", {"CELLS": 2**25, "STRIDE": 32}),
        (ngram_kernels.draft, "*i64 *i64 *i64 *i32 *i32 i32 *i32", {"CELLS": 2**25, "DRAFTS": 3}),
        (verification._keep_while_drafts_match, "*i64 i32 *i32 *i64 *i32 *i32", {}),
    ],
    ids=["index", "draft", "verify"],
)
def test_the_kernels_compile_for_hopper(kernel, types, constants):
    signature = dict(zip(kernel.arg_names, types.split() + ["constexpr"] * len(constants), strict=True))
    source = triton.compiler.ASTSource(kernel, signature, constants)
    assert triton.compile(source, target=GPUTarget("cuda", 90, 32)).asm["cubin"]
