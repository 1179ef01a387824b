"""A step that is not async runs on the main thread of another process, which can be killed."""

import asyncio
import functools
import os
import signal
import sqlite3
import subprocess
import sys
import threading
import time
from dataclasses import dataclass
from enum import Enum
from pathlib import Path

import numpy
import psutil
import pytest
from pydantic import BaseModel

from promptmill import RequestError, UsageError
from tests.run.functions.rig import codes, column, questions
from tests.run.functions.test_reach import PROGRAMS, step_of
from tests.support import descendants, is_alive, read_rows, wait_until, write_rows


def stepping(function, **options):
    async def each_row(llm, row):
        return await llm.step(function, row["prompt"], **options)

    return each_row


def hang_or_count(text):
    time.sleep(3600 if text.startswith("hang") else 0)
    return len(text)


@pytest.mark.parametrize("limit", [pytest.param("timeout", marks=pytest.mark.slow), "row_timeout"])
def test_of_1000_rows_only_the_64_that_hang_fail(pool, limit):
    before = set(descendants())
    prompts = [f"hang {number}" for number in range(64)] + [f"fine {number}" for number in range(936)]
    if limit == "timeout":
        rows = pool.map(stepping(hang_or_count, timeout=2), prompts)
    else:
        rows = pool.map(stepping(hang_or_count), prompts, row_timeout=2)
    assert codes(rows) == ["timeout"] * 64 + [None] * 936
    assert set(descendants()) <= before


def test_64_steps_that_wait_run_at_once_and_no_more(pool, tmp_path):
    def meet(text):
        Path(folder, str(os.getpid())).touch()
        while len(list(Path(folder).iterdir())) < 64:
            time.sleep(0.2)
        return os.getpid()

    folder = str(tmp_path)
    rows = pool.map(stepping(meet, timeout=60), [str(number) for number in range(100)])
    assert rows.failed == []
    assert len(set(column(rows, "result"))) == 64


def test_a_timeout_kills_what_the_step_has_started_and_can_be_caught(pool, tmp_path):
    def start_and_hang(path):
        child = subprocess.Popen(["sleep", "3600"], start_new_session=True)
        Path(path).write_text(str(child.pid))
        child.wait()

    async def each_row(llm, row):
        try:
            await llm.step(start_and_hang, str(tmp_path / "pid"), timeout=1)
        except TimeoutError as error:
            await asyncio.to_thread(wait_until, lambda: not psutil.pid_exists(int((tmp_path / "pid").read_text())))
            return isinstance(error, RequestError) and error.message

    assert column(pool.map(each_row, ["a"]), "result") == ["the step start_and_hang took over 1 s"]


def end_badly(how):
    if how == "crash":
        os.kill(os.getpid(), signal.SIGKILL)
    if how == "_exit":
        os._exit(7)
    if how == "exit":
        sys.exit(3)
    if how == "interrupt":
        raise KeyboardInterrupt
    if how == "input":
        input()
    return how


def test_a_crash_or_an_exit_fails_only_its_own_row(pool):
    rows = list(pool.map(stepping(end_badly), ["crash", "_exit", "exit", "interrupt", "input", "good", "also good"]))
    assert codes(rows) == ["function_error"] * 5 + [None] * 2
    said = ["killed by SIGKILL", "exited with status 7", "SystemExit: 3", "KeyboardInterrupt", "EOFError"]
    for row, words in zip(rows, said, strict=False):
        assert words in row["error"]["message"]


class UnfairError(Exception):
    def __init__(self, text, *, points):
        super().__init__(f"{text} for {points}")
        self.points = points


def complain(text):
    raise UnfairError(text, points=3)


def test_an_exception_comes_back_as_itself_with_its_line(pool):
    async def each_row(llm, row):
        try:
            await llm.step(complain, row["prompt"])
        except UnfairError as error:
            if row["prompt"] == "caught":
                return error.points
            raise

    caught, raised = pool.map(each_row, ["caught", "raised"])
    assert caught["result"] == 3
    line = complain.__code__.co_firstlineno + 1
    assert raised["error"]["message"].endswith(f"UnfairError: raised for 3 ({__file__}:{line})")


class Level(Enum):
    HIGH = 3


class Verdict(BaseModel):
    points: int


@dataclass
class Grader:
    weights: numpy.ndarray

    @functools.cached_property
    def total(self):
        return int(self.weights.sum())

    def grade(self, text):
        return Verdict(points=self.total * Level.HIGH.value + length(text))


@functools.cache
def length(text):
    return len(text)


