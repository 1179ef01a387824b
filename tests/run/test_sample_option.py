"""`run --sample N` and `map(sample=N)`."""

import re
import shutil

import pandas
import pytest

from promptmill import Client, UsageError, diff
from promptmill.data.prompts import images
from tests.run.functions.rig import column, echo, questions
from tests.support import ROOT, SIM, read_rows, write_rows

FUNCTION = "async def ask(llm, row):\n    return (await llm.generate(f\"Say {row['text']}\")).text\n"
TEMPLATE = ["--template", "Say {text}"]
either_kind = pytest.mark.parametrize("kind", [TEMPLATE, ["--fn", "ask.py:ask"]], ids=["plain", "function"])


@pytest.fixture
def run(shell, pool):
    write_rows(shell.folder / "in.jsonl", [{"text": f"row {number}"} for number in range(200)])
    (shell.folder / "ask.py").write_text(FUNCTION)
    return lambda *words, status=0: shell.call("run", *words, "--broker", pool.address, status=status)


def indices(done):
    return [int(index) for index in re.findall(r"^\[(\d+)\]$", done.stdout, re.MULTILINE)]


@either_kind
def test_it_shows_the_same_rows_each_time_and_the_whole_run_reuses_their_answers(shell, run, sent, kind):
    command = ["in.jsonl", "-o", "out.jsonl", *kind]
    first = run(*command, "--sample", 10)
    drawn = indices(first)
    assert len(drawn) == len(sent.take()) == 10 and drawn == sorted(drawn) and drawn[0] < 50 < 150 < drawn[-1]
    assert re.search(rf"\[{drawn[0]}\]\ntext: row {drawn[0]}\n(output|result): Say row {drawn[0]}\n", first.stdout)
    assert run(*command, "--sample", 10).stdout == first.stdout and not sent.take()
    assert set(drawn) < set(indices(run(*command, "--sample", 15))) and len(sent.take()) == 5
    assert not (shell.folder / "out.jsonl").exists()
    run(*command)
    assert (len(sent.take()), len(read_rows(shell.folder / "out.jsonl"))) == (185, 200)


def test_it_fixes_no_setting_and_leaves_a_finished_run_as_it_is(shell, run, sent):
    command = ["in.jsonl", "-o", "out.jsonl"]
    tries = [["--template", "Try {text}", "--max-tokens", 1], ["--fn", "ask.py:ask"], TEMPLATE]
    assert len({tuple(indices(run(*command, *words, "--sample", 3))) for words in tries}) == 1
    run(*command, *TEMPLATE)
    files = [shell.folder / "out.jsonl", *(path for path in shell.folder.glob("out.jsonl.state/*") if path.is_file())]
    before = [path.read_bytes() for path in files]
    sent.take()
    run(*command, "--template", "Now {text}", "--sample", 3, "--overwrite")
    assert [path.read_bytes() for path in files] == before
    run(*command, *TEMPLATE)
    assert len(sent.take()) == 3
    run(*command, "--template", "Now {text}", "--update")
    assert len(sent.take()) == 197


@either_kind
@pytest.mark.parametrize("more", [[], ["--shard", "1/2"], ["-o", "out/"]], ids=["file", "shard", "folder"])
def test_its_rows_have_the_samples_that_the_whole_run_gives_them_also_among_equal_rows(shell, run, sent, kind, more):
    (shell.folder / "in").mkdir()
    for name in "ab":
        rows = [
            {"kind": f"kind {number % 2}", "text": f"text {number % (5 if number % 3 else 50)}"} for number in range(60)
        ]
        write_rows(shell.folder / f"in/{name}.jsonl", rows)
    command = ["in", "-o", "out.jsonl", *kind, "--seed", 1, *more]
    shown = indices(run(*command, "--sample", 12))
    assert len(set(sent.take_seeds())) == 12
    assert "--shard" not in more or all(index % 2 for index in shown)
    # The whole run is continued up to each row of the sample in turn. That very row has its answer already.
    for index in shown[-4:]:
        run(*command, "--limit", index), sent.take()
        run(*command, "--limit", index + 1)
        assert not sent.take(), index


def test_a_sample_that_is_larger_than_the_input_is_all_of_it_with_its_bad_rows(shell, run):
    (shell.folder / "in.jsonl").write_text('{"text": "a"}\n{"text": \n{"text": "\\u001b[2Jb"}\n')
    done = run("in.jsonl", "--sample", 20, status=3)
    assert indices(done) == [0, 1, 2] and "error: line 2: not valid JSON" in done.stdout and "\x1b" not in done.stdout
    assert "With -o, its answers would be kept" in done.stderr
    (shell.folder / "in.jsonl").write_text("")
    assert run("in.jsonl", "--sample", 20).stdout == ""


