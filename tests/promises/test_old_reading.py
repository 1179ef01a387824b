"""A run that release 0.1 began goes on with the reading and the column types that it began with."""

import shutil
from pathlib import Path

import pyarrow.parquet as pq
import pytest

from tests.support import SIM, read_rows

EMBED = ("--task", "embed")
NOT_AGAIN = ("--crash-on", "first")  # the row that the old run finished
STRAY = ["first Größe für Bären", "third île à thé"]
GARBLED = [text.encode().decode("cp1252") for text in STRAY]


@pytest.fixture
def old(shell):
    shutil.copytree(Path(__file__).with_name("old_reading"), shell.folder, dirs_exist_ok=True)
    return shell


def prompts(path):
    return [row["input"].get("prompt") for row in read_rows(path)]


def embeddings(path):
    """Their type, and which rows have one."""
    column = pq.read_table(path)["embedding"]
    return str(column.type.value_type), column.is_valid().to_pylist()


@pytest.mark.parametrize(
    ("name", "as_begun"),
    [
        ("stray.csv", [GARBLED[0], "second isn\u2019t", GARBLED[1]]),
        ("quotes.tsv", ["first one\n2\tand two", 'second 3" nail']),
        ("empty.csv", ["first row", "second row"]),
        ("nulls.parquet", ["first row", "second row"]),
    ],
)
def test_a_half_done_run_keeps_its_rows(old, name, as_begun):
    output = old.folder / f"{Path(name).stem}.jsonl"
    assert "--restart" in old.run("run", name, "-o", output, *SIM, *NOT_AGAIN).stderr
    assert prompts(output) == as_begun


def test_a_restart_reads_the_file_by_todays_rules_and_so_does_its_resume(old):
    for restart in (["--restart"], []):
        said = old.run("run", "stray.csv", "-o", "stray.jsonl", *SIM, *restart, status=3).stderr
        assert "Release 0.1" not in said
        assert prompts(old.folder / "stray.jsonl") == [STRAY[0], None, STRAY[1]]


def test_a_half_done_run_keeps_float64_also_when_rows_are_appended_later(old):
    old.run("run", "texts.jsonl", "-o", "half.parquet", *SIM, *EMBED, *NOT_AGAIN)
    assert embeddings(old.folder / "half.parquet") == ("double", [True] * 2)
    with (old.folder / "texts.jsonl").open("a") as file:
        file.write('"third row"\n')
    old.run("run", "texts.jsonl", "-o", "half.parquet", *SIM, *EMBED, *NOT_AGAIN)
    assert embeddings(old.folder / "half.parquet") == ("double", [True] * 3)


def test_a_finished_run_is_continued_as_it_began(old):
    before = pq.read_table(old.folder / "done.parquet")
    old.run("run", "nulls.parquet", "-o", "done.parquet", *SIM, *EMBED, *NOT_AGAIN)
    assert embeddings(old.folder / "done.parquet") == ("double", [True] * 2)
    assert pq.read_table(old.folder / "done.parquet")[:1].equals(before)


def test_a_run_whose_output_was_removed_starts_over_by_todays_rules(old):
    (old.folder / "done.parquet").unlink()
    with (old.folder / "nulls.parquet").open("rb") as stdin:
        old.run("run", "-", "-o", "done.parquet", *SIM, *EMBED, status=3, stdin=stdin)
    assert embeddings(old.folder / "done.parquet") == ("float", [True, False, True])
