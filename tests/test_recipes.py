"""The recipes. Their programs are run by `test_examples.py`, the harness by `drop_in/`, and Slurm by `deploy/`."""

import re
import shlex

import pandas
import pytest

from tests.gateway.rig import line
from tests.support import ROOT, read_rows, write_rows

PAGE = (ROOT / "docs/recipes.md").read_text()


@pytest.fixture
def run_recipe(shell):
    def run(title):
        command = re.search(rf"## {title}.*?```sh\npromptmill (.*?)```", PAGE, re.DOTALL)[1]
        shell.run(*shlex.split(command.replace("\\\n", " ")), "--engine", "sim")

    return run


def test_each_program_is_one_of_the_examples():
    examples = [
        (ROOT / f"examples/{name}.py").read_text()
        for name in ("best_of_n", "verified_answers", "extraction", "rl_loop")
    ]
    assert re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL) == [each.split('"""\n\n', 1)[1] for each in examples]


def test_labelling(shell, run_recipe):
    (shell.folder / "reviews.csv").write_text("review\nPrice Price\nQuality Quality\n")
    run_recipe("Label")
    labels = pandas.read_parquet(shell.folder / "labels.parquet")
    assert list(labels["choice"]) == ["Price", "Quality"]
    assert [sum(probs.values()) for probs in labels["probs"]] == pytest.approx([1, 1])


def test_embedding(shell, run_recipe):
    (shell.folder / "corpus").mkdir()
    for name in ("a", "b"):
        pandas.DataFrame({"id": [name], "text": ["some words"]}).to_parquet(shell.folder / f"corpus/{name}.parquet")
    run_recipe("Embed")
    [row] = pandas.read_parquet(shell.folder / "vectors/b.parquet").to_dict("records")
    assert (row["id"], str(row["embedding"].dtype), "text" in row) == ("b", "float32", False)


def test_moving_a_batch_job(shell, run_recipe):
    write_rows(shell.folder / "batch.jsonl", [line("first", "a b")])
    run_recipe("Move")
    [row] = read_rows(shell.folder / "results.jsonl")
    assert (row["custom_id"], row["response"]["body"]["choices"][0]["message"]["content"]) == ("first", "a b")


def test_a_readable_run_shows_no_json_even_in_a_pipe(shell):
    done = shell.run("run", "--prompt", "a b", "--model", "echo", "--engine", "sim", "--readable")
    assert done.stdout == "[0]\nprompt: a b\noutput: a b\n\n"
    assert "1 of 1 rows, and 2 tokens." in done.stderr
    assert '{"type"' not in done.stderr
