"""On vLLM's real scheduler, each shared prefix is computed once, and every row reads its own tokens from the cache."""

import random
from functools import cache
from itertools import count, pairwise, takewhile
from operator import eq

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from vllm.v1.core import kv_cache_utils
from vllm.v1.engine.core import EngineCore

from promptmill.protocol.cache_costs import CacheCosts
from promptmill.worker.engines.vllm.scheduling import shared_prefixes
from promptmill.worker.engines.vllm.scheduling.branches import QUESTION_TOKENS
from promptmill.worker.engines.vllm.scheduling.cache_layout import Layout
from tests.newest.cores import Core, Plan
from tests.newest.starts import in_the_core, set_up

UNIT = 64
SPARSE = ["window", "sinks", "hybrid"]
ENGINES = {kind: (kind, {}) for kind in ["dense", "experts", *SPARSE]}
ENGINES["hybrid, with small steps in turn"] = "hybrid", {"async_scheduling": False, "max_num_batched_tokens": 1024}
ENGINES["window, with small steps"] = "window", {"max_num_batched_tokens": 1024}
ENGINES["hybrid, with drafts"] = "hybrid", {"speculate": "auto"}
_texts = count()


@pytest.fixture(scope="module")
def plan(models):
    @cache
    def plan(engine, **spec):
        kind, options = ENGINES[engine]
        return Plan(models[kind], {"speculate": "off"} | options, **spec)

    return plan


@pytest.fixture(autouse=True)
def an_idle_engine_starts_at_once(monkeypatch):
    monkeypatch.setattr(shared_prefixes, "_GATHER_S", 0)


def text(tokens):
    """No two begin or end alike."""
    return [100 + next(_texts) % 40_000] * tokens


def computed(core, prompts, **params):
    before = core.prompt_tokens
    for prompt in prompts:
        core.add(prompt, **params)
    core.run()
    return core.prompt_tokens - before


def distinct_tokens(prompts):
    prompts = sorted(prompts)
    repeated = sum(sum(takewhile(bool, map(eq, one, other))) for one, other in pairwise(prompts))
    return sum(map(len, prompts)) - repeated


# Lengths at the ends of match units, blocks and windows are the likeliest to go wrong.
LENGTHS = st.integers(1, 1400) | st.sampled_from([1, 63, 64, 65, 128, 639, 640, 641, 1024, 1280])
ROWS = st.fixed_dictionaries({"samples": st.integers(1, 3), "max_tokens": st.sampled_from([1, 2, 20])})
# A node has a length, perhaps a row that ends with it, and the nodes that go on from it.
LEAVES = st.tuples(LENGTHS, ROWS, st.just([]))
TREES = LEAVES
for _ in range(3):
    TREES = LEAVES | st.tuples(LENGTHS, st.none() | ROWS, st.lists(TREES, min_size=1, max_size=3))
FORESTS = st.lists(TREES, min_size=1, max_size=2)


def rows_of(nodes, prefix=()):
    for length, params, children in nodes:
        prompt = [*prefix, *text(length)]
        if params:
            yield prompt, params
        yield from rows_of(children, prompt)


@pytest.mark.parametrize("engine", ENGINES)
@settings(max_examples=25, deadline=None, derandomize=True, database=None)
@given(FORESTS, st.integers(0, 100))
def test_no_more_is_computed_than_the_distinct_tokens_and_one_unit_for_each_sample(plan, engine, forest, seed):
    rows, core = list(rows_of(forest)), Core(plan(engine), blocks=600 if "hybrid" in engine else 6000)
    random.Random(seed).shuffle(rows)
    for prompt, params in rows:
        core.add(prompt, **params)
    core.run()
    assert core.prompt_tokens <= distinct_tokens(prompt for prompt, _ in rows) + UNIT * (len(core.rows) - 1)


