"""Release 0.2.0 knew a model by samples of its files, so its answers stand only while no file is newer than they."""

import json
import os
import time

import pytest

from tests.promises.test_migration import copy_of
from tests.run.test_record import tokens_made
from tests.support import SIM, read_rows, write_rows

FINISHED = ["done.jsonl", "--order", "finished", "--template", "Say {text}", "-n", 2, "--limit", 1]
RUNS = {
    "finished": FINISHED,
    "half done": ["out.jsonl", "--seed", 1],
    "function": ["mapped.jsonl", "--fn", "pipeline.py:steps", "--seed", 1, "--limit", 1, "--overwrite"],
}
NOT_AGAIN = ("--crash-on", "first")


def with_a_local_model(shell, written_at):
    """The samples' model is called echo. Here it becomes a folder of that name."""
    (model := copy_of("format2", shell).folder / "echo").mkdir()
    (model / "tokenizer.json").write_text("{}")
    os.utime(model / "tokenizer.json", (written_at, written_at))
    for path in shell.folder.glob("*.state/manifest.json"):
        path.write_text(path.read_text().replace('"--model": "echo"', f'"--model": {json.dumps(str(model))}'))


def run(shell, words, *more, is_refused=False):
    status = 2 if is_refused else 3 * (words[0] == "out.jsonl")  # That input has a row without a prompt.
    return shell.call("run", "in.jsonl", *SIM, "-o", *words, *more, status=status).stderr


def first_text(shell, words):
    row = read_rows(shell.folder / words[0])[0]
    return row.get("loud", "").lower() or row["text"].lower()


@pytest.mark.slow
@pytest.mark.parametrize("words", RUNS.values(), ids=RUNS)
def test_answers_are_taken_over_where_the_files_are_older(shell, words):
    with_a_local_model(shell, written_at=0)
    run(shell, words, *NOT_AGAIN)
    assert first_text(shell, words).endswith("first row")


@pytest.mark.parametrize("words", RUNS.values(), ids=RUNS)
def test_newer_files_are_refused_by_name_until_the_answers_are_adopted(shell, words):
    with_a_local_model(shell, written_at=time.time() + 10**9)
    said = run(shell, words, is_refused=True)
    assert "files are newer" in said and "--allow-mixed adopts" in said
    for more in (["--allow-mixed"], []):
        run(shell, words, *more, *NOT_AGAIN)
        assert first_text(shell, words).endswith("first row")


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["finished", "function"])
def test_an_update_makes_new_answers_in_their_place(shell, kind):
    with_a_local_model(shell, written_at=time.time() + 10**9)
    assert tokens_made(run(shell, RUNS[kind], "--update")) >= 3
    assert tokens_made(run(shell, RUNS[kind])) == 0


def test_the_rows_of_the_first_release_are_carried_over_once_it_has_been_run_again(shell):
    run(copy_of("format1", shell), FINISHED, *NOT_AGAIN)
    write_rows(shell.folder / "in.jsonl", [{"text": "new"}, {"text": "first row"}])
    assert "1 row was carried over" in run(shell, FINISHED[:-2], "--update", *NOT_AGAIN)
    assert sorted(row["text"] for row in read_rows(shell.folder / "done.jsonl")) == ["Say first row", "Say new"]
