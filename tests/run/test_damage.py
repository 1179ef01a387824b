"""Whatever happens to a run's output or its state, it reports success only if the output has every row."""

import contextlib
import errno
import fcntl
import json
import shutil
import signal
import subprocess
import sys

import pytest

from promptmill import data
from promptmill.errors import StateError
from promptmill.run.state import State
from promptmill.run.writing import Writer
from tests.support import SIM, read_rows, sentences, wait_until, write_rows

ROWS = sentences(200)
RUN = ["run", "in.jsonl", *SIM, "--progress-interval", 0.05]
APPENDING = [*RUN, "-o", "out.jsonl", "--order", "finished"]
SLOWLY = ["--step-ms", 5, "--max-num-seqs", 2]


@pytest.fixture(autouse=True)
def source(shell):
    write_rows(shell.folder / "in.jsonl", ROWS)


def answers(path):
    return [row["text"] for row in sorted(read_rows(path), key=lambda row: row["index"])]


def line_count(path):
    return path.read_bytes().count(b"\n") if path.exists() else 0


def harm_meanwhile(running, harm):
    """The run is frozen, so that it cannot end first."""
    running.process.send_signal(signal.SIGSTOP)
    try:
        harm()
    finally:
        running.process.send_signal(signal.SIGCONT)
    return running.process.wait(60)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.glob("*.*")}


HARMS = {
    "replaced": lambda path: subprocess.run(["sed", "-i", "1d", path], check=True),
    "truncated": lambda path: path.write_bytes(b""),
    "edited in place": lambda path: path.write_bytes(path.read_bytes().replace(b"w1", b"XX")),
    "removed": lambda path: path.unlink(),
}


@pytest.mark.parametrize("harm", HARMS)
def test_an_output_that_is_changed_while_it_grows_is_written_again(shell, harm):
    output, running = shell.folder / "out.jsonl", shell.start(*APPENDING, *SLOWLY)
    wait_until(lambda: line_count(output) >= 5)
    assert harm_meanwhile(running, lambda: HARMS[harm](output)) == 0
    assert answers(output) == ROWS
    assert "written again" in running.stderr


def test_the_loss_of_rows_that_were_only_in_the_output_is_a_failure_that_deletes_nothing(shell):
    output = shell.folder / "out.jsonl"
    shell.call(*APPENDING, "--limit", 20)
    first_rows, running = output.read_bytes(), shell.start(*APPENDING, *SLOWLY)
    wait_until(lambda: line_count(output) >= 25)
    assert harm_meanwhile(running, lambda: HARMS["truncated"](output)) == 1
    assert "something else changed out.jsonl" in running.stderr
    output.write_bytes(first_rows)
    shell.call(*APPENDING, "--crash-on", "r")
    assert answers(output) == ROWS


def test_a_file_of_a_folder_that_is_removed_before_the_last_is_written_keeps_its_answers(shell):
    write_rows(shell.folder / "a.jsonl", ["a"])
    words = [RUN[0], "a.jsonl", *RUN[1:], "-o", "out/"]
    running = shell.start(*words, *SLOWLY)
    wait_until((first := shell.folder / "out/a.jsonl").exists)
    assert harm_meanwhile(running, first.unlink) == 1
    shell.call(*words, "--crash-on", "a")
    assert answers(first) + answers(shell.folder / "out/in.jsonl") == ["a", *ROWS]


def test_a_file_that_is_removed_just_as_it_appears_counts_as_changed(tmp_path, monkeypatch):
    output, open_output = tmp_path / "out.jsonl", data.open_output

    @contextlib.contextmanager
    def removed_at_once(*args, **kwargs):
        with open_output(*args, **kwargs) as opened:
            yield opened
        output.unlink()

    monkeypatch.setattr(data, "open_output", removed_at_once)
    with pytest.raises(StateError, match="something else changed"):
        Writer(lambda: iter([]), {"": str(output)}, data.Layout()).write()


def test_a_file_that_appears_at_the_output_during_the_run_is_not_replaced_unasked(shell):
    output, running = shell.folder / "out.jsonl", shell.start(*RUN, "-o", "out.jsonl", *SLOWLY)
    wait_until(running.completed)
    assert harm_meanwhile(running, lambda: output.write_text("theirs")) == 1
    assert output.read_text() == "theirs"
    shell.call(*RUN, "-o", "out.jsonl", "--overwrite", "--crash-on", "r")
    assert answers(output) == ROWS


