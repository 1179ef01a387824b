"""The answers are the record and the output is a view of them, unless it is all that is left."""

import json
import re
import shutil

import pytest

from promptmill import UsageError
from promptmill.data.write.reading_back import read_output
from tests.support import read_rows, sentences, write_rows

ROWS = sentences(20, words=2)
FUNCTIONS = """
async def label(llm, row):
    return {"label": 0, "text": (await llm.chat(row["prompt"])).text}

async def reworded(llm, row):
    return {"label": 0, "text": (await llm.chat("now " + row["prompt"])).text}

async def forgets_to_return(llm, row):
    await llm.chat(row["prompt"])
"""
FUNCTION = ["--fn", "f.py:label"]
plain_and_function = pytest.mark.parametrize("kind", [[], FUNCTION], ids=["plain", "function"])


@pytest.fixture
def run(shell, pool):
    """Runs the rows into out.jsonl, and returns what the command has said."""
    write_rows(shell.folder / "in.jsonl", ROWS)
    (shell.folder / "f.py").write_text(FUNCTIONS)

    def run(*words, source="in.jsonl", status=0):
        return shell.call("run", source, "-o", "out.jsonl", "--broker", pool.address, *words, status=status).stderr

    return run


@pytest.fixture
def output(shell):
    return shell.folder / "out.jsonl"


def kept(shell, folder="out.jsonl.state"):
    return json.loads(shell.call("cache", folder, "--json").stdout)["answers"]


def texts(path):
    return [row["text"] for row in read_output(str(path))]


def tokens_made(said):
    found = re.search(r"(\d+) tokens? in ", said)
    return int(found[1]) if found else 0


@plain_and_function
def test_no_change_to_the_output_deletes_an_answer(shell, run, output, kind):
    run(*kind)
    output.rename(shell.folder / "moved.jsonl")
    assert "--restart gives new ones" in run(*kind, "--limit", 2)
    run(*kind, "-o", "other.csv", "--state", "out.jsonl.state", "--limit", 3)
    output.write_text("edited\n")
    run(*kind, "--overwrite", "--limit", 4)
    assert kept(shell) == 20
    assert tokens_made(run(*kind)) == 0 and texts(output) == ROWS


@plain_and_function
def test_no_cache_drops_only_what_its_own_run_made(shell, run, output, kind):
    run(*kind, "--limit", 5)
    assert tokens_made(run(*kind, "--no-cache")) == 2 * 15
    assert kept(shell) == 5 and texts(output) == ROWS


@plain_and_function
def test_a_restart_reuses_nothing_from_a_cache_and_its_answers_then_stand(shell, run, kind):
    run(*kind, "--cache", "cache")
    assert tokens_made(run(*kind, "--cache", "cache", "--restart")) == 2 * 20
    assert tokens_made(run(*kind, "--cache", "cache", "-o", "other.jsonl")) == 0


@pytest.mark.parametrize("words", [["--max-size", "20"], ["--older-than", "0"], ["--older-than", "0.0"]], ids=" ".join)
def test_a_size_or_an_age_needs_its_unit(shell, run, words):
    run()
    assert "with its unit" in shell.call("cache", "out.jsonl.state", *words, status=2).stderr
    assert kept(shell) == 20


@plain_and_function
def test_an_edit_to_the_same_size_needs_overwrite(run, output, kind):
    run(*kind)
    output.write_text(edited := output.read_text().replace('"r0w0', '"R0W0'))
    assert "has changed since this run wrote it; --overwrite" in run(*kind, status=2)
    assert output.read_text() == edited
    assert tokens_made(run(*kind, "--overwrite")) == 0 and texts(output) == ROWS


def test_a_trace_replaces_only_a_trace(shell, run):
    (precious := shell.folder / "results.jsonl").write_text('{"index": 0, "text": "precious"}\n')
    assert "is not a trace" in run(*FUNCTION, "--trace", precious, status=2)
    assert "precious" in precious.read_text()
    run(*FUNCTION, "--trace", precious, "--overwrite")
    run(*FUNCTION, "--trace", precious)
    assert [line["reused"] for line in read_rows(precious)] == [True] * 20


@pytest.mark.parametrize("more", [[], ["--update"], ["--no-cache"], FUNCTION, [*FUNCTION, "--no-cache"]], ids=" ".join)
def test_a_lower_limit_leaves_a_finished_output_as_it_is(run, output, more):
    run(*more)
    before = output.read_bytes()
    assert "left as it is" in run(*more, "--limit", 2)
    assert output.read_bytes() == before


def test_a_function_that_drops_every_row_is_asked_about_its_return(run, output):
    run(*FUNCTION)
    assert "Is a `return` missing?" in run("--fn", "f.py:forgets_to_return", status=2)
    assert texts(output) == ROWS
    assert "Is a `return` missing?" in run("--fn", "f.py:forgets_to_return", "--overwrite")
    assert texts(output) == []


