"""Models that are loaded on demand, and that take turns on a GPU. The simulated engine accepts any GPU's name."""

import asyncio
import logging
import threading
from contextlib import contextmanager, suppress
from itertools import groupby

import pytest

from promptmill import Client, Pool, PoolError, UsageError
from promptmill.client.transport import connection
from promptmill.launch import pool_models
from promptmill.run.functions import window
from promptmill.worker.supervision.settings import Settings
from promptmill.worker.supervision.sharing import exclude_each_other
from tests.run.functions.rig import column, questions
from tests.support import EXACT, MODEL, read_rows, wait_until, write_rows

SIM = {"engine": "sim", "gpus": "0", "step_ms": 1}


@contextmanager
def two_models(**options):
    with Pool("writer", **SIM | options) as pool:
        pool.add_model("judge", **SIM)
        yield pool


@contextmanager
def loads(pool):
    """The models in the order in which they had workers, with both names wherever two had some at once."""
    seen, over = [], threading.Event()

    def look():
        seen.append("+".join(sorted({worker["model"] for worker in pool.status()["workers"]})))

    def watch():
        while not over.wait(0.05):
            look()

    thread, order = threading.Thread(target=watch), []
    thread.start()
    try:
        yield order
    finally:
        over.set()
        thread.join()
    look()
    order.extend(name for name, _ in groupby(filter(None, seen)))


async def write_and_judge(llm, row):
    story = await llm.chat(row["question"])
    return (await llm.chat(f"Judge {story.text}", model="judge")).text


def verdicts(count):
    return [f"Judge question {number}" for number in range(count)]