def test_classes_tables_and_caches_get_to_the_process(pool):
    rows = pool.map(stepping(Grader(numpy.ones(10_000)).grade), ["a", "bb", "ccc"])
    assert column(rows, "points") == [30_001, 30_002, 30_003]


@pytest.mark.slow
def test_whatever_can_be_hashed_and_has_no_handle_gets_to_a_process(pool):
    async def each_row(llm, row):
        reached = step_of(PROGRAMS[row["prompt"]].replace("@@", "1"))
        return await llm.step(lambda: callable(reached))

    names = [name for name in PROGRAMS if "handle" not in name]
    assert column(pool.map(each_row, names), "result") == [True] * len(names)


def test_processes_draw_different_numbers(pool):
    def draw(text):
        time.sleep(0.1)
        return numpy.random.random()

    assert len(set(column(pool.map(stepping(draw), list("abcdefgh")), "result"))) == 8


SHARED_STATE = {
    "COUNT = 0\ndef step(text):\n global COUNT\n COUNT += 1\n return 1": "changes COUNT",
    "SEEN = set()\ndef step(text): SEEN.add(text); return 1": "changes SEEN",
    "COUNTS = {'all': 0}\ndef step(text): COUNTS['all'] += 1; return 1": "changes COUNTS",
    "TABLE = [0] * 100_000\ndef step(text): TABLE[5] += 1; return 1": "changes TABLE",
    "class Tally: n = 0\ndef step(text): Tally.n += 1; return 1": "changes Tally.n",
    "LOCK = threading.Lock()\ndef step(text):\n with LOCK: return 1": "reaches LOCK, which is a lock",
    "DB = connect()\ndef step(text): return DB.execute('select 1').fetchone()[0]": "reaches DB, which is a Connection",
}


@pytest.mark.parametrize(("source", "said"), SHARED_STATE.items(), ids=SHARED_STATE.values())
def test_a_step_that_shares_state_stops_the_run_and_works_on_a_thread(pool, source, said):
    connect = functools.partial(sqlite3.connect, ":memory:", check_same_thread=False)
    names = {"__name__": "__main__", "threading": threading, "connect": connect}
    exec(source, names)
    with pytest.raises(UsageError, match=f"{said}.*`thread=True`"):
        pool.map(stepping(names["step"]), ["a"])
    assert column(pool.map(stepping(names["step"], thread=True), ["a"]), "result") == [1]


def test_a_table_that_the_rows_change_is_never_served_stale(pool):
    async def each_row(llm, row):
        known.append(row["prompt"])
        return await llm.step(lambda: len(known))

    known = []
    with pytest.raises(UsageError, match="reaches known, which has changed"):
        pool.map(each_row, ["a", "b", "c"], concurrency=1)


def test_threads_that_hang_and_async_steps_time_out_too(pool):
    async def sleep(text):
        await asyncio.sleep(3600)

    def wait(text):
        return text == "fine" or over.wait()

    over = threading.Event()
    try:
        rows = pool.map(stepping(wait, thread=True, timeout=0.5), ["fine"] + ["hang"] * 64 + ["fine"] * 10)
    finally:
        over.set()
    assert codes(rows) == [None] + ["timeout"] * 64 + [None] * 10
    assert codes(pool.map(stepping(sleep, timeout=0.01), ["a"])) == ["timeout"]


@pytest.mark.parametrize("thread", [False, True])
@pytest.mark.parametrize("fails", [False, True])
def test_a_step_that_ends_in_time_is_no_timeout_when_other_code_holds_up_the_loop(pool, tmp_path, thread, fails):
    began, may_end = str(tmp_path / "began"), str(tmp_path / "may-end")

    def wait():
        Path(began).touch()
        while not Path(may_end).exists():
            time.sleep(0.01)
        if fails:
            raise ValueError("its own error")
        return "its own result"

    async def each_row(llm, row):
        step = asyncio.ensure_future(llm.step(wait, thread=thread, timeout=2))
        while not (Path(began).exists() or step.done()):
            await asyncio.sleep(0.01)
        Path(may_end).touch()
        time.sleep(2.2)
        try:
            return await step
        except ValueError as error:
            return str(error)

    assert column(pool.map(each_row, ["a"]), "result") == ["its own error" if fails else "its own result"]


@pytest.mark.parametrize("timeout", [0, -1, "5", float("nan")])
def test_a_wrong_timeout_is_named(pool, timeout):
    assert "timeout: give a number" in pool.map(stepping(len, timeout=timeout), ["a"]).failed[0]["error"]["message"]


