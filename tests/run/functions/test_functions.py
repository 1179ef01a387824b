"""What becomes of what a function returns, yields and raises."""

import asyncio
import dataclasses
import functools
import json
import threading

import pytest
from pydantic import BaseModel, field_validator

from promptmill import AsyncClient, Client, JobError, Pool, PoolError, RequestError, UsageError
from promptmill.client.cache.fingerprints import PoolFingerprints
from tests.run.functions.rig import codes, column, echo, questions
from tests.support import read_rows, wait_until


class Verdict(BaseModel):
    reason: str
    score: int

    @field_validator("score")
    @classmethod
    def is_not_negative(cls, score):
        assert score >= 0
        return score


@dataclasses.dataclass
class Pair:
    question: str
    length: int


def test_rows_come_back_flat_and_in_input_order(pool):
    async def later_rows_finish_first(llm, row):
        answer = await llm.generate(row["question"], ignore_eos=True, max_tokens=100 - 30 * row["n"])
        return {"words": len(answer.text.split())}

    rows = [{"n": n, "question": "a b"} for n in range(3)]
    assert list(pool.map(later_rows_finish_first, rows)) == [
        {"index": n, "n": n, "question": "a b", "words": 100 - 30 * n, "error": None} for n in range(3)
    ]


@pytest.mark.parametrize(
    ("value", "columns"),
    [
        ({"question": "new", "more": (1, 2)}, {"question": "new", "more": [1, 2]}),
        (Pair("new", 3), {"question": "new", "length": 3}),
        (Verdict(reason="fine", score=2), {"question": "question 0", "reason": "fine", "score": 2}),
        ([1, 2], {"question": "question 0", "result": [1, 2]}),
        (0, {"question": "question 0", "result": 0}),
        ({"error": "mine", "index": 7}, {"question": "question 0", "result.error": "mine", "result.index": 7}),
    ],
)
def test_what_a_function_returns_becomes_columns(pool, value, columns):
    async def give(llm, row):
        return value

    assert list(pool.map(give, questions(1))) == [{"index": 0, **columns, "error": None}]


def test_none_gives_no_row_and_each_yield_gives_one(pool):
    async def split(llm, row):
        for word in (await llm.chat(row["prompt"])).text.split():
            yield None if word == "no" else {"word": word}

    result = pool.map(split, ["a b", "no", "c"])
    assert [(row["index"], row["word"]) for row in result] == [(0, "a"), (0, "b"), (2, "c")]
    assert (len(result), result.dropped) == (3, 1)
    assert repr(result).startswith("MapResult(3 rows, 0 failed, 1 dropped")


def test_an_exception_fails_its_own_row_and_names_the_users_line(pool):
    async def divide(llm, row):
        return 1 / row["n"]

    result = pool.map(divide, [{"n": 1}, {"n": 0}, {"n": 2}])
    assert column(result, "result") == [1.0, None, 0.5]
    [failed] = result.failed
    place = f"{__file__}:{divide.__code__.co_firstlineno + 1}"
    assert failed["error"] == {
        "code": "function_error",
        "message": f"row 2: ZeroDivisionError: division by zero ({place})",
    }


def test_a_call_that_fails_keeps_its_own_code_also_in_a_task_group(pool):
    async def too_long(llm, row):
        async with asyncio.TaskGroup() as group:
            group.create_task(llm.chat(row["prompt"]))

    assert codes(pool.map(too_long, ["word " * 30_000])) == ["context_length_exceeded"]


@pytest.mark.parametrize("error", [SystemExit(1), asyncio.CancelledError(), TimeoutError()])
def test_no_exception_of_one_row_ends_the_others(pool, error):
    async def sometimes(llm, row):
        if row["prompt"] == "bad":
            raise error
        return 1

    assert codes(pool.map(sometimes, ["good", "bad", "good"], row_timeout=60)) == [None, "function_error", None]


def test_a_value_that_cannot_be_written_fails_its_own_row(pool, tmp_path):
    cycle = []
    cycle.append(cycle)

    async def give(llm, row):
        return {"value": [1, object(), cycle, 10**5000, await llm.chat("a")][row["n"]]}

    result = pool.map(give, [{"n": n} for n in range(5)], output=tmp_path / "out.parquet")
    assert codes(result) == [None, *["function_error"] * 4]
    assert "column 'value' cannot be written" in result.failed[0]["error"]["message"]
    assert "such as its `text`" in result.failed[-1]["error"]["message"]