@pytest.mark.parametrize(
    ("engine", "blocks"),
    [("window", 620), ("hybrid", 30), ("hybrid, with small steps in turn", 30), ("hybrid, with drafts", 30)],
)
@settings(max_examples=15, deadline=None, derandomize=True, database=None)
@given(FORESTS, st.integers(0, 100))
def test_rows_that_come_late_to_a_crowded_cache_and_are_disturbed_all_end(plan, engine, blocks, forest, seed):
    """`Core` checks what each row reads."""
    core, chance, earlier = Core(plan(engine), blocks, acceptance=0.7), random.Random(seed), text(900)
    if "drafts" in engine:
        core.scheduler._draft_count.choose = lambda rows: chance.choice([0, 1, 3, 3])
    # After these two, the engine holds what a next call would need.
    computed(core, [earlier])
    core.add(earlier + text(10), max_tokens=90)
    for prompt, params in rows_of(forest):
        core.add(prompt, **params | {"max_tokens": chance.choice([1, 90])})
        for _ in range(chance.choice([0, 0, 1, 3])):
            core.step()
        if chance.random() < 0.15:
            core.abort(chance.choice(core.rows))
        if chance.random() < 0.1:
            assert core.scheduler.reset_prefix_cache(reset_running_requests=True)
    core.run()
    assert all(row.is_finished() for row in core.rows)
    assert core.scheduler.kv_cache_manager.usage == 0


@pytest.mark.parametrize("kind", ["window", "hybrid"])
def test_vllms_own_scheduler_computes_a_document_again(plan, kind):
    document = text(4000)
    assert computed(Core(plan(kind, has_speedups=False)), [document + text(600) for _ in range(4)]) > 2 * 4000 + 4 * 600


def test_many_families_start_in_one_step(plan):
    core = Core(plan("hybrid"))
    contexts = [text(300) for _ in range(40)]
    assert computed(core, [context + text(70) for context in contexts for _ in range(4)]) == 40 * (256 + 4 * 114)
    assert core.steps <= 4


@pytest.mark.parametrize("kind", SPARSE)
def test_scored_continuations_share_their_context_but_compute_their_own_tokens(plan, kind):
    context, start = text(2000), text(200)
    scored = {"prompt_logprobs": 1, "prompt_logprob_start": len(context) - 1, "skip_reading_prefix_cache": False}
    assert computed(Core(plan(kind)), [context + start + text(5) for _ in range(4)], **scored) == 1984 + 4 * 221


@pytest.mark.parametrize("kind", SPARSE)
def test_an_idle_engine_waits_a_moment_for_the_siblings_of_its_first_row(plan, kind, monkeypatch):
    monkeypatch.setattr(shared_prefixes, "_GATHER_S", 60)
    core, document = Core(plan(kind)), text(2048)
    core.add(document + text(1500))
    assert not core.step().num_scheduled_tokens
    assert computed(core, [document + text(10) for _ in range(15)]) == 2048 + 1500 + 150


def test_a_system_prompt_is_found_among_rows_that_come_one_by_one(plan):
    core, system = Core(plan("hybrid")), text(448)
    assert [computed(core, [system + text(252)]) for _ in range(4)] == [700, 700, 252, 252]


@pytest.mark.parametrize("kind", SPARSE)
@pytest.mark.parametrize(("own_question", "template"), [(100, 0), (0, 400), (60, 300)])
def test_a_later_question_finds_its_document(plan, kind, own_question, template):
    core, documents, ending = Core(plan(kind)), [text(3000), text(3500)], text(template)
    computed(core, [document + text(own_question) + ending for document in documents], max_tokens=5)
    lost = QUESTION_TOKENS + UNIT + 16 if kind == "hybrid" else UNIT
    assert computed(core, [document + text(50) for document in documents]) <= 2 * (50 + lost)


@pytest.mark.parametrize("kind", SPARSE)
def test_the_next_turn_finds_the_answer_before_it(plan, kind):
    core = Core(plan(kind))
    first = core.add(text(1000), max_tokens=1200)
    core.run()
    last_kept = 1920 if kind == "hybrid" else 2176
    assert computed(core, [[*first.all_token_ids, *text(30)]]) == 2230 - last_kept


@pytest.mark.parametrize(("kind", "blocks"), [("window", 700), ("hybrid", 70)])
def test_a_crowded_cache_keeps_the_system_prompt_and_preempts_no_row(plan, kind, blocks):
    core, system = Core(plan(kind), blocks), text(1536)
    assert computed(core, [system + text(300) for _ in range(40)], max_tokens=120) == 1536 + 40 * 300
    assert core.preemptions == 0


