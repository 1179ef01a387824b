"""`run` without a function: `--update`, `--cache`, `--no-cache` and `--flat`."""

import json
import signal

import pandas
import pytest

from tests.support import SIM, read_rows, sentences, wait_until, write_rows

ROWS = sentences(40)
RUN = ["run", "in.jsonl", "-o", "out.jsonl", *SIM, "--step-ms", 1, "--progress-interval", 0.05]


@pytest.fixture(autouse=True)
def source(shell):
    write_rows(shell.folder / "in.jsonl", ROWS)


def texts(shell, name="out.jsonl"):
    return [row["text"] for row in sorted(read_rows(shell.folder / name), key=lambda row: row["index"])]


@pytest.mark.parametrize("more", [[], ["--order", "finished"], ["--seed", 1]], ids=str)
def test_an_update_runs_only_the_rows_that_are_new(shell, more):
    shell.call(*RUN, *more)
    edited = [*ROWS[:20:-1], "new row", ROWS[0], *ROWS[:20]]
    write_rows(shell.folder / "in.jsonl", [{"prompt": text, "note": "unused"} for text in edited])
    assert "--update" in shell.call(*RUN, *more, status=2).stderr
    assert "39 answers were reused. 7 tokens" in shell.call(*RUN, *more, "--update").stderr
    assert texts(shell) == edited
    assert "Resuming: 41 rows" in shell.call(*RUN, *more).stderr


def test_an_update_follows_a_change_of_options_or_of_the_model(shell):
    shell.call(*RUN)
    assert "--update" in shell.call(*RUN, "--max-tokens", 2, status=2).stderr
    assert "0 answers were reused" in shell.call(*RUN, "--max-tokens", 2, "--update").stderr
    assert "0 answers were reused" in shell.call(*RUN, "--model", "other", "--update").stderr
    said = shell.call(*RUN, "--update").stderr
    assert "40 answers were reused" in said and "tokens in" not in said
    assert texts(shell) == ROWS


def test_the_answers_are_kept_without_their_inputs(shell):
    shell.call(*RUN, "--max-tokens", 1)
    stored = b"".join(path.read_bytes() for path in shell.folder.glob("out.jsonl.state/**/*") if path.is_file())
    assert b"r7w0" in stored and b"r7w1" not in stored


def test_an_update_reuses_what_an_interrupted_run_had_finished(shell):
    write_rows(shell.folder / "in.jsonl", rows := sentences(300))
    running = shell.start(*RUN, "--step-ms", 5, "--max-num-seqs", 2, "--workers", 1)
    done = wait_until(lambda: running.completed() > 10 and running.completed())
    running.stop(signal.SIGKILL)
    write_rows(shell.folder / "in.jsonl", ["new", *rows])
    reused = int(shell.call(*RUN, "--update").stderr.partition(" answers were reused")[0].split()[-1])
    assert done <= reused < 300 and texts(shell) == ["new", *rows]


def test_equal_rows_keep_their_own_answers_also_when_they_were_appended(shell):
    for count in (2, 3):
        write_rows(shell.folder / "in.jsonl", ["same"] * count)
        shell.call(*RUN)
    write_rows(shell.folder / "in.jsonl", ["new", *["same"] * 4])
    assert "3 answers were reused" in shell.call(*RUN, "--update").stderr


def test_a_failed_check_stays_until_it_is_retried(shell):
    strict = [*RUN, "--max-tokens", 2, "--fail-on", "length", "--limit", 3]
    shell.call(*strict, status=3)
    assert (
        "3 failed, counting any cut off by length. 3 answers were reused"
        in shell.call(*strict, "--update", status=3).stderr
    )
    assert "0 answers were reused" in shell.call(*strict, "--update", "--retry-failed", status=3).stderr


def test_only_restart_discards_the_answers(shell):
    shell.call(*RUN)
    (shell.folder / "out.jsonl").unlink()
    shell.call(*RUN, "--limit", 5)
    assert "40 answers were reused" in shell.call(*RUN, "--update").stderr
    shell.call(*RUN, "--limit", 2, "--restart")
    assert "2 answers were reused" in shell.call(*RUN, "--update").stderr


