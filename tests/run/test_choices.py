"""`--choices`, and lists of documents to score. On the simulated engine, a prompt's commonest word is its likeliest."""

import csv

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from promptmill import UsageError
from tests.support import SIM, read_rows, wait_until, write_rows

REVIEWS = [{"text": "good good bad", "choice": "mine"}, {"text": ""}, {"text": "bad"}]


def test_each_row_gets_a_choice_and_an_edit_of_the_choices_is_no_resume(shell):
    write_rows(shell.folder / "in.jsonl", REVIEWS)
    command = ["run", "in.jsonl", "-o", "out.jsonl", *SIM, "--template", "{text}", "--chat", "--choices"]
    said = shell.call(*command, "good, bad", status=3).stderr
    good, empty, bad = read_rows(shell.folder / "out.jsonl")
    assert list(good) == list(empty) == ["index", "input", "choice", "probs", "coverage", "prompt_tokens", "error"]
    assert (good["choice"], good["coverage"], bad["choice"]) == ("good", pytest.approx(0.75), "bad")
    assert good["probs"] == pytest.approx({"good": 2 / 3, "bad": 1 / 3})
    assert "probably wrong" not in said and "0 tokens" not in said
    assert "--choices" in shell.call(*command, "Good,Bad", status=2).stderr
    assert "In the first 2 rows, the choices have only" in shell.call(*command, "Good,Bad", "--update", status=3).stderr


def test_a_low_coverage_is_pointed_out_early_although_rows_finish_in_another_order(shell):
    write_rows(shell.folder / "in.jsonl", [{"prompt": f"row{number} " * 100} for number in range(4000)])
    slow = ["--max-num-seqs", "2", "--step-ms", "100"]
    running = shell.start("run", "in.jsonl", "-o", "out.jsonl", *SIM, *slow, "--choices", "Yes,No")
    wait_until(lambda: "In the first 20 rows, the choices have only" in running.stderr)


@pytest.mark.parametrize("flags", [[], ["--flat"]])
def test_a_column_of_choices_in_any_spelling_gives_typed_probabilities(shell, pool, flags):
    cells = ['["a", "b"]', "['b', 'c']", "a, b", "[1, 2]", "a,a", ""]
    with (shell.folder / "in.csv").open("w", newline="") as file:
        csv.writer(file).writerows([["prompt", "options"], *(["b b a 2", cell] for cell in cells)])
    shell.call(
        "run", "in.csv", "-o", "o.parquet", "--broker", pool.address, "--choices-column", "options", *flags, status=3
    )
    table = pq.read_table(shell.folder / "o.parquet")
    assert table["choice"].to_pylist() == ["b", "b", "b", "2", None, None]
    assert table.schema.field("probs").type.field("b").type == table.schema.field("coverage").type == pa.float64()
    repeated, none = (error["message"] for error in table["error"].to_pylist()[4:])
    assert (repeated, none) == ("line 6: the choice 'a' is repeated", "line 7: the row has no choices in 'options'")


def test_a_template_of_map_and_a_submitted_job_take_choices(shell, pool):
    [row] = pool.map("{text}", REVIEWS[:1], choices=["good", "bad"])
    assert (row["choice"], row["input.choice"]) == ("good", "mine")
    shell.call("submit", "--prompt", "a b b", "--choices", "a,b", "--name", "labels", "--broker", pool.address)
    assert [output.choice for output in pool.job("labels").results()] == ["b"]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"choices": "a,,b"}, "^choices: choice 2 of 3 is empty"),
        ({"choices": "a;b"}, "has only 'a;b'; give all in one value with commas"),
        ({"choices": ["a", "a"]}, "'a' is repeated"),
        ({"choices": "a,b", "choices_column": "text"}, "give only one"),
        ({"choices": "a,b", "n": 2}, "leave out the parameter n"),
        ({"choices": "a,b", "task": "embed"}, "leave out task"),
        ({"choices_column": "options"}, "^choices_column"),
    ],
)
def test_choices_that_cannot_work_are_refused(pool, options, cause):
    with pytest.raises(UsageError, match=cause):
        pool.map("{text}", REVIEWS, **options)


@pytest.mark.parametrize("name", ["in.jsonl", "in.csv"])
def test_a_list_of_documents_gets_scores_and_ranks(shell, pool, name):
    lists = [["blue sky", "red fox runs", "red car"], "red fox", [], ["red", ""]]
    if name == "in.csv":
        with (shell.folder / name).open("w", newline="") as file:
            csv.writer(file).writerows([["query", "documents"], *(["red fox", each] for each in lists)])
    else:
        write_rows(shell.folder / name, [{"query": "red fox", "documents": each} for each in lists])
    shell.call("run", name, "-o", "out.parquet", "--task", "score", "--broker", pool.address, status=3)
    three, one, none, empty = pq.read_table(shell.folder / "out.parquet").to_pylist()
    assert three["scores"] == pytest.approx([each.outputs.score for each in pool.score("red fox", lists[0])])
    assert (three["ranks"], one["ranks"]) == ([3, 1, 2], [1])
    assert "the list of documents is empty" in none["error"]["message"]
    assert "document 2 is empty" in empty["error"]["message"]
