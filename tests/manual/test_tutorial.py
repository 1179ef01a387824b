"""The tutorial's commands, in order and as they are written, on real vLLM."""

import csv
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.manual.pages import runs
from tests.support import MODEL, ROOT, Running, read_rows, wait_until

pytestmark = [pytest.mark.vllm, pytest.mark.slow, pytest.mark.timeout(1500)]


@runs("tutorial.md#1-run-a-file", "first")
@runs("tutorial.md#2-write-a-prompt", "template")
@runs("tutorial.md#3-try-a-few-rows-and-compare", "sample", "compare", "whole")
@runs("tutorial.md#4-get-typed-answers", "schema")
@runs("tutorial.md#5-kill-it-and-resume", "killed", "resumed")
@runs("tutorial.md#6-chain-several-calls", "pipeline")
@runs("tutorial.md#7-edit-it-and-run-again", "edit")
def test_the_tutorial_does_what_it_says(
    shell, first, template, sample, compare, whole, schema, killed, resumed, pipeline, edit
):
    env = shell.env | {"MODEL": MODEL, "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}

    def run(*blocks):
        script = "".join(block.code for block in blocks)
        done = subprocess.run(["bash", "-ec", script], cwd=shell.folder, env=env, capture_output=True, text=True)
        print(done.stdout, done.stderr)
        assert done.returncode == 0
        return done

    def table(name):
        with (shell.folder / name).open(newline="") as file:
            return list(csv.DictReader(file))

    assert [bool(row["text"]) for row in read_rows(run(first).stdout)] == [True] * 6
    assert "Review of a lamp: It broke in a week." in run(template).stdout
    shell.callback(shell.run, "stop")
    looped = run(sample, compare, whole)
    assert re.findall(r"(\d+) answers were reused", looped.stderr)[:4] == ["0", "3", "0", "3"]
    assert [len(row["completions"]) for row in read_rows(shell.folder / "titles.jsonl")] == [2] * 6
    run(schema)
    assert [row["mood"] in ("happy", "unhappy") for row in table("moods.csv")] == [True] * 6

    running = Running(["bash", "-c", f"exec {killed.code.strip()} --progress-interval 0.1"], shell.folder, env)
    shell.callback(running.close)
    wait_until(running.completed, timeout_s=400)
    assert running.stop(signal.SIGINT) == 130
    assert re.search(r"Resuming: [1-5] rows? \w+ already finished", run(resumed).stderr)
    assert [row["error"] for row in read_rows(shell.folder / "stories.jsonl")] == [None] * 6

    assert "probably wrong" not in run(pipeline).stderr
    before = table("replies.csv")
    assert {(row["mood"], bool(row["reply"])) for row in before} == {("positive", False), ("negative", True)}
    assert "6 answers were reused" in run(edit).stderr
    after = table("replies.csv")
    assert [row["mood"] for row in after] == [row["mood"] for row in before]
    assert [row["reply"] for row in after] != [row["reply"] for row in before]


@runs("README.md#promptmill", "scripts", None, None)
def test_the_demo_shows_a_person_answers_and_no_json(scripts):
    demo, _these_tests = scripts.commands
    done = subprocess.run(demo, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert re.search(r"prompt: What is the capital of France\?\noutput: .*Paris", done.stdout)
    assert "5 of 5 rows" in done.stderr
    assert '{"type"' not in done.stderr