@pytest.mark.parametrize("is_kept", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_each_model_is_loaded_once_and_waiting_for_a_turn_is_no_timeout(tmp_path, monkeypatch, is_kept):
    # As for a real model, whose load takes a minute. A busy machine may pause for longer than the simulated one allows.
    monkeypatch.setattr(pool_models, "_LEAST_IDLE_S", 3.0)
    output = tmp_path / "out.jsonl" if is_kept else None
    with two_models(kv_tokens=4000) as pool, loads(pool) as order:
        rows = pool.map(write_and_judge, questions(1000), output=output, row_timeout=30, max_tokens=8)
        assert pool.status()["lost_workers"] == []
    assert column(rows, "result") == verdicts(1000)
    assert order == ["writer", "judge"]


def test_calls_that_end_between_two_looks_at_the_demand_keep_their_model_loaded(monkeypatch):
    monkeypatch.setattr(pool_models, "_LEAST_IDLE_S", 60.0)
    monkeypatch.setattr(pool_models, "_POLL_S", 0.3)
    looks = []
    ask_for_demand = pool_models.PoolModels._ask_for_demand
    monkeypatch.setattr(pool_models.PoolModels, "_ask_for_demand", lambda self: looks.append(1) or ask_for_demand(self))
    with two_models() as pool, Client(pool.address, "judge") as other, other.session() as session:
        pool.generate("a")
        session.add("b")
        looks.clear()
        wait_until(lambda: len(looks) > 2)
        assert [worker["model"] for worker in pool.status()["workers"]] == ["writer"]


def test_a_row_may_ask_both_at_once_and_its_clock_stands_meanwhile():
    async def ask_both(llm, row):
        answers = await asyncio.gather(llm.chat(row["question"]), llm.chat("Judge", model="judge"))
        return [answer.text for answer in answers]

    with two_models() as pool, loads(pool) as order:
        rows = pool.map(ask_both, questions(20), row_timeout=1)
    assert column(rows, "result") == [[f"question {number}", "Judge"] for number in range(20)]
    assert order == ["writer", "judge"]


@pytest.mark.slow
@pytest.mark.parametrize(("limit", "value", "most_rows"), [("TURN_ROWS", 300, 300), ("TURN_BYTES", 50_000, 399)])
def test_the_rows_that_gather_are_bounded(monkeypatch, limit, value, most_rows):
    async def counting(llm, row):
        story = await llm.chat(row["question"])
        gathered.append(gathered[-1] + 1)
        verdict = await llm.chat(f"Judge {story.text}", model="judge")
        gathered.append(gathered[-1] - 1)
        return verdict.text

    gathered = [0]
    monkeypatch.setattr(window, "WINDOW_ROWS", 300)
    monkeypatch.setattr(window, limit, value)
    with two_models(max_num_seqs=8) as pool, loads(pool) as order:
        assert column(pool.map(counting, questions(600)), "result") == verdicts(600)
    assert max(gathered) <= most_rows
    assert order in (["writer", "judge"] * turns for turns in (2, 3, 4))


def test_a_lazy_pool_loads_only_the_models_whose_answers_are_missing(tmp_path):
    async def edited(llm, row):
        return (await llm.chat(f"Rate {(await llm.chat(row['question'])).text}", model="judge")).text

    def run(function):
        with two_models(lazy=True) as pool, loads(pool) as order:
            rows = pool.map(function, questions(20), output=tmp_path / "out.jsonl")
        return order, rows.reused

    assert run(write_and_judge) == (["writer", "judge"], 0)
    assert run(write_and_judge) == ([], 40)
    assert run(edited) == (["judge"], 20)


@pytest.mark.slow
def test_new_weights_outlast_a_swap_and_no_answer_of_the_old_ones_is_reused(tmp_path):
    async def write(llm, row):
        return (await llm.chat(row["question"])).text

    (tmp_path / "weights").mkdir()
    (tmp_path / "weights" / "model.safetensors").write_text("new")
    with two_models(lazy=True) as pool:
        pool.map(write, questions(3), output=tmp_path / "out.jsonl")
        pool.generate("a", model="judge")
        pool.reload_weights(tmp_path / "weights", "second")
        pool.generate("a", model="judge")
        assert pool.map(write, questions(3), output=tmp_path / "out.jsonl").reused == 0
        assert pool.generate("a")[0].weight_version == "second"


@pytest.mark.slow
def test_any_call_of_any_client_loads_its_model():
    with two_models(lazy=True) as pool, Client(pool.address, "judge") as other:
        assert pool.status()["workers"] == []
        assert len(pool.tokenize("two words")) == 2
        assert [output.text for output in other.submit(["stored"]).results()] == ["stored"]
        with pytest.raises(PoolError, match="takes turns"):
            other.collective_rpc("anything")


def test_a_call_says_that_its_model_waits_for_its_turn_or_sleeps(caplog, monkeypatch):
    def says(words, model):
        with Client(pool.address, model) as client, client.session() as session:
            session.add("a")
            wait_until(lambda: words in caplog.text)

    monkeypatch.setattr(connection, "_FIRST_NOTICE_S", 1.5)
    caplog.set_level(logging.WARNING, "promptmill")
    with two_models(step_ms=100) as pool:
        with pool.session() as busy:
            busy.add("a", {"ignore_eos": True, "max_tokens": 2000})
            says("judge (waiting for its turn on the GPUs)", "judge")
            pool.sleep()
        says("writer (asleep until wake_up)", "writer")


@pytest.mark.slow
def test_a_job_with_no_rows_left_is_not_said_to_wait():
    with two_models() as pool, pool.session() as session:
        session.add("a")
        session.get()
        pool.generate("b", model="judge")
        assert [job["waiting_for"] for job in pool.status()["jobs"] if job["model"] == "writer"] == [None]


def test_a_model_that_collective_rpc_may_have_changed_is_not_made_to_take_turns():
    with Pool("writer", **SIM) as pool:
        with suppress(PoolError):
            pool.collective_rpc("update_weights")
        with pytest.raises(UsageError, match="would lose what collective_rpc has changed"):
            pool.add_model("judge", **SIM)


def test_a_lazy_model_that_cannot_start_fails_the_call_with_the_cause():
    with Pool("writer", engine="sim", lazy=True) as pool:
        with pytest.raises(UsageError, match="has writer already"):
            pool.add_model("writer")
        pool.add_model("judge", engine="vllm", load_timeout=0.001)
        with pytest.raises(PoolError, match="could not start"):
            pool.generate("a", model="judge")


@pytest.mark.parametrize(
    ("first", "second", "take_turns"),
    [
        ({"gpus": "0"}, {"gpus": "0"}, True),
        ({"gpus": "0,1"}, {"gpus": "1"}, True),
        ({"gpus": "0"}, {"gpus": "1"}, False),
        ({"gpus": "0,1", "workers": 1}, {"gpus": "1"}, False),
        ({"gpus": "0", "gpu_memory_utilization": 0.6}, {"gpus": "0", "gpu_memory_utilization": 0.3}, False),
        ({"gpus": "0", "gpu_memory_utilization": 0.6}, {"gpus": "0", "gpu_memory_utilization": 0.6}, True),
        ({"gpus": "0"}, {"gpus": "0", "gpu_memory_utilization": 0.1}, True),
        ({"gpus": "0"}, {"base_url": "http://127.0.0.1:1/v1"}, False),
        ({"engine": "sim"}, {"engine": "sim"}, False),
    ],
)
def test_models_take_turns_only_if_they_need_the_same_memory(first, second, take_turns):
    assert exclude_each_other(Settings.of("first", first), Settings.of("second", second)) == take_turns


PIPELINE = """
async def judged(llm, row):
    story = await llm.chat(row["question"], max_tokens=8, temperature=0)
    return (await llm.chat(f"Judge {story.text}", model="judge", max_tokens=8, temperature=0)).text
"""


def test_the_command_adds_a_model_and_a_rerun_loads_neither(shell):
    write_rows(shell.folder / "in.jsonl", questions(20))
    (shell.folder / "p.py").write_text(PIPELINE)
    command = ["run", "in.jsonl", "-o", "out.jsonl", "--model", "writer", "--engine", "sim", "--gpus", "0"]
    added = ["--add-model", "other --served-model-name judge --step-ms 1"]
    said = shell.call(*command, "--fn", "p.py:judged", *added).stderr
    assert said.count("gives its GPUs") == 1
    assert column(read_rows(shell.folder / "out.jsonl"), "result") == verdicts(20)
    assert "gives its GPUs" not in shell.call(*command, "--fn", "p.py:judged", *added).stderr
    assert "--add-model goes with --fn" in shell.call(*command, *added, status=2).stderr
    for wrong, words in {"writer": "has writer already", "": "give a model's name", "a --tp x": "--tp"}.items():
        assert words in shell.call(*command, "--fn", "p.py:judged", "--add-model", wrong, status=2).stderr


@pytest.mark.vllm
@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_real_engines_take_turns_and_the_first_comes_back_with_the_same_answers(tmp_path, monkeypatch):
    async def there_and_back(llm, row):
        first = await llm.chat(row["question"])
        verdict = await llm.chat(f"Is this good? {first.text}", model="judge")
        return {"first": first.text, "verdict": verdict.text, "again": (await llm.chat(row["question"])).text}

    def run():
        with Pool(MODEL, lazy=True, **options) as pool, loads(pool) as order:
            pool.add_model(MODEL, served_model_name="judge", **options)
            rows = pool.map(there_and_back, questions(4), output=tmp_path / "out.jsonl", temperature=0, max_tokens=6)
        return order, list(rows)

    # A worker that is given a GPU does not get the variables for a CPU.
    monkeypatch.setenv("TORCH_COMPILE_DISABLE", "1")
    monkeypatch.setenv("VLLM_CPU_OMP_THREADS_BIND", "nobind")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    options = EXACT | {"gpus": "0", "workers": 1, "kv_cache_memory_bytes": 2**29}
    order, rows = run()
    assert order == [MODEL, "judge", MODEL]
    assert all(row["verdict"] and row["first"] == row["again"] for row in rows)
    assert run() == ([], rows)
