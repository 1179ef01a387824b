"""A finished run's rows may be only in its output, so continuing it must not harm or trust that file."""

import json
import os
import signal
import subprocess

import pandas
import pytest

from tests.support import SIM, read_rows, sentences, wait_until, write_rows

ROWS = sentences(300)
RUN = ["run", "in.jsonl", "-o", "out.jsonl", *SIM, "--progress-interval", 0.05]


@pytest.fixture(autouse=True)
def source(shell):
    write_rows(shell.folder / "in.jsonl", ROWS)


def pilot_and_interruption(shell, *words):
    shell.call(*RUN, *words, "--limit", 5)
    running = shell.start(*RUN, *words, "--step-ms", 10, "--max-num-seqs", 2)
    wait_until(lambda: running.completed() >= 15)
    running.stop(signal.SIGINT)


def without_line(path, number):
    lines = path.read_text().splitlines(keepends=True)
    path.write_text("".join(lines[:number] + lines[number + 1 :]))
    return "".join(lines)


@pytest.mark.parametrize(("name", "read"), [("out.csv", pandas.read_csv), ("out.parquet", pandas.read_parquet)])
def test_columns_that_only_the_first_rows_have_are_kept(shell, name, read):
    write_rows(shell.folder / "in.jsonl", [{"prompt": "a", "sampling_params": {"n": 3}}, "b"])
    shell.call(*RUN, "-o", name, "--limit", 1)
    shell.call(*RUN, "-o", name)
    assert len(json.loads(read(shell.folder / name)["completions"][0])) == 3


def test_an_output_that_was_moved_away_does_not_cost_the_later_rows(shell):
    pilot_and_interruption(shell)
    (shell.folder / "out.jsonl").rename(shell.folder / "pilot.jsonl")
    said = shell.call(*RUN).stderr
    assert int(said.partition(" answers were reused")[0].split()[-1]) >= 15
    assert [row["text"] for row in read_rows(shell.folder / "out.jsonl")] == ROWS


def test_in_finished_order_an_edit_of_the_first_rows_is_noticed(shell):
    pilot_and_interruption(shell, "--order", "finished")
    whole = without_line(output := shell.folder / "out.jsonl", 1)
    assert "has changed" in shell.call(*RUN, "--order", "finished", status=2).stderr
    output.write_text(whole)
    shell.call(*RUN, "--order", "finished")
    assert sorted(row["index"] for row in read_rows(output)) == list(range(300))


def test_a_change_to_an_output_behind_a_url_is_noticed(shell):
    url = f"file://{shell.folder}/out.jsonl"
    shell.call(*RUN, "-o", url, "--limit", 5)
    shell.call(*RUN, "-o", url, "--limit", 7)
    without_line(shell.folder / "out.jsonl", 1)
    assert "has changed" in shell.call(*RUN, "-o", url, status=2).stderr


def test_an_output_of_the_right_size_that_lacks_rows_is_left_alone(shell):
    shell.call(*RUN, "--limit", 5)
    output = shell.folder / "out.jsonl"
    output.write_text(joined := output.read_text().replace("\n", " ", 1))
    assert "has changed" in shell.call(*RUN, status=2).stderr
    assert output.read_text() == joined


def test_a_pool_with_other_weights_under_the_same_name_does_not_continue_a_run(shell):
    def run_on(weights, *words, status=0):
        engine = ["--engine", "sim", "--model", weights, "--served-model-name", "m"]
        server, address = shell.start_listening("serve", *engine, "--state", weights)
        wait_until(lambda: "Serving" in server.stderr)
        return shell.call(*RUN[:4], *words, "--broker", address, status=status).stderr

    run_on("base", "--limit", 5)
    assert "the checkpoint has changed" in run_on("tuned", status=2)
    assert len(read_rows(shell.folder / "out.jsonl")) == 5


def test_an_image_that_was_missing_can_be_retried(shell):
    write_rows(shell.folder / "in.jsonl", [{"prompt": "a", "image": "a.png"}])
    shell.call(*RUN, "--image-column", "image", status=3)
    (shell.folder / "a.png").write_bytes(b"\x89PNG")
    shell.call(*RUN, "--image-column", "image", "--retry-failed")


