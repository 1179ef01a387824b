"""docs/labels.md. To the simulated engine, a word is as likely as it is common in the prompt."""

import re

import pandas
import pytest

from tests.manual.pages import runs
from tests.support import read_rows, write_rows


@runs("labels.md#labels-and-evals", "command")
def test_each_row_gets_its_likeliest_label(shell, command):
    (shell.folder / "reviews.csv").write_text("review\nNegative\nPositive\n")
    command.simulated().run(shell)
    labels = pandas.read_parquet(shell.folder / "labels.parquet")
    assert list(labels["choice"]) == ["Negative", "Positive"]
    assert [sum(probs.values()) for probs in labels["probs"]] == pytest.approx([1, 1])
    assert labels["coverage"].between(0, 1, inclusive="neither").all()


@runs("labels.md#in-python", "program")
def test_the_program_prints_a_label_and_a_score(shell, program):
    label, score = program.simulated().run(shell).splitlines()
    assert label.startswith("Yes {'Yes': 0.5, 'No': 0.5} ")
    assert re.fullmatch(r"-[\d.]+ False 1", score)


@runs("labels.md#ranking-documents", "command")
def test_documents_are_ranked(shell, command):
    write_rows(shell.folder / "searches.jsonl", [{"query": "a", "documents": ["c", "a b"]}])
    command.simulated().run(shell)
    [row] = read_rows(shell.folder / "ranked.jsonl")
    assert row["ranks"] == [2, 1] and row["scores"][0] < row["scores"][1]
