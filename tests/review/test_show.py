"""`show`, as a command and from Python: during a run, after a kill, and at the end."""

import asyncio
import csv
import errno
import json
import signal
from unittest import mock

import pyarrow.parquet
import pytest

import promptmill
from promptmill import data
from promptmill.run.row_store import RowStore
from promptmill.run.tally import Tally
from tests.support import SIM, read_rows, wait_until, write_rows

ROWS = [{"prompt": prompt} for prompt in ("yes", "no", "yes", "", "yes", "no")]
SLOW_ROW = {"prompt": "word " * 3000}


@pytest.fixture
def run(shell, pool):
    def run(*words, rows=ROWS, status=3):
        write_rows(shell.folder / "in.jsonl", rows)
        return shell.call("run", "in.jsonl", "--broker", pool.address, *words, status=status)

    return run


def shown(shell, *words):
    return read_rows(shell.call("show", *words, "--json").stdout)


def done_so_far(output):
    return promptmill.show(output).done if output.with_name(f"{output.name}.state").exists() else 0


def test_it_leads_with_the_counts_the_causes_and_the_spread(shell, run):
    run("-o", "out.jsonl")
    counts, failures, spread, first, *others = shell.call("show", "out.jsonl").stdout.strip().split("\n\n")
    assert counts == "out.jsonl is written.\n5 rows done, 1 failed."
    assert failures.splitlines()[1].split()[:2] == ["1", "invalid_request"]
    assert [line.split()[-3:] for line in spread.splitlines()[1:3]] == [["yes:", "3", "(60%)"], ["no:", "2", "(40%)"]]
    assert (first, len(others)) == ("[0]\nprompt: yes\noutput: yes", 5)
    assert shown(shell, "out.jsonl") == read_rows(shell.folder / "out.jsonl")
    assert [row["index"] for row in shown(shell, "out.jsonl", "--limit", 2)] == [0, 1]
    assert [row["index"] for row in shown(shell, "out.jsonl", "--failed")] == [3]
    assert "That is 2 of 6 rows" in shell.call("show", "out.jsonl", "--limit", 2).stdout


def test_a_plain_run_is_shown_while_it_waits_for_a_row_and_after_a_kill(shell):
    write_rows(shell.folder / "in.jsonl", [SLOW_ROW, *ROWS])
    command = ["run", "in.jsonl", "-o", "out.jsonl", *SIM, "--max-tokens", 3000]
    running, output = shell.start(*command, "--step-ms", 50), shell.folder / "out.jsonl"
    wait_until(lambda: done_so_far(output) == 5, 120)
    rows = promptmill.show(output)
    assert (rows.status, rows.failed, rows.causes) == ("running", 1, {"invalid_request": 1})
    assert [row["index"] for row in rows] == [1, 2, 3, 4, 5, 6]

    running.stop(signal.SIGKILL)
    assert "has stopped after 6 of the 7 input rows" in shell.call("show", "out.jsonl").stdout
    assert [row["index"] for row in shown(shell, "out.jsonl", "--failed")] == [4]
    shell.call("show", "out.jsonl", "-o", "so-far.parquet")
    assert pyarrow.parquet.read_table(shell.folder / "so-far.parquet").to_pylist() == list(rows)

    # A try that is refused leaves the rows as they were.
    write_rows(shell.folder / "in.jsonl", [SLOW_ROW, *ROWS[:-1], {"prompt": "another"}])
    shell.call(*command, status=2)
    assert shown(shell, "out.jsonl") == list(rows)

    [index] = (shell.folder / "out.jsonl.state").glob("*.index")
    index.write_bytes(index.read_bytes()[:30])
    assert "is damaged" in shell.call("show", "out.jsonl", status=1).stderr
    write_rows(shell.folder / "in.jsonl", [SLOW_ROW, *ROWS])
    shell.call(*command, "--step-ms", 0, status=3)
    assert shown(shell, "out.jsonl")[1:] == list(rows)
    assert list((shell.folder / "out.jsonl.state").glob("finished-rows*")) == []


def test_a_function_is_shown_while_it_runs(pool, tmp_path):
    output, seen = tmp_path / "out.csv", []

    async def judge(llm, row):
        if row["n"] == 0:
            seen.append(await asyncio.to_thread(wait_for_the_others))
        if row["n"] == 4:
            raise KeyError("lost")
        return None if row["n"] == 3 else row | {"verdict": "odd" if row["n"] % 2 else "even"}

    def wait_for_the_others():
        wait_until(lambda: done_so_far(output) == 3)
        rows = promptmill.show(output)
        return rows.status, rows.causes, [(row["index"], row["verdict"]) for row in rows], repr(rows)

    pool.map(judge, [{"n": number} for number in range(6)], output=output)
    [(status, causes, rows, text)] = seen
    assert (status, causes) == ("running", {"function_error (KeyError)": 1})
    assert rows == [(1, "odd"), (2, "even"), (4, None), (5, "odd")]
    assert "verdict  odd: 2 (67%)" in text
    assert (promptmill.show(output).status, promptmill.show(output).done) == ("finished", 4)


def test_rows_that_are_appended_are_counted_with_those_before(shell, run, monkeypatch):
    run("-o", "out.jsonl", rows=ROWS[:3], status=0)
    run("-o", "out.jsonl")
    monkeypatch.setattr("promptmill.review.outputs.read_output", None)  # The run's own tally needs no reading.
    rows = promptmill.show(shell.folder / "out.jsonl")
    assert (rows.done, rows.failed) == (5, 1)