def test_a_users_file_with_the_name_of_a_state_file_is_left_alone(shell):
    (mine := shell.folder / "input-digests.txt").write_text("my own\n")
    assert "someone else's input-digests.txt" in shell.call(*RUN, "--state", ".", "--restart", status=1).stderr
    assert mine.read_text() == "my own\n"


@pytest.mark.parametrize("name", ["pipe.jsonl", "pipe.csv"])
def test_a_pipe_gets_each_row_once_when_a_late_row_brings_a_key(shell, name):
    write_rows(shell.folder / "in.jsonl", [*sentences(2000, words=1), {"prompt": "z", "sampling_params": {"n": 2}}])
    os.mkfifo(shell.folder / name)
    with (shell.folder / "got").open("w") as got, subprocess.Popen(["cat", shell.folder / name], stdout=got):
        shell.call(*RUN, "-o", name, "--step-ms", 0)
    got = shell.folder / "got"
    table = pandas.read_csv(got) if name.endswith("csv") else pandas.read_json(got, lines=True)
    assert list(table["index"]) == list(range(2001)) and table["completions"].count() == 1


@pytest.mark.parametrize("other", ["precious.jsonl", "elsewhere/out.jsonl"])
def test_a_state_folder_vouches_only_for_the_file_that_its_run_wrote(shell, other):
    finished = [*RUN, "--state", "state", "--order", "finished"]
    running = shell.start(*finished, "--step-ms", 10, "--max-num-seqs", 2)
    wait_until(lambda: running.completed() and (shell.folder / "out.jsonl").exists())
    running.stop(signal.SIGINT)
    (shell.folder / "elsewhere").mkdir()
    write_rows(shell.folder / other, [{"index": 0, "text": "from another run"}])
    assert f"{other} exists" in shell.call(*finished, "-o", other, status=2).stderr


def test_a_state_folder_that_has_served_another_run_no_longer_vouches_for_the_first_output(shell):
    first = [*RUN, "--limit", 5, "--state", "state"]
    shell.call(*first)
    shell.call(*first, "-o", "second.jsonl", "--restart")
    assert "out.jsonl exists" in shell.call(*first, status=2).stderr


def test_an_empty_output_file_that_was_deleted_costs_nothing(shell):
    write_rows(shell.folder / "later.jsonl", ["a", ""])
    both = [*RUN, "later.jsonl", "-o", "out/"]
    shell.call(*both, "--limit", 5)
    (shell.folder / "out/later.jsonl").unlink()
    assert "5 answers were reused" in shell.call(*both, status=3).stderr


@pytest.mark.parametrize("option", ["--system", "--keep-columns"])
def test_an_option_with_an_empty_value_is_part_of_the_run(shell, option):
    shell.call(*RUN, "--limit", 5, option, "")
    assert f"{option} was" in shell.call(*RUN, status=2).stderr


def test_the_order_of_the_columns_is_no_difference(shell):
    for row in ({"id": 1, "prompt": "a"}, {"prompt": "a", "id": 1}):
        write_rows(shell.folder / "in.jsonl", [row])
        assert "1 row done" in shell.call(*RUN).stderr


def test_a_name_that_is_not_text_is_refused_for_an_output_folder(shell):
    write_rows(shell.folder / os.fsdecode(b"caf\xe9.jsonl"), ["a"])
    assert "not UTF-8" in shell.call(*RUN, "caf*.jsonl", "-o", "out/", status=2).stderr


def test_a_run_says_how_to_go_on_with_an_output_that_has_moved(shell, pool):
    words = ["run", "in.jsonl", "--broker", pool.address, "--limit", 5]
    shell.call(*words, "-o", "out.jsonl")
    (shell.folder / "out.jsonl").rename(shell.folder / "new.jsonl")
    assert "out.jsonl was written, and has been moved or removed" in shell.call("show", "out.jsonl").stdout
    said = shell.call(*words, "-o", "new.jsonl", status=2).stderr
    assert "move that run's state to" in said and "new.jsonl.state" in said

    (shell.folder / "out.jsonl.state").rename(shell.folder / "new.jsonl.state")
    assert "its kept answers are then reused" in shell.call(*words, "-o", "new.jsonl", status=2).stderr
    assert "5 answers were reused" in shell.call(*words, "-o", "new.jsonl", "--overwrite").stderr
