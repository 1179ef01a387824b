"""A finished row keeps its answer when its image can no longer be read."""

import pytest

from tests.support import SIM, read_rows, write_rows

RUN = ["run", "in.jsonl", "-o", "out.jsonl", *SIM, "--step-ms", 1, "--image-column", "image"]
PNG = b"\x89PNG"
FAILING = {"prompt": "z", "image": "never.png"}  # It keeps the run from succeeding in full.


def given(shell, *rows):
    write_rows(shell.folder / "in.jsonl", rows)
    for name in ("a.png", "b.png"):
        (shell.folder / name).write_bytes(PNG)


def output(shell):
    return read_rows(shell.folder / "out.jsonl")


@pytest.mark.parametrize("more", [[], ["--no-cache"], ["--retry-failed"], ["--update"]], ids=str)
def test_a_finished_row_outlasts_its_image(shell, more):
    given(shell, {"prompt": "one", "image": "a.png"}, FAILING)
    shell.call(*RUN, *[word for word in more if word == "--no-cache"], status=3)
    before = output(shell)
    (shell.folder / "a.png").unlink()
    assert "1 row done" in shell.call(*RUN, *more, status=3).stderr
    assert output(shell) == before and "one" in before[0]["text"]
    assert ("0 answers" if "--no-cache" in more else "1 answer") in shell.call("cache", "out.jsonl.state").stdout


def test_equal_requests_keep_their_own_answers_when_one_loses_its_image(shell):
    rows = [{"prompt": "same", "image": name} for name in ("a.png", "b.png", "b.png")]
    given(shell, *rows[:2])
    shell.call(*RUN)
    (shell.folder / "a.png").unlink()
    write_rows(shell.folder / "in.jsonl", rows)
    assert "2 answers were reused" in shell.call(*RUN, "--update").stderr
    assert "3 answers" in shell.call("cache", "out.jsonl.state").stdout


def test_a_row_that_a_retry_finished_outlasts_its_image(shell):
    given(shell, {"prompt": "one two three", "image": "a.png"}, FAILING)
    strict = [*RUN, "--fail-on", "length", "--max-tokens"]
    shell.call(*strict, 1, status=3)
    shell.call(*strict, 99, "--retry-failed", status=3)
    before = output(shell)
    (shell.folder / "a.png").unlink()
    shell.call(*strict, 99, "--retry-failed", status=3)
    assert output(shell) == before and not before[0].get("error")


@pytest.mark.parametrize(
    ("prompt", "more"),
    [("other", ["--update"]), ("one two", ["--update", "--max-tokens", 5]), ("one two", ["--retry-failed"])],
    ids=str,
)
def test_a_row_that_needs_a_new_answer_fails_without_its_image(shell, prompt, more):
    strict = [*RUN, "--fail-on", "length", "--max-tokens", 1]
    given(shell, {"prompt": "one two", "image": "a.png"})
    shell.call(*strict, status=3)
    (shell.folder / "a.png").unlink()
    write_rows(shell.folder / "in.jsonl", [{"prompt": prompt, "image": "a.png"}])
    shell.call(*strict, *more, status=3)
    assert "cannot read the image a.png" in output(shell)[0]["error"]["message"]


def test_a_row_whose_image_has_changed_runs_again_in_an_update(shell):
    given(shell, {"prompt": "one", "image": "a.png"}, FAILING)
    shell.call(*RUN, status=3)
    (shell.folder / "a.png").write_bytes(PNG + b"other")
    assert "its image has changed" in shell.call(*RUN, status=2).stderr
    shell.call(*RUN, "--update", status=3)
    assert "2 answers" in shell.call("cache", "out.jsonl.state").stdout
