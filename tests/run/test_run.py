import csv
import json
import os
import pty
import subprocess
import sys

import pytest

from tests.support import SIM, read_rows, wait_until, write_rows


def test_each_row_gets_its_answer_or_its_error_in_its_own_place(shell):
    rows = [
        {"prompt": "one two three", "id": "007"},
        {"messages": [{"role": "user", "content": "a chat"}]},
        {"prompt_token_ids": [4, 5, 6], "max_tokens": 1},
        {"prompt": ""},
        {"prompt": "a", "sampling_params": {"seed": 2**64}},
        {"prompt": "fine", "note": "\ud800"},
        {"prompt": "\ud800"},
        {"prompt": "x " * 200_000},
        None,
    ]
    write_rows(shell.folder / "in.jsonl", rows)
    done = shell.run("run", "in.jsonl", "-o", "out.jsonl", *SIM, "--max-tokens", 2, status=3)
    out = read_rows(shell.folder / "out.jsonl")
    assert out[0] == {
        "index": 0,
        "input": rows[0],
        "text": "one two",
        "finish_reason": "length",
        "prompt_tokens": 3,
        "output_tokens": 2,
        "error": None,
    }
    assert all(list(row) == list(out[0]) for row in out)
    assert [row["input"] for row in out[:-1]] == rows[:-1]
    assert [row["text"] for row in out] == ["one two", "a chat", "4", None, None, "fine", None, None, None]
    assert out[3]["error"] == {"code": "invalid_request", "message": "line 4: the prompt is empty"}
    assert out[4]["error"]["message"].startswith("line 5: seed")
    assert "200,000 tokens" in out[7]["error"]["message"]
    assert out[8]["error"]["message"].startswith("line 9: ")
    assert "4 rows done, 5 failed, 2 cut off by length" in done.stderr
    assert done.stdout == ""


def test_the_summary_does_not_pass_off_its_own_cut_rows_as_those_of_the_whole_output(shell):
    write_rows(shell.folder / "in.jsonl", ["a b", "c d", "e f"])
    command = ["run", "in.jsonl", "-o", "out.jsonl", *SIM, "--max-tokens", 1]
    assert "2 rows done, 0 failed, 2 cut off by length." in shell.call(*command, "--limit", 2).stderr
    assert "3 rows done, 0 failed, 1 cut off by length in this run." in shell.call(*command).stderr


def test_a_pipe_gets_json_lines_and_progress_lines(shell):
    done = shell.run("run", "--prompt", "a b c", "--prompt", "d", *SIM, "--progress-interval", 0.1)
    assert [row["text"] for row in read_rows(done.stdout)] == ["a b c", "d"]
    last = [json.loads(line) for line in done.stderr.splitlines() if line.startswith("{")][-1]
    assert last.pop("seconds") > 0
    assert last == {
        "type": "queue_progress",
        "completed": 2,
        "queued": 2,
        "unfinished": 0,
        "completed_response_tokens": 4,
        "unfinished_response_tokens": 0,
        "generated_response_tokens": 4,
    }
    assert not list(shell.temporary.iterdir()) and not list(shell.folder.iterdir())


def test_a_terminal_gets_a_bar_and_readable_pairs(shell):
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "promptmill", "run", "--prompt", "hello \x1b[2J there", *SIM, "--step-ms", "200"]
    with subprocess.Popen(command, stdout=theirs, stderr=theirs, env=shell.env | {"TERM": "xterm"}) as process:
        os.close(theirs)
        screen = b""
        with os.fdopen(ours, "rb", buffering=0) as terminal, pytest.raises(OSError):
            while True:
                screen += terminal.read(4096)
    assert process.returncode == 0
    assert b"1/1" in screen and b"tokens/s" in screen and b"queue_progress" not in screen
    assert rb"output: hello \x1b[2J there" in screen


def test_standard_input_is_an_input(shell):
    done = shell.run("run", "-", *SIM, input="first line\nsecond line\n")
    assert [row["text"] for row in read_rows(done.stdout)] == ["first line", "second line"]


def test_a_late_row_that_needs_more_keys_gives_them_to_every_row(shell):
    write_rows(shell.folder / "in.jsonl", [{"prompt": "a"}] * 3000 + [{"prompt": "b", "sampling_params": {"n": 2}}])
    shell.run("run", "in.jsonl", "-o", "out.jsonl", *SIM, "--step-ms", 0)
    out = read_rows(shell.folder / "out.jsonl")
    assert (out[0]["completions"], len(out[-1]["completions"]), len(out)) == (None, 2, 3001)


def test_a_folder_gets_a_file_for_each_input(shell):
    write_rows(shell.folder / "a.jsonl", ["one", "two"])
    (shell.folder / "b.csv").write_text("id,prompt\n007,three\n")
    shell.call("run", "a.jsonl", "b.csv", "-o", "out/", *SIM)
    assert [row["text"] for row in read_rows(shell.folder / "out/a.jsonl")] == ["one", "two"]
    [row] = csv.DictReader((shell.folder / "out/b.csv").read_text().splitlines())
    assert (row["index"], row["input.id"], row["text"]) == ("2", "007", "three")