@pytest.mark.parametrize("name", ["out.jsonl.gz", "out.csv", "out.parquet", "folder/"])
def test_each_format_gives_the_same_rows_and_the_same_tally_without_its_state(shell, run, name):
    run("-o", "plain.jsonl")
    run("-o", name, "--state", "elsewhere")
    expected = read_rows(shell.folder / "plain.jsonl")
    expected[3]["input"]["prompt"] = None if name == "out.csv" else ""
    assert shown(shell, name) == expected
    summaries = [promptmill.show(shell.folder / each).summary.partition("\n")[2] for each in ("plain.jsonl", name)]
    assert summaries[0] == summaries[1]


def test_an_edited_output_is_counted_again(shell, run):
    run("-o", "out.jsonl")
    write_rows(shell.folder / "out.jsonl", read_rows(shell.folder / "out.jsonl")[:2])
    assert "2 rows done, 0 failed." in shell.call("show", "out.jsonl").stdout


def test_flat_rows_are_written_in_another_format(shell, run):
    run("-o", "out.parquet", "--flat")
    shell.call("show", "out.parquet", "--failed", "-o", "failed.csv")
    with (shell.folder / "failed.csv").open() as file:
        assert [(row["index"], row["error.code"]) for row in csv.DictReader(file)] == [("3", "invalid_request")]


def test_batch_lines_are_shown_by_their_answers(shell):
    body = {"choices": [{"message": {"content": "Paris"}, "finish_reason": "stop"}]}
    responses = [{"status_code": 200, "body": body}, {"status_code": 400, "body": {"error": {"message": "too long"}}}]
    lines = [{"id": f"batch_req_{n}", "custom_id": "q", "response": r, "error": None} for n, r in enumerate(responses)]
    write_rows(shell.folder / "out.jsonl", lines)
    text = shell.call("show", "out.jsonl").stdout
    assert "1 row done, 1 failed." in text and "custom_id: q\noutput: Paris" in text and "error: too long" in text
    assert shown(shell, "out.jsonl", "--failed") == lines[1:]


def test_no_text_can_act_on_the_terminal_or_pass_for_a_row(shell):
    text = "\x1b[2J\n[7]\ud800"
    rows = [{"index": 0, text: text, "error": None}] * 2 + [{"index": 2, "error": {"code": text, "message": text}}]
    write_rows(shell.folder / "out.jsonl", rows)
    printed = repr(promptmill.show(shell.folder / "out.jsonl"))
    assert "\\x1b[2J" in printed and "\x1b" not in printed and "\n[7]" not in printed and printed.encode()


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["missing.jsonl"], "there is no output missing.jsonl"),
        (["in.jsonl"], "in.jsonl is not an output of promptmill"),
        (["in.csv"], "in.csv is not an output of promptmill"),
        (["torn.jsonl"], "cannot read torn.jsonl"),
        (["out.jsonl", "--state", "nowhere"], "there is no folder nowhere"),
        (["out.jsonl", "--limit", "-1"], "--limit"),
        (["out.jsonl", "-o", "out.jsonl", "--overwrite"], "is the output that is being shown"),
        (["out.jsonl", "-o", "in.jsonl"], "in.jsonl exists"),
        (["out.jsonl", "-o", "rows.xlsx"], "end it in .jsonl"),
    ],
)
def test_bad_input_is_refused_by_its_cause(shell, words, cause):
    write_rows(shell.folder / "in.jsonl", ROWS)
    write_rows(shell.folder / "out.jsonl", [{"index": 0, "label": "a", "error": None}])
    (shell.folder / "in.csv").write_text("prompt\nyes\n")
    (shell.folder / "torn.jsonl").write_text('{"index": 0}\n{"ind\n')
    assert cause in shell.call("show", *words, status=2).stderr


def test_a_damaged_state_is_named(shell):
    (shell.folder / "out.jsonl.state").mkdir()
    (shell.folder / "out.jsonl.state" / "manifest.json").write_text("{")
    assert "out.jsonl.state is damaged" in shell.call("show", "out.jsonl", status=1).stderr
    write_rows(shell.folder / "out.jsonl", [{"index": 0, "label": "a"}])
    done = shell.call("show", "out.jsonl")
    assert "out.jsonl.state is damaged" in done.stderr and "1 row done" in done.stdout


def test_a_run_that_an_earlier_release_began_is_not_called_empty(shell):
    (shell.folder / "out.jsonl.state").mkdir()
    (shell.folder / "out.jsonl.state" / "manifest.json").write_text('{"format": 2}')
    assert "an earlier release began out.jsonl" in shell.call("show", "out.jsonl", status=2).stderr


def test_a_tally_tells_labels_from_texts_and_numbers_and_stays_small():
    tally = Tally()
    for start in range(0, 10_000, 500):
        rows = [
            {"essay": "x" * n, "label": "yes" if n % 100 else f"stray {n}", "score": n / 10, "passed": n % 4 == 0}
            for n in range(start, start + 500)
        ]
        tally.add([{"returned": row} for row in rows])
    lines = {" ".join(line.split()) for line in tally.in_words().splitlines()}
    assert lines >= {
        "essay characters: 0 to 9,999, median 5,000, mean 5,000",
        "label yes: 9,900 (99%)",
        "(others): 91 (1%)",
        "score 0 to 1,000, median 500, mean 500",
        "passed false: 7,500 (75%)",
    }
    assert len(json.dumps(tally.columns["essay"].characters.counts)) < 30_000


def test_a_failure_to_write_rows_for_the_journal_also_stops_the_run(monkeypatch):
    store = RowStore(data.Layout(), None)
    store.add([({"index": 0}, False)])
    with monkeypatch.context() as patch, pytest.raises(promptmill.StateError):
        patch.setattr("os.pwrite", mock.Mock(side_effect=OSError(errno.ENOSPC, "No space left on device")))
        store.flush()
    with pytest.raises(promptmill.StateError, match="disk is probably full"):
        next(store.in_input_order())
