"""A step's result is kept, and is served only while all that the step reaches is the same."""

import random
import threading
from dataclasses import dataclass
from functools import partial

import pytest

from promptmill import UsageError
from tests.run.functions.rig import column, questions
from tests.support import read_rows, write_rows


@pytest.fixture
def results(pool, tmp_path):
    def of(function, rows=1):
        done = pool.map(function, questions(rows), output=tmp_path / "out.jsonl")
        assert done.failed == []
        return column(done, "result")

    return of


def measure(text):
    return {"size": (len(text), 2**70), "raw": b"\xff", "drawn": random.random()}


async def draw_later():
    return random.random()


def test_a_step_is_kept_and_is_the_same_on_a_replay(results):
    def run(text, version=None):
        async def stepping(llm, row):
            return repr([await llm.step(measure, text, version=version), await llm.step(draw_later)])

        return results(stepping)[0]

    assert run("abc") == run("abc")
    assert run("abc").startswith(r"[{'size': [3, 1180591620717411303424], 'raw': b'\xff'")
    assert len({run("abc"), run("xyz"), run("abc", version=2)}) == 3


def test_closures_lambdas_partials_and_methods_are_known_by_what_they_hold(results):
    class Adder:
        def __init__(self, number):
            self.number = number

        def add(self):
            return self.number + random.random()

    def run(number):
        async def stepping(llm, row):
            steps = [lambda: number + random.random(), partial(Adder.add, adder), adder.add]
            return [await llm.step(step) for step in steps]

        adder = Adder(number)
        return results(stepping, rows=3)

    assert run(1) == run(1)
    assert [[int(each) for each in row] for row in run(2)] == [[2, 2, 2]] * 3


def test_the_class_of_an_argument_counts_too(results):
    def run(verdict):
        @dataclass
        class Problem:
            text: str

            def check(self):
                return verdict

        async def stepping(llm, row):
            return await llm.step(lambda problem: problem.check(), Problem("a"))

        return results(stepping)

    assert (run("wrong"), run("right")) == (["wrong"], ["right"])


PIPELINE = """
import pathlib, random
LIMIT = {}
def helper(): return LIMIT + random.random()
def grade(): return helper()
async def graded(llm, row):
    return await llm.step(grade)
{}
"""


def test_a_step_is_the_code_that_was_imported_and_other_edits_rerun_nothing(shell, pool):
    def run():
        shell.run("run", "in.jsonl", "-o", "out.jsonl", "--broker", pool.address, "--fn", "pipeline.py:graded")
        return read_rows(shell.folder / "out.jsonl")[0]["result"]

    write_rows(shell.folder / "in.jsonl", questions(1))
    shell.env["PYTHONDONTWRITEBYTECODE"] = "1"
    edits_itself = f"pathlib.Path(__file__).write_text({PIPELINE.format(2, '')!r})"
    (shell.folder / "pipeline.py").write_text(PIPELINE.format(1, edits_itself))
    first, second = run(), run()
    assert (int(first), int(second)) == (1, 2)
    (shell.folder / "pipeline.py").write_text("# A comment\n" + PIPELINE.format(2, "OTHER = 1"))
    assert run() == second


def test_what_cannot_be_hashed_stops_the_run_unless_the_step_has_a_version(pool):
    async def take():
        return next(numbers)

    async def stepping(llm, row):
        try:
            return await llm.step(take, version=version)
        except Exception:
            return "swallowed"

    numbers, version = (number for number in range(9)), None
    with pytest.raises(UsageError, match=r"take reaches numbers, which is a generator.*`version`"):
        pool.map(stepping, questions(1))
    version = 1
    assert column(pool.map(stepping, questions(1)), "result") == [0]


def test_what_is_no_function_or_no_plain_data_fails_its_row(pool):
    steps = [("text",), (measure, object()), (threading.Lock,)]

    async def stepping(llm, row):
        await llm.step(*steps[row["n"]])

    messages = [row["error"]["message"] for row in pool.map(stepping, [{"n": n} for n in range(3)])]
    for message, words in zip(messages, ["not a str", "an argument of measure", "the result of"], strict=True):
        assert words in message