@pytest.mark.parametrize(("kind", "blocks"), [("window", 1100), ("hybrid", 110)])
def test_in_a_crowded_cache_a_pipelines_rows_hold_their_documents_for_their_next_questions(plan, kind, blocks):
    core, chance = Core(plan(kind), blocks), random.Random(0)
    questions, waiting, asking = [text(60) for _ in range(3)], [text(3000) for _ in range(24)], {}
    while waiting or asking:
        if waiting and len(asking) < 6:
            document = waiting.pop()
            asking[core.add(document + questions[0], chance.randrange(10, 40))] = document, 1
        core.step()
        for row in [row for row in asking if row.is_finished()]:
            document, asked = asking.pop(row)
            if asked < len(questions):
                asking[core.add(document + questions[asked], chance.randrange(10, 40))] = document, asked + 1
    # The first rows run before the engine knows that they will come back.
    assert core.prompt_tokens < 1.3 * 24 * (3000 + 3 * 60)
    assert (core.preemptions, core.scheduler.kv_cache_manager.usage) == (0, 0)


def test_what_is_kept_for_a_tenant_does_not_tell_how_anothers_prompts_end(plan):
    def second_question(others_ending):
        core, document = Core(plan("hybrid")), text(3000)
        core.add(text(100) + others_ending, cache_salt="other")
        computed(core, [document + ending])
        return computed(core, [document + ending[:290] + text(10)])

    ending = text(300)
    assert second_question(ending) == second_question(text(300))


def test_the_check_of_contents_sees_a_state_that_is_read_before_it_is_written(plan):
    core = Core(plan("hybrid"), blocks=50)
    core.scheduler.kv_cache_manager.block_pool.is_block_unmaterialized = lambda block: False
    with pytest.raises((AssertionError, KeyError)):
        computed(core, [text(700)], samples=2)


@pytest.mark.parametrize(
    ("kind", "tokens_a_block", "costs"),
    [
        ("dense", 64, CacheCosts()),
        ("window", 64 / 6, CacheCosts(window=1024 + 320, windowed_share=pytest.approx(5 / 6))),
        ("sinks", 64 / 2, CacheCosts(window=128 + 320, windowed_share=0.5)),
        ("hybrid", 640, CacheCosts(state_tokens=3 * 640)),
    ],
)
def test_the_cache_is_counted_by_the_groups_that_vllm_makes(plan, kind, tokens_a_block, costs):
    core = object.__new__(EngineCore)
    core.scheduler = Core(plan(kind), blocks=600).scheduler
    layout = Layout.as_described(core.get_kv_cache_group_metadata())
    assert (layout.cache_tokens(600), layout.costs()) == (pytest.approx(600 * tokens_a_block), costs)


@pytest.mark.parametrize(
    ("options", "unit"),
    [
        ({}, 64),
        ({"prefix_match_unit": 128}, 128),
        ({"block_size": 48}, None),
        ({"enable_prefix_caching": False}, None),
        ({"scheduling_policy": "priority"}, None),
        ({"hf_overrides": {"sliding_window": 512}}, None),
    ],
)
def test_a_hybrid_model_matches_inside_its_blocks_where_the_user_and_vllm_allow_it(models, options, unit):
    assert in_the_core(set_up(models["hybrid"], options).config).cache_config.prefix_match_unit == unit


@pytest.mark.parametrize(
    ("rows", "shared", "length"), [(1, 0, 7700), (3, 1000, 8100), (3, 7800, 7900), (3, 7000, 8100)]
)
def test_a_hybrid_model_whose_cache_holds_barely_one_context_runs_every_row(models, rows, shared, length):
    plan = Plan(models["hybrid"])
    _, contexts = kv_cache_utils.get_kv_cache_capacity(plan.config, plan.cache)
    core = Core(plan, blocks=round(plan.cache.num_blocks / contexts) + 1)
    for row in range(rows):
        core.add([5] * shared + [10 + row] * (length - shared), max_tokens=20)
    for _ in range(200):  # Some steps are empty, while a row learns that it must do with less.
        core.step()
    assert [row.num_output_tokens for row in core.rows] == [20] * rows