@pytest.mark.parametrize(
    ("words", "said"),
    [([0], "from 1"), ([-3], "from 1"), (["few"], "not a valid integer"), ([3, "--restart"], "alone")],
)
def test_what_cannot_be_meant_is_refused(shell, run, words, said):
    assert said in run("in.jsonl", "-o", "out.jsonl", "--sample", *words, status=2).stderr
    assert not (shell.folder / "out.jsonl.state").exists()


def test_a_damaged_state_is_named_and_left_as_it_is(shell, run):
    (shell.folder / "out.jsonl.state").mkdir()
    (manifest := shell.folder / "out.jsonl.state/manifest.json").write_text("{")
    assert "is damaged" in run("in.jsonl", "-o", "out.jsonl", "--sample", 3, status=1).stderr
    assert manifest.read_text() == "{"


def test_an_output_that_is_the_only_copy_is_still_carried_over_after_a_sample(shell, run, sent):
    command = ["in.jsonl", "-o", "out.jsonl", *TEMPLATE]
    run(*command)
    shutil.rmtree(shell.folder / "out.jsonl.state/answers")
    run(*command, "--sample", 3)
    sent.take()
    write_rows(shell.folder / "in.jsonl", [{"text": "new"}, *read_rows(shell.folder / "in.jsonl")])
    run(*command, "--update")
    assert len(sent.take()) == 1


def test_an_earlier_releases_state_without_answers_is_left_to_be_migrated_first(shell):
    shutil.copytree(ROOT / "tests/promises/format1", shell.folder, dirs_exist_ok=True)
    said = shell.call("run", "in.jsonl", "-o", "done.jsonl", *SIM, "--sample", 1, status=2).stderr
    assert "once without --sample" in said


def test_few_images_are_read_beside_those_of_the_sample(shell, run, monkeypatch):
    write_rows(shell.folder / "in.jsonl", [{"text": "a", "image": f"{number}.png"} for number in range(2000)])
    read, part = [], {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
    monkeypatch.setattr(images, "image_parts", lambda cell, *_: read.append(cell) or [part])
    assert len(indices(run("in.jsonl", "--image-column", "image", "--sample", 2))) == 2 <= len(read) < 200


@either_kind
def test_two_samples_can_be_saved_and_compared(shell, run, kind):
    for name, most in (("old.jsonl", 3), ("new.jsonl", 1)):
        (shell.folder / name).write_text(run("in.jsonl", *kind, "--max-tokens", most, "--sample", 4, "--json").stdout)
    found = diff(shell.folder / "old.jsonl", shell.folder / "new.jsonl")
    assert (found.rows, found.changed) == (4, 4)


def test_batch_lines_are_shown_as_show_has_them(shell, run):
    line = {"custom_id": "mine", "method": "POST", "url": "/v1/completions", "body": {"prompt": "a b"}}
    write_rows(shell.folder / "in.jsonl", [line])
    assert run("in.jsonl", "--sample", 1).stdout == "[0]\ncustom_id: mine\noutput: a b\n\n"


def test_a_dry_run_and_a_pipe_draw_the_same_rows(shell, run, pool):
    drawn = indices(run("in.jsonl", "--sample", 2))
    assert re.findall(r"row (\d+):", run("in.jsonl", "--sample", 2, "--dry-run").stdout) == [*map(str, drawn)]
    piped = shell.run(
        "run", "-", "--sample", 2, "--broker", pool.address, input=(shell.folder / "in.jsonl").read_text()
    )
    assert indices(piped) == drawn


@pytest.mark.parametrize("fn", ["{question}", echo], ids=["template", "function"])
def test_map_returns_the_sample_and_prints_it_readably(pool, tmp_path, fn):
    output = tmp_path / "out.parquet"
    sample = pool.map(fn, iter(questions(100)), output=output, sample=5)
    drawn = column(sample, "index")
    assert len(drawn) == 5 and not output.exists()
    assert all(f"[{index}]\nquestion: question {index}\n" in str(sample) for index in drawn)
    frame = pandas.DataFrame(questions(100), index=range(1000, 1100))
    assert list(pool.map(fn, frame, sample=5).to_pandas().index) == [1000 + index for index in drawn]
    assert pool.map(fn, questions(100), output=output).reused == 5
    with pytest.raises(UsageError, match=r"^sample: give a whole number"):
        pool.map(fn, questions(100), sample=0.1)


def test_under_a_clients_cache_the_whole_map_reuses_a_sample_too(pool, tmp_path):
    with Client(pool.address, cache=tmp_path) as client:
        assert [client.map(echo, questions(20), sample=size).reused for size in (4, 4, None)] == [0, 4, 4]
