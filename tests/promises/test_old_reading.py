"""A run that release 0.1 began, on a file that reads differently now, keeps the rows whose cells are the same."""

import shutil
from pathlib import Path

import pyarrow.parquet as pq
import pytest

from tests.support import SIM, read_rows

EMBED = ("--task", "embed")
NOT_AGAIN = ("--crash-on", "first")  # the row that the old run finished


@pytest.fixture
def old(shell):
    shutil.copytree(Path(__file__).with_name("old_reading"), shell.folder, dirs_exist_ok=True)
    return shell


def answers(path):
    return [row["text"] for row in read_rows(path)]


def embeddings(path):
    """Their type, and which rows have one."""
    column = pq.read_table(path)["embedding"]
    return str(column.type.value_type), column.is_valid().to_pylist()


@pytest.mark.parametrize("name", ["empty.csv", "nulls.parquet"])
def test_a_finished_row_is_taken_over_though_the_file_now_has_another_row(old, name):
    output = old.folder / f"{Path(name).stem}.jsonl"
    old.call("run", name, "-o", output, *SIM, *NOT_AGAIN, status=3)
    assert answers(output) == ["first row", None, "second row"]


@pytest.mark.parametrize(
    ("name", "status", "now", "before"),
    [
        ("stray.csv", 3, ["first Größe für Bären", None, "third île à thé"], "first GrÃ¶ÃŸe fÃ¼r BÃ¤ren"),
        ("quotes.tsv", 0, ['"first one', 'and two"', 'second 3" nail'], "first one 2 and two"),
    ],
)
def test_a_row_that_was_garbled_runs_again_and_its_earlier_result_is_set_aside(old, name, status, now, before):
    output = old.folder / f"{Path(name).stem}.jsonl"
    assert "unmatched-rows.jsonl" in old.call("run", name, "-o", output, *SIM, status=status).stderr
    assert answers(output) == now
    assert answers(Path(f"{output}.state/unmatched-rows.jsonl")) == [before]


def test_a_half_done_run_of_embeddings_gets_todays_type(old):
    old.call("run", "texts.jsonl", "-o", "half.parquet", *SIM, *EMBED, *NOT_AGAIN)
    assert embeddings(old.folder / "half.parquet") == ("float", [True] * 2)


def test_a_finished_run_is_continued_from_a_pipe_with_its_values_unchanged(old):
    [before] = pq.read_table(old.folder / "done.parquet").to_pylist()
    with (old.folder / "nulls.parquet").open("rb") as stdin:
        old.run("run", "-", "-o", "done.parquet", *SIM, *EMBED, *NOT_AGAIN, status=3, stdin=stdin)
    assert embeddings(old.folder / "done.parquet") == ("float", [True, False, True])
    assert pq.read_table(old.folder / "done.parquet").to_pylist()[0] == before


@pytest.mark.parametrize("name", ["whole.jsonl", "whole.csv", "whole.parquet"])
def test_the_rows_of_a_finished_output_are_taken_over_by_their_cells(old, name):
    shutil.copytree(Path(__file__).with_name("old_reading_finished"), old.folder, dirs_exist_ok=True)
    command = ["run", "empty.csv", *SIM, "-n", 2, "--param", "logprobs=1"]
    old.call(*command, "-o", f"fresh-{name}", status=3)
    for _ in range(2):
        assert "tokens in" not in old.call(*command, "-o", name, "--crash-on", "row", status=3).stderr
        assert (old.folder / name).read_bytes() == (old.folder / f"fresh-{name}").read_bytes()
