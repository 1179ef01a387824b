"""A list of a user's turns, run as one conversation."""

import pyarrow.parquet
import pytest

from promptmill import UsageError
from tests.run.functions.rig import codes, column, echo
from tests.support import read_rows, write_rows


def said(row):
    return column(row["answers"], "text")


def test_each_turn_follows_the_answer_to_the_one_before(pool, tmp_path):
    rows = [{"talk": {"id": 7, "asks": ["a b c", "d e f", "g"]}, "rule": "Be kind.", "max_tokens": 2}]
    options = {"system_column": "rule", "id": "talk.id", "trace": tmp_path / "trace.jsonl"}
    [row] = pool.map(None, rows, turns_column="talk.asks", **options)
    assert (said(row), row["text"], row["output_tokens"]) == (["a b", "d e", "g"], "g", 5)
    assert column(row["answers"], "finish_reason") == ["length", "length", "stop"]
    last = read_rows(tmp_path / "trace.jsonl")[-1]["messages"]
    assert column(last, "content") == ["Be kind.", "a b c", "a b", "d e f", "d e", "g"]
    assert column(last, "role") == ["system", "user", "assistant", "user", "assistant", "user"]


def test_a_turn_that_fails_ends_only_its_row_which_keeps_the_earlier_answers(pool, tmp_path):
    rows = [{"asks": ["a", "b " * 30_000, "c"]}, {"asks": []}, {"asks": ["d", "e"], "sampling_params": {"n": 2}}]
    pool.map(None, [*rows, {"asks": ["f"]}], turns_column="asks", output=tmp_path / "out.parquet")
    long, _, _, good = found = pyarrow.parquet.read_table(tmp_path / "out.parquet").to_pylist()
    assert codes(found) == ["context_length_exceeded", "invalid_request", "invalid_request", None]
    assert long["error"]["message"].startswith("row 1: turn 2: ")
    assert (said(long), long["text"], said(good)) == (["a"], None, ["f"])


def test_what_cannot_go_with_turns_is_refused(pool):
    with pytest.raises(UsageError, match="leave out -n"):
        pool.map(None, [{"asks": ["a"]}], turns_column="asks", n=2)
    with pytest.raises(UsageError, match="give None"):
        pool.map(echo, [{"asks": ["a"]}], turns_column="asks")


def test_the_command_reuses_every_turn_before_an_edit(pool, shell):
    def run(*words):
        return shell.run("run", "in.jsonl", "--turns-column", "asks", "--broker", pool.address, *words)

    write_rows(shell.folder / "in.jsonl", [{"asks": ["a", "b"]}] * 2)
    assert '"later_turns": ["b"]' in run("--dry-run").stdout
    assert "0 answers were reused. 4 were made." in run("-o", "out.jsonl").stderr
    write_rows(shell.folder / "in.jsonl", [{"asks": ["a", "b"], "note": "new"}, {"asks": ["a", "c"]}])
    assert "3 answers were reused. 1 was made." in run("-o", "out.jsonl").stderr
    assert [said(row) for row in read_rows(shell.folder / "out.jsonl")] == [["a", "b"], ["a", "c"]]
    refused = shell.run("submit", "in.jsonl", "--turns-column", "asks", "--broker", pool.address, status=2)
    assert "promptmill run --broker" in refused.stderr