def test_if_the_first_twenty_rows_all_raise_the_run_stops_with_the_traceback(pool, tmp_path):
    async def misspelt(llm, row):
        await llm.chat(row["question"])
        return row["qestion"]

    with pytest.raises(JobError, match=r"(?s)first 20 rows.*in misspelt.*KeyError: 'qestion'") as raised:
        pool.map(misspelt, questions(5000), output=tmp_path / "out.jsonl")
    assert isinstance(raised.value.__cause__, KeyError)
    assert not (tmp_path / "out.jsonl").exists()


def test_twenty_quick_failures_further_down_do_not_stop_the_run(pool):
    async def odd_rows_fail(llm, row):
        assert row["n"] % 2 == 0
        return (await llm.generate("a", ignore_eos=True, max_tokens=50)).text

    assert len(pool.map(odd_rows_fail, [{"n": n} for n in range(100)]).failed) == 50


def plain(llm, row): ...
async def one_argument(row): ...
async def swapped(row, llm): ...


@pytest.mark.parametrize(
    ("function", "words"),
    [(plain, "async def"), (one_argument, r"takes \(row\)"), (swapped, "must take"), (None, "give an")],
)
def test_a_function_that_cannot_work_is_refused_with_an_example(pool, function, words):
    with pytest.raises(UsageError, match=rf"(?s){words}.*For example"):
        pool.map(function, questions(1))


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"max_token": 3}, "Did you mean max_tokens"),
        ({"retries": 1, "temperature": 0}, "temperature 0"),
        ({"concurrency": 0}, "concurrency"),
        ({"row_timeout": -1}, "row_timeout"),
        ({"id": "missing"}, "needs a column 'missing'"),
        ({"schema": int}, "pydantic class"),
        ({"cache": 3}, "path of a folder"),
    ],
)
def test_an_option_that_cannot_work_is_refused(pool, options, words):
    with pytest.raises(UsageError, match=words):
        pool.map(echo, questions(1), **options)


def test_options_are_the_defaults_of_the_calls(pool, tmp_path):
    async def twice(first, llm, row):
        usual, own = await llm.chat(first), await llm.chat(first, max_tokens=3, system=None)
        return {"texts": [usual.text, own.text], "size": len((await llm.embed(first)).outputs.embedding)}

    trace = tmp_path / "trace.jsonl"
    [row] = pool.map(functools.partial(twice, "a b c d"), questions(1), max_tokens=2, system="Be brief.", trace=trace)
    assert (row["texts"], row["size"]) == (["a b", "a b c"], 64)
    usual, own, _ = read_rows(trace)
    assert (column(usual["messages"], "role"), column(own["messages"], "role")) == (["system", "user"], ["user"])
    assert (usual["index"], usual["params"], usual["answers"][0]["text"]) == (0, {"max_tokens": 2}, "a b")


def test_a_schema_gives_an_instance_or_plain_data(pool):
    async def judge(llm, row):
        by_class = await llm.chat(row["prompt"], schema=Verdict, n=2)
        by_dict = await llm.generate(row["prompt"], schema={"type": "object"})
        assert by_class.parsed == by_class.outputs[1].parsed == Verdict(**by_dict.parsed)
        return by_class.parsed

    answers = [json.dumps({"reason": "r", "score": 1}), json.dumps({"reason": "r", "score": -1}), "no JSON"]
    result = pool.map(judge, answers)
    assert (codes(result), column(result, "score")) == ([None, "check_failed", "check_failed"], [1, None, None])


def test_an_answer_is_drawn_again_until_it_passes(pool, tmp_path):
    async def picky(llm, row):
        draws = []
        await llm.chat(
            "a b", check=lambda output: draws.append(output) or len(draws) == row["passes"], retries=2, seed=5
        )
        return len(draws)

    result = pool.map(picky, [{"passes": n} for n in (1, 3, 4)], trace=tmp_path / "trace")
    assert (column(result, "result"), codes(result)) == ([1, 3, None], [None, None, "check_failed"])
    assert "none of 3 draws passed" in result.failed[0]["error"]["message"]
    seeds = [line["seed"] for line in read_rows(tmp_path / "trace") if line["index"] == 1]
    assert seeds[0] == 5 and len(set(seeds)) == 3


