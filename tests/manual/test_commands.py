"""The examples that run a file, or look at one."""

import json
import re

import pandas
import pytest

from tests.gateway.rig import said
from tests.manual.pages import all_blocks, runs
from tests.manual.rig import add_inputs, answers, commands, here, run
from tests.support import read_rows, write_rows


@pytest.fixture
def shell(shell):
    add_inputs(shell.folder)
    return shell


def shown_json(section):
    (block,) = (each for each in all_blocks() if (each.section, each.language) == (section, "json"))
    return json.loads(block.code)


@runs("README.md#promptmill", None, "example", None)
def test_the_readmes_command_answers_a_file(shell, example):
    _install, words = example.commands  # test_packaging.py installs the package.
    shell.call(*here(words))
    assert answers(shell) == ["a b"]


@runs("run.md#running-a-file", "example", None)
def test_a_run_writes_the_row_and_the_progress_that_the_pages_show(shell, example):
    done = run(shell, example)
    (row,) = read_rows(shell.folder / "answers.jsonl")
    assert row["text"] == "a b"
    assert row.keys() == shown_json("files.md#output").keys()
    assert json.loads(re.search('{"type".*', done.stderr)[0]).keys() == shown_json("run.md#progress").keys()


@runs("run.md#running-a-file", None, "example")
def test_a_text_is_embedded(shell, example):
    run(shell, example)
    (vector,) = pandas.read_parquet(shell.folder / "vectors.parquet")["embedding"]
    assert any(vector)


@runs("run.md#parameters", "example")
def test_a_row_lists_its_samples(shell, example):
    run(shell, example)
    (row,) = read_rows(shell.folder / "answers.jsonl")
    assert [sample["text"] for sample in row["completions"]] == ["a b"] * 4


@runs("files.md#input-and-output-files", "example")
def test_a_csv_file_becomes_parquet(shell, example):
    run(shell, example)
    assert list(pandas.read_parquet(shell.folder / "labels.parquet")["text"]) == ["Good or bad? a b"]


@runs("files.md#templates", "example")
def test_a_dry_run_shows_the_prompt(shell, example):
    assert "Good or bad? a b" in run(shell, example).stdout


@runs("files.md#several-turns", "example")
def test_each_turn_is_answered(shell, example):
    run(shell, example)
    (row,) = read_rows(shell.folder / "answers.jsonl")
    assert ([turn["text"] for turn in row["answers"]], row["text"]) == (["c", "a b"], "a b")


@runs("files.md#batch-files", "example")
def test_a_batch_file_gives_openais_lines(shell, example):
    run(shell, example)
    assert [said(row) for row in read_rows(shell.folder / "results.jsonl")] == ["a b"]


@runs("files.md#workbooks", "example")
def test_a_sheet_is_read(shell, example):
    run(shell, example)
    assert list(pandas.read_csv(shell.folder / "answers.csv")["text"]) == ["a b"]


@runs("folders.md#a-folder-of-files-on-many-machines", "same_format", "as_parquet")
def test_a_folder_is_rewritten(shell, same_format, as_parquet):
    run(shell, same_format)
    assert answers(shell, "rewritten/texts.jsonl") == ["Rewrite: a b"]
    run(shell, as_parquet)
    assert list(pandas.read_parquet(shell.folder / "answers")["text"]) == ["a b"]


@runs("folders.md#several-tasks", "example")
def test_two_tasks_fill_a_folder(shell, example):
    *_, shown = (shell.call(*words) for words in commands(example))
    assert "has 1 of 1 file." in shown.stdout


@runs("looking.md#a-few-rows-first", "example")
def test_a_sample_is_shown_and_writes_no_output(shell, example):
    assert "output: Sum this up: a b" in run(shell, example).stdout
    assert not (shell.folder / "short.jsonl").exists()


@runs("looking.md#what-has-finished-so-far", "example")
def test_an_output_is_shown(shell, example):
    assert "That is 1 of 2 rows" in run(shell, example).stdout


@runs("looking.md#what-an-edit-has-changed", "example")
def test_two_outputs_are_compared(shell, example):
    assert "share 2 rows, and 1 changed" in run(shell, example).stdout


@runs("reuse.md#resuming-and-reusing-answers", "example")
def test_an_update_runs_only_the_new_row(shell, example):
    run(shell, example.replace(" --update", ""))
    write_rows(shell.folder / "prompts.jsonl", ["c", "a b"])
    assert "1 answer was reused" in run(shell, example).stderr
    assert answers(shell) == ["c", "a b"]


@runs("reuse.md#failed-rows", "example")
def test_a_row_that_was_cut_off_gets_more_tokens(shell, example):
    first, retry = commands(example)
    write_rows(shell.folder / "prompts.jsonl", prompts := ["a b", " ".join(["word"] * 201)])
    assert "1 row done, 1 failed" in shell.call(*first, status=3).stderr
    shell.call(*retry)
    assert answers(shell) == prompts


@runs("reuse.md#the-cache-folder", "example")
def test_a_cache_is_counted_and_keeps_what_is_new_and_small(shell, pool, example):
    shell.call("run", "prompts.jsonl", "-o", "answers.jsonl", "--broker", pool.address, "--cache", "shared-cache")
    count, prune = commands(example)
    assert shell.call(*count).stdout.startswith("1 answer in")
    assert shell.call(*prune).stdout.startswith("Removed 0. 1 answer in")


@runs("engines.md#engine-options", "example")
def test_an_option_reaches_the_engine(shell, example):
    write_rows(shell.folder / "prompts.jsonl", ["a b", " ".join(["word"] * 8193)])
    shell.call(*commands(example)[0], status=3)
    short, long = read_rows(shell.folder / "answers.jsonl")
    assert (short["text"], long["error"]["code"]) == ("a b", "context_length_exceeded")


@runs("engines.md#the-simulated-engine", "example")
def test_the_simulated_engine_needs_no_model(shell, example):
    run(shell, example)
    assert answers(shell) == ["a b"]


@runs("hardware.md#hardware", "example")
def test_a_run_takes_the_gpus_that_it_is_given(shell, example):
    run(shell, example)
    assert answers(shell) == ["a b"]


@runs("speculation.md#drafts-for-long-answers", "example")
def test_a_run_may_ask_for_drafts(shell, example):
    run(shell, example)
    assert answers(shell) == ["a b"]


@runs("tune.md#how-long-will-it-take-and-what-is-faster", "example")
def test_tune_prints_a_command_to_run(shell, example):
    # It reads its own command line, so it needs a process of its own.
    assert "promptmill run prompts.jsonl " in shell.run(*commands(example)[0]).stdout
