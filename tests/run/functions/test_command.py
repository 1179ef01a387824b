"""`promptmill run --fn`, also through the death of each party."""

import os
import signal

import psutil
import pytest

from tests.run.functions.rig import codes, column, questions
from tests.support import SIM, descendants, read_rows, wait_until, write_rows

RUN = ["run", "in.jsonl", "-o", "out.jsonl", *SIM, "--progress-interval", 0.05, "--fn", "steps.py:three"]
SLOWLY = ["--step-ms", 5, "--max-num-seqs", 4, "--workers", 1]
STEPS = """
from words import LAST

async def three(llm, row):
    text = row["question"]
    for word in ("one", "two", LAST):
        text = (await llm.chat(f"{word} {text}")).text
    return {"answer": text}

def not_async(llm, row): ...
"""
ROWS = 150


@pytest.fixture(autouse=True)
def files(shell):
    write_rows(shell.folder / "in.jsonl", questions(ROWS))
    (shell.folder / "steps.py").write_text(STEPS)
    (shell.folder / "words.py").write_text("LAST = 'three'")


def assert_whole(shell, last="three"):
    expected = [f"{last} two one question {number}" for number in range(ROWS)]
    assert column(read_rows(shell.folder / "out.jsonl"), "answer") == expected


def calls(path, *, reused):
    whole = path.read_text().rpartition("\n")[0]
    return {(line["index"], line["messages"][0]["content"]) for line in read_rows(whole) if line["reused"] == reused}


def test_a_rerun_loads_no_model_until_an_answer_is_missing(shell):
    assert "0 answers were reused. 450 were made." in shell.run(*RUN, "--step-ms", 1).stderr
    assert sorted(path.name for path in (shell.folder / "out.jsonl.state").iterdir()) == [
        "answers",
        "manifest.json",
        "output-contents.bin",
        "output-tally.json",
        "sizes.txt",
    ]
    watched = shell.start(*RUN, "--step-ms", 1)
    seen = set()
    while watched.process.poll() is None:
        seen |= command_words(watched.pid)
    assert "promptmill.broker" in seen and "promptmill.worker" not in seen
    assert "450 answers were reused. 0 were made." in watched.stderr
    (shell.folder / "words.py").write_text("LAST = 'finally'")
    assert "300 answers were reused. 150 were made." in shell.run(*RUN, "--step-ms", 1).stderr
    assert_whole(shell, "finally")


def command_words(pid):
    try:
        return {word for process in descendants(pid) for word in process.cmdline()}
    except psutil.Error:
        return set()


@pytest.mark.parametrize(("number", "status"), [(signal.SIGKILL, -9), (signal.SIGINT, 130), (signal.SIGTERM, 143)])
def test_no_finished_call_is_made_again_after_the_caller_dies(shell, number, status):
    running = shell.start(*RUN, *SLOWLY, "--trace", "first.jsonl")
    wait_until(lambda: running.completed() > 10)
    assert running.stop(number) == status
    assert not (shell.folder / "out.jsonl").exists()
    shell.run(*RUN, "--step-ms", 1, "--trace", "second.jsonl")
    finished = calls(shell.folder / "first.jsonl", reused=False)
    assert 30 < len(finished) < 3 * ROWS and finished <= calls(shell.folder / "second.jsonl", reused=True)
    assert_whole(shell)


@pytest.mark.parametrize("victim", ["promptmill.worker", "promptmill.broker"])
@pytest.mark.slow
def test_it_goes_on_through_the_death_of(shell, victim):
    running = shell.start(*RUN, *SLOWLY)
    wait_until(lambda: running.completed() > 10)
    [process] = [each for each in descendants(running.pid) if victim in each.cmdline() and "-I" not in each.cmdline()]
    os.kill(process.pid, signal.SIGKILL)
    assert running.process.wait(90) == 0, running.stderr
    assert_whole(shell)


def test_it_runs_on_a_shared_pool_with_the_options_as_defaults(shell, pool):
    done = shell.run(
        "run", "in.jsonl", "--broker", pool.address, "--fn", "steps:three", "--max-tokens", 3, "--limit", 2
    )
    assert read_rows(done.stdout) == [
        {"index": number, "question": f"question {number}", "answer": "three two one", "error": None}
        for number in range(2)
    ]


NOISY = """
print("importing")

def checked(text):
    print("checking")
    return text

async def answer(llm, row):
    print("asking")
    return {"answer": await llm.step(checked, row["question"])}

async def misspelt(llm, row):
    return row["qestion"]
"""


def test_what_a_function_prints_stays_out_of_the_rows(shell, pool):
    (shell.folder / "noisy.py").write_text(NOISY)
    command = ["run", "in.jsonl", "--broker", pool.address, "--fn", "noisy.py:answer", "--limit", 2]
    piped = shell.run(*command)
    assert [row["answer"] for row in read_rows(piped.stdout)] == ["question 0", "question 1"]
    assert {"importing", "checking", "asking"} <= set(piped.stderr.split())
    assert {"importing", "checking", "asking"} == set(shell.run(*command, "-o", "out.jsonl").stdout.split())


def test_a_few_rows_that_all_raise_say_why(shell, pool):
    (shell.folder / "noisy.py").write_text(NOISY)
    said = shell.run("run", "in.jsonl", "--broker", pool.address, "--fn", "noisy.py:misspelt", "--limit", 2, status=3)
    assert "KeyError: 'qestion'" in said.stderr.partition("A typical failure: line ")[2]


def test_failed_rows_give_status_3_and_rows_may_be_written_as_they_finish(shell, pool):
    write_rows(shell.folder / "in.jsonl", [*questions(1), {"other": 1}])
    words = [
        "run",
        "in.jsonl",
        "-o",
        "out.jsonl",
        "--broker",
        pool.address,
        "--fn",
        "steps.py:three",
        "--order",
        "finished",
    ]
    assert "1 row done, 1 failed, 0 dropped." in shell.run(*words, status=3).stderr
    assert codes(read_rows(shell.folder / "out.jsonl")) == ["function_error", None]


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["--fn", "steps.py:not_async"], "must be defined with `async def`. For example"),
        (["--fn", "steps.py:thre"], "it defines three, not_async"),
        (["--fn", "steps.py"], "give a file and a name"),
        (["--fn", "missing.py:three"], "there is no file missing.py"),
        (["--fn", "broken.py:three"], "No module named 'nowhere'"),
        (["--template", "{question}"], "leave out --template"),
        (["--id", "missing"], "needs a column 'missing'"),
        (["--trace", "in.jsonl"], "in.jsonl"),
    ],
)
def test_a_mistake_is_refused_before_a_model_loads(shell, words, said):
    (shell.folder / "broken.py").write_text("import nowhere")
    assert said in shell.run(*RUN, *words, status=2).stderr
    assert not (shell.folder / "out.jsonl.state").exists()


def test_a_pipeline_and_a_plain_run_do_not_take_over_each_others_state(shell):
    plain = [*RUN[:-2], "--limit", 2]
    shell.run(*plain)
    assert "no pipeline" in shell.run(*RUN, status=2).stderr
    shell.run(*RUN, "--restart", "--limit", 2)
    assert "holds the answers of a pipeline" in shell.run(*plain, status=2).stderr