def test_an_answer_that_is_cut_off_fails_only_a_call_that_is_checked(pool):
    async def cut(llm, row):
        assert (await llm.chat("a b", max_tokens=1)).text == "a"
        with pytest.raises(RequestError, match="cut off") as raised:
            await llm.chat("a b", max_tokens=1, retries=1)
        return raised.value.code

    assert column(pool.map(cut, questions(1)), "result") == ["check_failed"]


def test_a_row_that_times_out_or_ends_has_its_calls_cancelled():
    endless = {"ignore_eos": True, "max_tokens": 100_000}

    async def linger(llm, row):
        if row["prompt"] == "waits":
            await llm.chat("a", **endless)
        elif row["prompt"] == "leaves":
            tasks.append(asyncio.create_task(llm.chat("a", **endless)))
            await llm.chat("b")
        else:
            await llm.chat("c")
            # This row keeps the map going, so its end is not what empties the engine.
            await asyncio.to_thread(wait_until, lambda: tasks and tasks[0].cancelled() and requests() == 1)
        return 1

    def requests():
        return pool.status()["workers"][0]["requests"]

    tasks = []
    with Pool("echo", engine="sim", workers=1, step_ms=5) as pool:
        assert codes(pool.map(linger, ["waits", "leaves", "watches"], row_timeout=3)) == ["timeout", None, None]
        wait_until(lambda: requests() == 0)


def test_waiting_for_its_turn_does_not_count_against_a_row():
    async def slow(llm, row):
        return (await llm.generate("a", ignore_eos=True, max_tokens=3)).text

    with Pool("echo", engine="sim", workers=1, step_ms=2, max_num_seqs=1) as pool:
        assert pool.map(slow, questions(600), row_timeout=2).failed == []


def test_concurrency_is_the_most_rows_under_way(pool):
    under_way, most = set(), []

    async def counted(llm, row):
        under_way.add(row["question"])
        most.append(len(under_way))
        await llm.chat("a")
        under_way.remove(row["question"])

    pool.map(counted, questions(50), concurrency=7)
    assert max(most) == 7


def test_the_function_runs_on_a_loop_of_its_own_and_may_use_the_client(pool):
    async def blocking(llm, row):
        return pool.generate("a b")[0].text

    async def as_in_a_notebook():
        return pool.map(blocking, questions(1))

    assert column(asyncio.run(as_in_a_notebook()), "result") == ["a b"]


def test_the_async_client_runs_it_on_the_callers_loop(pool, tmp_path):
    async def where(llm, row):
        return {"text": (await llm.chat(row["question"])).text, "thread": threading.get_ident()}

    async def main():
        async with AsyncClient(pool.address) as client:
            return [await client.map(where, questions(3), output=tmp_path / "out.csv") for _ in range(2)]

    first, second = asyncio.run(main())
    assert column(first, "thread") == [threading.get_ident()] * 3
    assert (list(second), second.reused) == (list(first), 3)


def test_a_judge_may_be_another_model_and_an_unknown_one_fails_at_once():
    async def judged(llm, row):
        answer = await llm.chat("a b c")
        return {"workers": [answer.worker, (await llm.chat(answer.text, model=row["prompt"])).worker]}

    with Pool("echo", engine="sim", workers=1, step_ms=1) as pool:
        with pytest.raises(UsageError, match="no option"):
            pool.add_model("judge", nonsense=1)
        pool.add_model("judge", workers=1, step_ms=1)
        models = {worker["id"]: worker["model"] for worker in pool.status()["workers"]}
        [row] = pool.map(judged, ["judge"])
        assert [models[worker] for worker in row["workers"]] == ["echo", "judge"]
        with pytest.raises(JobError, match="no model 'jugde'"):
            pool.map(judged, ["jugde"])
        with pytest.raises(UsageError, match="this pool has judge"):
            pool.add_model("judge")


def test_closing_the_client_ends_a_map(pool):
    async def close(llm, row):
        await llm.chat("a")
        threading.Thread(target=client.close).start()
        await llm.chat("a", ignore_eos=True, max_tokens=19_000)

    with Client(pool.address) as client, pytest.raises(PoolError, match="closed"):
        client.map(close, questions(1))


def test_a_map_whose_client_closes_while_it_waits_on_the_connection_says_so(pool, tmp_path, monkeypatch):
    async def close_and_wait(*_):
        threading.Thread(target=client.close).start()
        await asyncio.Future()

    monkeypatch.setattr(PoolFingerprints, "confirm", close_and_wait)
    with Client(pool.address) as client, pytest.raises(PoolError, match="closed"):
        client.map(echo, questions(1), output=tmp_path / "out.jsonl")
