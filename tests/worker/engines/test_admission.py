"""Rows start only while the cache will hold them as they grow."""

import pytest

from promptmill import Pool, SamplingParams
from promptmill.protocol.cache_costs import CacheCosts
from promptmill.worker.engines.vllm.scheduling.cache_layout import Group, Layout
from promptmill.worker.engines.vllm.scheduling.forecast import Forecast, Lengths, Row
from tests.support import EXACT, MODEL, ROOT, texts

DENSE = Layout([Group("full_attention", block_size=1)])
WINDOWED = Layout([Group("full_attention", 10), *[Group("sliding_window", 10, sliding_window=100)] * 3])
HYBRID = Layout([Group("full_attention", 500), *[Group("mamba", 500)] * 3])


def admitted(row, lengths=None, running=(), free_blocks=10_000, siblings=0, layout=DENSE):
    forecast = Forecast(layout, lengths or Lengths(8192), running, free_blocks)
    return sum(forecast.admit(row, siblings) for _ in range(1000))


def after_answers_of(tokens, by_itself=True):
    lengths = Lengths(8192)
    for _ in range(500):
        lengths.note_end(tokens, by_itself=by_itself)
    return lengths


def test_at_first_a_row_reserves_its_max_tokens_or_the_horizon():
    assert admitted(Row(0, max_tokens=100, prompt=400)) == 10_000 // 500
    assert admitted(Row(0, max_tokens=8000, prompt=488)) == 10_000 // 1000


def test_short_answers_under_a_high_limit_soon_reserve_little():
    assert admitted(Row(0, 8000, 52), after_answers_of(40)) == pytest.approx(10_000 // 100, abs=2)


def test_answers_that_were_cut_off_do_not_count_as_short():
    assert admitted(Row(0, 8000, 488), after_answers_of(40, by_itself=False)) == 10


def test_rows_that_still_run_outweigh_the_few_that_ended_early():
    lengths, running = Lengths(8192), [Row(300, 301, 0, shared=300)] * 1000
    lengths.note_end(20, by_itself=True)
    assert admitted(Row(0, 200, 50), lengths, running, free_blocks=10_000) == 10_000 // 250


def test_what_a_running_row_will_give_back_is_counted_on():
    row = Row(0, 400, 16)
    assert admitted(row, running=[Row(390, 400, 4610)], free_blocks=1000) == 6000 // 416
    assert admitted(row, running=[Row(0, 400, 5000)], free_blocks=1000) == 600 // 416


def test_a_request_waits_until_all_its_samples_fit():
    assert admitted(Row(0, 400, 4000), siblings=15, free_blocks=10_000) == 0
    assert admitted(Row(0, 400, 4000), siblings=14, free_blocks=10_000) == 1


def test_a_windowed_layer_is_counted_only_for_its_window_and_for_the_prompt_that_it_is_reading():
    assert admitted(Row(0, 100, 900), layout=WINDOWED) == 10_000 // (100 + 3 * 11)
    assert admitted(Row(0, 100, 900, unread=900), layout=WINDOWED) == 10_000 // (4 * 92)
    assert admitted(Row(0, 20, 900, shared=880), layout=WINDOWED) == 10_000 // (4 * 4)


def test_a_recurrent_layer_is_counted_for_one_state_and_for_another_while_the_answer_fills_a_block():
    assert admitted(Row(0, 100, 2100, shared=2000), free_blocks=1000, layout=HYBRID) == 1000 // (1 + 3)
    assert admitted(Row(0, 450, 2100, shared=2000), free_blocks=1000, layout=HYBRID) == 1000 // (2 + 6)


def test_a_cache_is_reported_in_tokens_of_all_attention_layers_with_the_cost_of_windows_and_states():
    assert (DENSE.cache_tokens(400), DENSE.costs()) == (400, CacheCosts())
    assert (WINDOWED.cache_tokens(400), WINDOWED.costs()) == (1000, CacheCosts(100 + 320, pytest.approx(0.75), 0))
    assert (HYBRID.cache_tokens(400), HYBRID.costs()) == (200_000, CacheCosts(state_tokens=1500))
    assert HYBRID.most_rows(400) == 100


COMPARE = """
from benchmarks import admission
samples = admission.Workload(12, shared_tokens=320, own_tokens=400, samples=4, max_tokens=150, length=lambda rng: 999)
for policy in admission.POLICIES.values():
    print(admission.simulate(admission.make_scheduler(*policy, cache_tokens=6400), samples)[1])
"""


@pytest.mark.vllm
@pytest.mark.slow
def test_our_scheduler_preempts_far_less_than_vllms(shell):
    shell.env |= {"PYTHONPATH": str(ROOT), "VLLM_LOGGING_LEVEL": "ERROR"}
    stock, watermark, ours = map(int, shell.python("-c", COMPARE).stdout.split()[-3:])
    # The forecast is an expectation, so a few rows may still outgrow it.
    assert min(stock, watermark) > 5 * max(ours, 1)


@pytest.mark.vllm
@pytest.mark.slow
@pytest.mark.timeout(600)
def test_an_engine_with_a_crowded_cache_gives_each_row_the_answer_that_it_gets_alone():
    prompts = [f"Story {number}: " + "once upon a time " * 25 for number in range(8)]
    params = SamplingParams(n=2, seed=1, max_tokens=60, ignore_eos=True)
    with Pool(MODEL, **EXACT, num_gpu_blocks_override=10, block_size=128) as pool:
        assert texts(pool.generate(prompts, params))[-2:] == [
            texts(pool.generate(each, params))[0] for each in prompts[-2:]
        ]