def test_runs_share_a_cache_with_each_other_and_with_map(shell, pool):
    shared = ["run", "in.jsonl", "--broker", pool.address, "--cache", "cache"]
    together = [shell.start(*shared, "-o", f"{part}.jsonl", "--shard", f"{part}/2") for part in range(2)]
    assert [each.process.wait(60) for each in together] == [0, 0]
    done = shell.call(*shared)
    assert "40 answers were reused" in done.stderr and [row["text"] for row in read_rows(done.stdout)] == ROWS
    assert pool.map("{prompt}", ROWS, cache=shell.folder / "cache").reused == 40


def test_a_batch_file_is_updated_too(shell):
    def line(name, text):
        return {
            "custom_id": name,
            "method": "POST",
            "url": "/v1/completions",
            "body": {"model": "echo", "prompt": text},
        }

    write_rows(shell.folder / "in.jsonl", [line("a", "one"), line("b", "two")])
    shell.call(*RUN)
    write_rows(shell.folder / "in.jsonl", [line("c", "three"), line("renamed", "two")])
    assert "1 answer was reused" in shell.call(*RUN, "--update").stderr
    lines = read_rows(shell.folder / "out.jsonl")
    assert [(each["custom_id"], each["response"]["body"]["choices"][0]["text"]) for each in lines] == [
        ("c", "three"),
        ("renamed", "two"),
    ]


@pytest.mark.parametrize("name", ["out.jsonl", "out.csv", "out.parquet"])
def test_flat_rows_have_a_column_for_each_field_also_after_more_are_appended(shell, name):
    (shell.folder / "schemas.py").write_text("import pydantic\nclass Rating(pydantic.BaseModel):\n    stars: int")
    rows = [{"text": json.dumps({"stars": stars})} for stars in range(3)]
    for count in (2, 3):
        write_rows(shell.folder / "in.jsonl", rows[:count])
        shell.call(*RUN, "-o", name, "--flat", "--json-schema", "schemas.py:Rating")
    path = shell.folder / name
    frame = (
        pandas.DataFrame(read_rows(path)) if name.endswith("l") else getattr(pandas, f"read_{path.suffix[1:]}")(path)
    )
    assert list(frame)[:7] == [
        "index",
        "input.text",
        "text",
        "finish_reason",
        "prompt_tokens",
        "output_tokens",
        "stars",
    ]
    assert list(frame["stars"]) == [0, 1, 2]


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["--update", "--restart"], "only one of"),
        (["--cache", "c", "--no-cache"], "only one of"),
        (["--cache", "in.jsonl"], "is not a folder"),
        (["--update", "-o", "-"], "give the earlier run's -o"),
        (["--id", "prompt"], "goes with --fn"),
    ],
)
def test_options_that_cannot_work_are_refused(shell, words, said):
    assert said in shell.call(*RUN, *words, status=2).stderr


def test_a_run_keeps_the_answers_that_it_took_from_a_cache(shell):
    write_rows(shell.folder / "in.jsonl", ["a b", ""])
    shell.call(*RUN, "--cache", "cache", "-o", "other.jsonl", status=3)
    assert "1 answer was reused" in shell.call(*RUN, "--cache", "cache", status=3).stderr
    shell.call(*RUN, "--retry-failed", "--crash-on", "a", status=3)
    assert texts(shell) == ["a b", None]


def test_a_cache_gets_nothing_that_belongs_to_one_run(shell):
    write_rows(shell.folder / "in.jsonl", ["a b c", "d", ""])
    strict = [*RUN, "--cache", "cache", "--fail-on", "length"]
    shell.call(*strict, "--max-tokens", 2, status=3)
    shell.call(*strict, "--max-tokens", 9, "--retry-failed", status=3)
    assert "3 answers" in shell.call("cache", "cache").stdout  # Two are of the first try, and one is of the retry.
    assert "Resuming: 3 rows" in shell.call(*strict, "--max-tokens", 2, "--crash-on", "a", status=3).stderr
    assert texts(shell) == ["a b c", "d", None]


@pytest.mark.parametrize(
    ("first", "then", "said", "reused"),
    [
        ([], [], "The kept answers are reused", 40),
        (["--no-cache"], ["--no-cache"], "holds no answers, so every row runs again.", 0),
        (["--no-cache"], ["--cache", "cache"], "so every row runs again unless the cache has its answer.", 0),
    ],
)
def test_a_run_whose_output_is_gone_says_whether_it_has_answers(shell, first, then, said, reused):
    shell.call(*RUN, *first)
    (shell.folder / "out.jsonl").unlink()
    stderr = shell.call(*RUN, *then).stderr
    assert said in stderr and f" {reused} answers were reused" in stderr
    assert texts(shell) == ROWS