@pytest.mark.parametrize("name", ["out.jsonl", "out.csv", "out.parquet"])
@pytest.mark.parametrize("kind", [["--update"], FUNCTION], ids=["plain", "function"])
def test_rows_whose_answers_were_pruned_are_carried_over_from_the_output(shell, run, name, kind):
    run(*kind, "-o", name)
    shell.call("cache", f"{name}.state", "--max-size", "0B")
    write_rows(shell.folder / "in.jsonl", edited := ["new row", *ROWS[:2:-1]])
    said = run(*kind, "-o", name)
    assert "17 rows were carried over" in said and tokens_made(said) == 2
    run(*kind, "-o", f"fresh-{name}")
    assert [*read_output(str(shell.folder / name))] == [*read_output(str(shell.folder / f"fresh-{name}"))]
    assert texts(shell.folder / name) == edited


@pytest.mark.parametrize("kind", [["--update"], FUNCTION], ids=["plain", "function"])
def test_the_only_copy_of_a_row_that_the_input_has_lost_is_set_aside(shell, run, output, kind):
    run(*kind)
    before = read_rows(output)
    shell.call("cache", "out.jsonl.state", "--max-size", "0B")
    write_rows(shell.folder / "in.jsonl", ROWS[3:])
    assert "left-out-rows.jsonl" in run(*kind)
    assert read_rows(shell.folder / "out.jsonl.state/left-out-rows.jsonl") == before[:3]
    assert texts(output) == ROWS[3:] and "left-out-rows.jsonl" not in run(*kind)


def test_a_functions_columns_are_carried_over_also_in_finished_order(shell, run, output):
    run(*FUNCTION, "--order", "finished")
    before = read_rows(output)
    shell.call("cache", "out.jsonl.state", "--max-size", "0B")
    assert tokens_made(run(*FUNCTION, "--order", "finished")) == 0
    assert read_rows(output) == sorted(before, key=lambda row: row["index"])


def test_a_retry_after_no_cache_runs_only_the_failed_rows(shell, run, output):
    write_rows(shell.folder / "in.jsonl", ["a", "b c d", "e"])
    strict = ["--fail-on", "length", "--no-cache"]
    run(*strict, "--max-tokens", 2, status=3)
    assert tokens_made(run(*strict, "--max-tokens", 9, "--retry-failed")) == 3
    assert texts(output) == ["a", "b c d", "e"]


@pytest.mark.parametrize(
    ("first", "then"),
    [([], ["--update", "--max-tokens", 1]), (FUNCTION, ["--fn", "f.py:reworded"])],
    ids=["plain", "function"],
)
def test_the_only_copy_is_not_replaced_by_other_rows_without_overwrite(shell, run, output, first, then):
    run(*first)
    shell.call("cache", "out.jsonl.state", "--max-size", "0B")
    assert "may be the only copy" in run(*then, status=2)
    assert texts(output) == ROWS
    run(*then, "--overwrite")
    assert len(texts(output)) == 20 and texts(output) != ROWS


def test_the_output_of_an_input_that_is_gone_stays_until_overwrite(shell, run):
    (shell.folder / "in").mkdir()
    for name in "abc":
        write_rows(shell.folder / f"in/{name}.jsonl", [name])
    folder = [*FUNCTION, "-o", "out/"]
    run(*folder, source="in")
    (shell.folder / "in/c.jsonl").unlink()
    (shell.folder / "out/of-another-task.jsonl").write_text("{}\n")
    assert "out/c.jsonl is from an input that this run does not have. It stays" in run(*folder, source="in")
    assert texts(shell.folder / "out/c.jsonl") == ["c"]
    run(*folder, "--overwrite", source="in")
    left = sorted(path.name for path in (shell.folder / "out").glob("*.jsonl"))
    assert left == ["a.jsonl", "b.jsonl", "of-another-task.jsonl"]


@plain_and_function
def test_a_state_folder_is_complete_and_can_be_a_cache(shell, run, output, kind):
    run(*kind, "-o", "first.jsonl")
    assert tokens_made(run(*kind, "--cache", "first.jsonl.state")) == 0
    shutil.rmtree(shell.folder / "first.jsonl.state")
    output.unlink()
    assert tokens_made(run(*kind)) == 0 and texts(output) == ROWS


def test_a_state_cannot_be_a_url(shell, run, pool):
    assert "a URL cannot hold it" in run("--state", "memory://bucket/state", status=2)
    with pytest.raises(UsageError, match="a URL cannot hold it"):
        pool.map("{prompt}", ROWS, state="memory://bucket/state")
    assert not (shell.folder / "memory:").exists()


def test_rows_are_carried_over_for_an_input_that_can_be_read_only_once(shell, pool, output):
    pool.map("{prompt}", iter(ROWS), output=output)
    shell.call("cache", "out.jsonl.state", "--max-size", "0B")
    rows = pool.map("{prompt}", iter([*ROWS[1:], "new"]), output=output)
    assert [row["text"] for row in rows] == [*ROWS[1:], "new"] and kept(shell) == 1