@pytest.mark.parametrize("output", [["out.jsonl"], ["out.jsonl", "--order", "finished"], ["out/"]])
def test_a_second_run_with_the_same_output_and_another_state_is_refused(shell, output):
    first = shell.start(*RUN, "-o", *output, "--state", "one", *SLOWLY)
    wait_until(first.completed)

    def run_the_second():
        second = shell.call(*RUN, "-o", *output, "--state", "two", "--overwrite", "--max-tokens", 1, status=2)
        assert "another run is writing out" in second.stderr

    assert harm_meanwhile(first, run_the_second) == 0
    assert answers(shell.folder / ("out/in.jsonl" if output == ["out/"] else "out.jsonl")) == ROWS
    assert list(shell.folder.rglob(".*.lock")) == []


def test_runs_of_other_inputs_may_share_an_output_folder(shell):
    write_rows(shell.folder / "a.jsonl", ["a"])
    first = shell.start(*RUN, "-o", "out/", "--state", "one", *SLOWLY)
    wait_until(first.completed)
    assert harm_meanwhile(first, lambda: shell.call("run", "a.jsonl", *SIM, "-o", "out/", "--state", "two")) == 0
    assert answers(shell.folder / "out/a.jsonl") + answers(shell.folder / "out/in.jsonl") == ["a", *ROWS]


def test_a_list_of_chunks_that_is_missing_or_cut_short_is_named_and_nothing_changes(shell):
    words, state = [*RUN, "-o", "out.jsonl"], shell.folder / "out.jsonl.state"
    shell.call(*words, "--limit", 50)
    shell.call(*words, "--limit", 100)
    chunks = state / "input-digests.txt"
    whole = chunks.read_bytes()
    for harm in (lambda: chunks.write_bytes(whole[:-9]), chunks.unlink):
        harm()
        before = contents(state), (shell.folder / "out.jsonl").read_bytes()
        assert "input-digests.txt is missing or cut short" in shell.call(*words, status=1).stderr
        assert (contents(state), (shell.folder / "out.jsonl").read_bytes()) == before
    chunks.write_bytes(whole)
    shell.call(*words)
    assert answers(shell.folder / "out.jsonl") == ROWS


def test_an_answer_with_a_flipped_byte_is_asked_for_again(shell):
    write_rows(shell.folder / "in.jsonl", [*ROWS, ""])
    shell.call(*RUN, "-o", "out.jsonl", status=3)
    [file] = shell.folder.glob("out.jsonl.state/answers/*.db")
    file.write_bytes(file.read_bytes().replace(b"r77w2", b"r77w9"))
    (shell.folder / "out.jsonl").unlink()
    assert " 5 tokens in " in shell.call(*RUN, "-o", "out.jsonl", status=3).stderr
    assert answers(shell.folder / "out.jsonl") == [*ROWS, None]


def test_the_last_progress_line_of_a_resumed_run_counts_only_its_own_tokens(shell):
    running = shell.start(*RUN, "-o", "out.jsonl", *SLOWLY)
    wait_until(lambda: running.completed() >= 10)
    running.stop(signal.SIGINT)
    *_, progress, summary = shell.call(*RUN, "-o", "out.jsonl").stderr.splitlines()
    tokens = json.loads(progress)["generated_response_tokens"]
    assert 0 < tokens <= 5 * (len(ROWS) - 10)
    assert f" {tokens:,} tokens in " in summary


def test_a_run_to_standard_output_goes_on_when_its_temporary_folders_are_removed(shell):
    command = [sys.executable, "-m", "promptmill", "run", "-", *SIM]
    with subprocess.Popen(command, env=shell.env, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as run:
        run.stdin.write(f"{json.dumps({'prompt': 'one', 'padding': 'x' * 30_000})}\n" * 200)
        run.stdin.flush()
        assert json.loads(run.stdout.readline())["text"] == "one"
        for folder in shell.temporary.iterdir():
            shutil.rmtree(folder)
        run.stdin.write('{"prompt": "two"}\n')
        run.stdin.close()
        assert json.loads(run.stdout.readlines()[-1])["text"] == "two"
    assert run.returncode == 0


def test_a_file_system_without_locks_points_to_another_state_folder(tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(fcntl, "flock", refuse)
    with pytest.raises(StateError, match="give --state a folder on a local disk"), State(tmp_path / "state").locked([]):
        pass
    assert not (tmp_path / "state").exists()