def test_a_dry_run_shows_prompts_and_faults_without_a_model(shell):
    write_rows(shell.folder / "in.jsonl", [{"q": "sky"}, {"q": "sea", "max_tokens": 0}, [1]])
    shown = shell.call("run", "in.jsonl", "--template", "Why is the {q} blue?", "--dry-run", status=3).stdout
    assert "Why is the sky blue?" in shown
    assert "would fail: line 2: max_tokens" in shown and "would fail: line 3" in shown
    assert shown.endswith("3 rows, of which 2 would fail\n")
    (shell.folder / "steps.py").write_text("async def step(llm, row): ...")
    shown = shell.call("run", "in.jsonl", "--fn", "steps.py:step", "--dry-run", status=3).stdout
    assert "row 0: {'q': 'sky'}" in shown and shown.endswith("3 rows, of which 1 would fail\n")


def test_prompts_are_truncated_on_request(shell):
    done = shell.call("run", "--prompt", "a b c d", *SIM, "--truncate-prompt-tokens", 2)
    assert read_rows(done.stdout)[0]["text"] == "c d"


def test_an_ascii_locale_is_no_obstacle(shell):
    write_rows(shell.folder / "in.jsonl", ["Café"])
    shell.env["PYTHONIOENCODING"] = "ascii"
    assert r"Caf\xe9" in shell.run("run", "in.jsonl", "--dry-run").stdout
    assert read_rows(shell.run("run", "in.jsonl", *SIM).stdout)[0]["text"] == "Café"


def test_other_workers_may_join_a_run(shell):
    worker = shell.start("worker", "--broker", "file:address", *SIM)
    run = ["run", "--prompt", "a b", "--model", "echo", "--workers", 0, "--bind", "tcp://127.0.0.1:*"]
    assert read_rows(shell.run(*run, "--address-file", "address").stdout)[0]["text"] == "a b"
    wait_until(lambda: "Waiting for the broker" in worker.stderr or "Working for" in worker.stderr)


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["in.jsonl", "-o", "in.jsonl"], "is also an input"),
        (["in.jsonl", "-o", "missing/out.jsonl"], "does not exist"),
        (["in.jsonl", "-o", "/proc/out.jsonl"], "cannot write"),
        (["in.jsonl", "-o", "theirs.jsonl"], "--overwrite"),
        (["absent.jsonl"], "absent.jsonl"),
        ([], "--prompt"),
        (["in.jsonl", "--max-token", "5"], "Did you mean --max-tokens"),
        (["in.jsonl", "--frobnicate"], "--frobnicate"),
        (["in.jsonl", "-cc.mode=3"], "no option --compilation-config.mode=3"),
        (["in.jsonl", "-o", "/dev/null", "--order", "finished"], "one local .jsonl file"),
        (["in.jsonl", "--max-tokens", "0"], "--max-tokens: "),
        (["in.jsonl", "--param", "tpo_k=1"], "tpo_k"),
        (["in.jsonl", "--bind", "tcp://0.0.0.0:5557"], "--insecure"),
        (["in.jsonl", "--broker", "tcp://127.0.0.1:1"], "own engines"),
    ],
)
def test_wrong_usage_is_refused_before_anything_starts(shell, words, cause):
    write_rows(shell.folder / "in.jsonl", ["a"])
    (shell.folder / "theirs.jsonl").write_text("precious")
    assert cause in shell.call("run", *words, *SIM, status=2).stderr
    assert sorted(path.name for path in shell.folder.iterdir()) == ["in.jsonl", "theirs.jsonl"]
    assert (shell.folder / "theirs.jsonl").read_text() == "precious"


@pytest.mark.slow
def test_slips_on_the_command_line_are_pointed_out_before_a_model_loads(shell):
    (shell.folder / "in.csv").write_text("product,review\nkettle,good\n")
    (shell.folder / "example.json").write_text('{"sentiment": "string"}')
    dry = ["run", "in.csv", "--dry-run", "--template", r"{{product}} {comment} \boxed{answer} \boxed{{review}}"]
    notes = [line for line in shell.call(*dry).stdout.splitlines() if line.startswith("the template's")]
    assert [note.split()[2] for note in notes] == ["{{product}}", "{comment}"]
    assert "Did you mean --json-schema?" in shell.call(*dry, "--schema", "example.json", status=2).stderr
    assert "is no JSON Schema" in shell.call(*dry, "--json-schema", "example.json", status=2).stderr
    write_rows(shell.folder / "format.json", [{"type": "json_schema", "json_schema": {"schema": {"type": "object"}}}])
    assert "give only its json_schema.schema" in shell.call(*dry, "--json-schema", "format.json", status=2).stderr
    assert "so give --model" in shell.call(*dry, "--dtype", "float32", status=2).stderr


def test_json_that_a_stop_string_cuts_off_is_a_failed_row(shell):
    (shell.folder / "schema.json").write_text('{"type": "object"}')
    prompts = ["--prompt", '{"a": "x END y"}', "--prompt", '{"a": 1} END']
    done = shell.call("run", *prompts, *SIM, "--json-schema", "schema.json", "--stop", "END", status=3)
    cut, whole = read_rows(done.stdout)
    assert (cut["error"]["code"], whole["error"], whole["parsed"]) == ("length", None, {"a": 1})
