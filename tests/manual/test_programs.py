"""The examples in Python. Each runs in a process of its own, as a reader's would.

The simulated engine cannot follow a schema, so those with one run on real vLLM, in tests/run/functions/test_real.py.
"""

import re

import pandas
import pytest

from tests.manual.pages import runs
from tests.manual.rig import add_inputs, commands, program
from tests.support import read_rows


@pytest.fixture
def printed(shell, pool):
    """Runs an example, and gives what it prints. One that starts no pool takes the name `pool` for granted."""
    add_inputs(shell.folder)
    shell.env["PROMPTMILL_BROKER"] = pool.address

    def printed(example):
        takes_a_pool = "pool." in example.code and "Pool(" not in example.code
        prelude = "import promptmill; pool = promptmill.Client()\n" if takes_a_pool else ""
        (shell.folder / "example.py").write_text(prelude + program(example))
        return shell.python("example.py").stdout

    return printed


def results(text):
    """The column `result` in what a `map` has printed, if no row has failed."""
    assert re.match(r"MapResult\(1 rows, 0 failed", text), text
    return re.findall(r"'result': (.*?), 'error'", text)


@runs("README.md#promptmill", None, None, "example")
def test_the_readmes_pipeline_judges_its_answer(printed, example):
    assert "'verdict': 'Is this right? What is 17 times 3? What is 17 times 3?'" in printed(example)


@runs("python.md#python", "example")
def test_a_pool_completes_a_prompt(printed, example):
    assert printed(example) == "The capital of France is\n"


@runs("python.md#live-calls", "example")
def test_a_chat_is_answered(printed, example):
    assert printed(example) == "Name a colour.\n"


@runs("python.md#answers-as-they-finish", "example")
def test_a_lazy_iterable_is_answered(printed, example):
    assert sorted(printed(example).splitlines()) == [f"{n} Count to {n}:" for n in range(3)]


@runs("python.md#stored-jobs", "example")
def test_a_stored_job_gives_its_metadata_back(printed, example):
    assert printed(example) == "numbers One, two,\nletters A, B,\n"


@runs("python.md#a-job-as-a-queue", "example")
def test_a_queue_is_filled_read_and_trimmed(printed, example):
    assert printed(example) == "One, two,\n"


@runs("python.md#controls", "example")
def test_new_weights_answer(printed, example):
    assert printed(example) == "step-100\n"


@runs("python.md#asyncclient", "example")
def test_an_answer_grows(printed, example):
    assert re.fullmatch(r"(One, ?\n)?(One, two,\n)+", printed(example))


@runs("python.md#coming-from-vllmllm", "example")
def test_vllms_program_runs(printed, example):
    assert printed(example) == "The capital of France is\n"


@runs("looking.md#from-python", "example")
def test_outputs_are_shown_and_compared(printed, example):
    assert printed(example) == "finished 2 0 {}\n2 1\n"


@runs("pipelines.md#pipelines", "function", "command")
@runs("pipelines.md#map", "example")
def test_the_pages_function_runs_from_the_command_and_from_map(shell, printed, function, command, example):
    (shell.folder / "pipeline.py").write_text(function.code)
    shell.run(*commands(command)[0])
    (row,) = pandas.read_parquet(shell.folder / "best.parquet").to_dict("records")
    assert (row["answer"], row["title"]) == ("a b", "Give this a title: a b")
    assert "What is the topic of this? Why is the sky" in printed(example)


@runs("pipelines.md#llm", "example")
def test_an_answer_passes_its_check(printed, example):
    assert results(printed(example)) == ["'Why is the sky blue?'"]


@runs("pipelines.md#a-judge-of-another-model", "example")
def test_a_second_model_judges(shell, printed, example):
    printed(example)
    assert [row["result"] for row in read_rows(shell.folder / "judged.jsonl")] == ["Is this right? What is 17 times 3?"]


@runs("pipelines.md#agent-libraries", "example")
def test_openais_client_makes_a_rows_call(printed, example):
    assert results(printed(example)) == ["'Do you have apples?'"]


@runs("pipelines.md#slow-work", "example")
def test_a_step_tells_a_right_program_from_a_wrong_one(printed, example):
    # The simulated engine repeats its prompt, so the task is also the program.
    assert results(printed(example)) == ["False"]
    solved = example.replace("Write `add(a, b)` in Python.", "from operator import add").replace("=10", "=100")
    assert results(printed(solved)) == ["True"]
