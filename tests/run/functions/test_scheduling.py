"""A row's later calls come first, and find their prefix. These count tokens and calls, and time nothing."""

import asyncio
import random

import pytest

from promptmill import Pool
from promptmill.protocol.cache_costs import CacheCosts
from promptmill.protocol.rows import Row
from promptmill.run.functions.cache_use import CacheUse
from promptmill.run.functions.row_state import Call, RowState
from promptmill.run.functions.window import BUSY_ROWS
from tests.run.functions.rig import column, questions
from tests.support import wait_until


def document(number, words):
    return " ".join(f"d{number}w{word}" for word in range(words))


async def two_turns(llm, row):
    first = await llm.generate(row["prompt"], ignore_eos=True, max_tokens=20)
    second = await llm.generate(f"{row['prompt']} {first.text} and then", ignore_eos=True, max_tokens=20)
    return {"cached": second.num_cached_tokens / first.num_prompt_tokens}


@pytest.mark.parametrize("workers", [1, 3])
def test_second_turns_find_their_prefix_though_the_input_is_ten_times_the_cache(workers):
    with Pool("echo", engine="sim", workers=workers, step_ms=1, kv_tokens=30_000 // workers) as pool:
        result = pool.map(two_turns, [document(number, 500) for number in range(600)])
    assert sum(column(result, "cached")) / len(result) > 0.7


@pytest.mark.parametrize("fn", ["function", "template"])
def test_first_calls_are_sorted_by_prefix(fn):
    async def ask(llm, row):
        return (await llm.generate(row["prompt"], max_tokens=4)).num_cached_tokens

    prompts = [f"{document(number, 400)} question {question}" for number in range(100) for question in range(6)]
    random.Random(0).shuffle(prompts)
    with Pool("echo", engine="sim", workers=1, step_ms=1, kv_tokens=5000, max_num_batched_tokens=400) as pool:
        pool.map(ask, prompts) if fn == "function" else pool.map("{prompt}", prompts, max_tokens=4)
        totals = wait_for_totals(pool, 600)
    assert totals["cached_tokens"] / totals["prompt_tokens"] > 0.7


def wait_for_totals(pool, completed):
    return wait_until(lambda: (totals := pool.status()["totals"])["completed"] >= completed and totals)


def test_a_row_under_way_goes_before_new_rows():
    async def chain(llm, row):
        for _ in range(3):
            await llm.generate(row["question"], ignore_eos=True, max_tokens=2)
            order.append(row["question"])

    order = []
    with Pool("echo", engine="sim", workers=1, step_ms=2, max_num_seqs=8) as pool:
        pool.map(chain, questions(400))
    under_way = [
        len(set(order[:end])) - sum(order[:end].count(row) == 3 for row in set(order[:end]))
        for end in range(0, 1200, 50)
    ]
    assert max(under_way) < 100


def test_a_new_row_reserves_the_cache_for_all_its_samples_but_for_the_growth_of_only_one():
    def reserved(samples):
        return CacheUse().tokens_with(Call(RowState(None), None, Row(b"", 100, b""), samples, b"", (), None))

    assert reserved(1) > 100
    assert reserved(8) == pytest.approx(reserved(1) + 700)


def test_a_row_reserves_its_states_and_only_a_window_of_its_tokens():
    def reserved(prompt_bytes, **costs):
        use = CacheUse()
        use.costs = CacheCosts(**costs)
        return use.tokens_with(Call(RowState(None), None, Row(b"", 100, b"x" * prompt_bytes), 1, b"", (), None))

    assert reserved(400, state_tokens=1000) == reserved(400) + 3000
    assert reserved(400, window=1000, windowed_share=0.75) == reserved(400)
    assert reserved(40_000, window=1000, windowed_share=0.75) == pytest.approx(750 + reserved(40_000) / 4)


def test_a_row_larger_than_the_cache_runs_and_a_lock_between_rows_does_not_deadlock():
    async def locked(llm, row):
        await llm.generate(row["prompt"], max_tokens=1)
        return 1

    async def lock_first(llm, row):
        for _ in range(2):
            async with lock:
                await locked(llm, row)
        return 1

    lock = asyncio.Lock()
    with Pool("echo", engine="sim", workers=1, step_ms=1, kv_tokens=600) as pool:
        assert column(pool.map(lock_first, [document(number, 550) for number in range(5)]), "result") == [1] * 5


WAITING = []


async def wait_for_many():
    WAITING.append(None)
    while len(WAITING) < BUSY_ROWS:
        await asyncio.sleep(0.01)


def test_a_row_that_waits_for_a_step_gives_up_its_share_of_the_cache():
    async def tool_loop(llm, row):
        first = await llm.generate(row["prompt"], max_tokens=1)
        await llm.step(wait_for_many)
        return (await llm.generate(f"{row['prompt']} {first.text}", max_tokens=1)).text

    with Pool("echo", engine="sim", workers=1, step_ms=1, kv_tokens=2000) as pool:
        assert pool.map(tool_loop, [document(number, 100) for number in range(BUSY_ROWS)]).failed == []


@pytest.mark.slow
def test_a_lazy_input_is_read_only_as_there_is_room(pool):
    def rows():
        for number in range(30_000):
            ahead.append(number - len(done))
            yield "a"

    async def note(llm, row):
        done.append(await llm.generate("a", echo=False) and None)

    ahead, done = [], []
    pool.map(note, rows())
    assert len(done) == 30_000 and max(ahead) < 16_000