SCRIPT = """
import sys
from promptmill import Client
import grading

print("top")
async def each_row(llm, row):
    return await llm.step(lambda: grading.grade(row["prompt"]))
print([row["result"] for row in Client(sys.argv[1]).map(each_row, ["a", "bb"])])
"""


def test_a_script_needs_no_main_guard_and_none_of_its_files_runs_twice(shell, pool):
    (shell.folder / "script.py").write_text(SCRIPT)
    (shell.folder / "grading.py").write_text("print('grading')\nBONUS = 10\ndef grade(text): return len(text) + BONUS")
    assert shell.python("script.py", pool.address).stdout.splitlines() == ["grading", "top", "[11, 12]"]


HANGS = """
import pathlib, subprocess
def hang():
    child = subprocess.Popen(["sleep", "3600"], start_new_session=True)
    pathlib.Path("started").touch()
    child.wait()
async def each_row(llm, row):
    await llm.step(hang)
"""


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL], ids=["SIGINT", "SIGKILL"])
def test_steps_end_with_the_run(shell, pool, number):
    write_rows(shell.folder / "in.jsonl", questions(3))
    (shell.folder / "hangs.py").write_text(HANGS)
    running = shell.start("run", "in.jsonl", "-o", "out.jsonl", "--broker", pool.address, "--fn", "hangs.py:each_row")
    wait_until((shell.folder / "started").exists)
    tree = descendants(running.process.pid)
    assert any(is_alive(each) and each.name() == "sleep" for each in tree)
    running.stop(number)
    wait_until(lambda: not any(map(is_alive, tree)))


VERIFIES = """
from math_verify import parse, verify

def is_right(text, solution):
    return verify(parse(solution), parse(text))

async def as_a_step(llm, row):
    answer = await llm.chat(row["says"])
    return await llm.step(is_right, answer.text, row["solution"], timeout=60) or None

async def inline(llm, row):
    return is_right((await llm.chat(row["says"])).text, row["solution"]) or None
"""


@pytest.mark.parametrize("function", ["inline", pytest.param("as_a_step", marks=pytest.mark.slow)])
def test_math_verify_keeps_exactly_the_right_samples(shell, pool, function):
    """The simulated engine repeats the prompt. Every third answer is wrong, and no right one is spelled as given."""
    says = [rf"It is $\boxed{{\frac{{{2 * n + (n % 3 == 0)}}}{{14}}}}$" for n in range(30)]
    rows = [{"says": text, "solution": rf"$\frac{{{n}}}{{7}}$"} for n, text in enumerate(says)]
    write_rows(shell.folder / "in.jsonl", rows)
    (shell.folder / "verifies.py").write_text(VERIFIES)
    shell.run("run", "in.jsonl", "-o", "out.jsonl", "--broker", pool.address, "--fn", f"verifies.py:{function}")
    assert column(read_rows(shell.folder / "out.jsonl"), "index") == [n for n in range(30) if n % 3]


CALCULATOR = """
import fractions
from math import *
def step(text):
    try:
        return float(eval(text))
    except Exception:
        return 0.0
"""


def test_a_text_for_eval_can_name_what_the_file_has_imported(pool):
    rows = pool.map(stepping(step_of(CALCULATOR)), ["sqrt(16)", "floor(pi)", "fractions.Fraction(1, 2)"])
    assert column(rows, "result") == [4.0, 3.0, 0.5]


WITH_A_POOL = """
from concurrent.futures import ProcessPoolExecutor
class Count:
    def __init__(self, text): self.letters = len(text)
def count(text): return Count(text)
def step(text):
    with ProcessPoolExecutor(1) as processes:
        result = processes.submit(count, text).result()
    return isinstance(result, Count) and result.letters
"""


def test_a_step_can_give_the_users_functions_to_processes_of_its_own(pool):
    assert column(pool.map(stepping(step_of(WITH_A_POOL)), ["abc"]), "result") == [3]


def test_a_module_that_a_step_imports_by_name_can_use_all_of_the_users_others(pool, tmp_path, monkeypatch):
    (tmp_path / "shared_limits.py").write_text("LOW, HIGH = 1, 20")
    (tmp_path / "grader.py").write_text("from shared_limits import HIGH")
    monkeypatch.syspath_prepend(tmp_path)
    step = step_of("import shared_limits\ndef step(name): return __import__(name).HIGH + shared_limits.LOW")
    assert column(pool.map(stepping(step, version=1), ["grader"]), "result") == [21]
