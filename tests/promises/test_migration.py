"""An earlier release's state becomes today's in one step, whenever that is killed, and only if the run goes on."""

import fcntl
import json
import shutil
import subprocess
import sys
from itertools import count
from pathlib import Path

import pytest

from promptmill import Client, locks
from promptmill.client.jobs.encoding import row_seed
from promptmill.protocol.bodies import read_body
from promptmill.run.one_request import OneRequest
from tests.support import SIM, Shell, read_rows, wait_until, write_rows

HALF_DONE = ["run", "in.jsonl", "-o", "out.jsonl", *SIM, "--seed", 1]
NOT_AGAIN = ("--crash-on", "first")  # the row that the old run finished
TEXTS = ["first row", None, "second row"]

# It is killed just before its Nth change to the disk. It ends with status 0 if the migration has fewer.
KILLED_AT_A_STEP = """
import os, sys
from pathlib import Path
import promptmill.cli
from promptmill.client.cache.answer_file import AnswerFile
from promptmill.run import runner

left = int(sys.argv.pop(1))

def dying(step):
    def wrapped(*given, **named):
        global left
        left -= 1
        if left < 0:
            os.kill(os.getpid(), 9)
        return step(*given, **named)
    return wrapped

def migrate(*given, real=runner.migrate):
    Path.replace, Path.unlink, AnswerFile.add = dying(Path.replace), dying(Path.unlink), dying(AnswerFile.add)
    real(*given)
    os._exit(0)

runner.migrate = migrate
promptmill.cli.main()
"""


def copy_of(sample, shell):
    shutil.copytree(Path(__file__).with_name(sample), shell.folder, dirs_exist_ok=True)
    return shell


def answers(shell, name="out.jsonl"):
    return [row["text"] for row in read_rows(shell.folder / name)]


def is_unlocked(path):
    with locks.holding(path) as is_ours:
        return is_ours


def stored_format(shell):
    return json.loads((shell.folder / "out.jsonl.state/manifest.json").read_text())["format"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("sample", "command"),
    [
        ("format2", HALF_DONE),
        ("format1", HALF_DONE),
        ("old_reading", ["run", "empty.csv", "-o", "empty.jsonl", *SIM]),
    ],
)
def test_a_migration_that_is_killed_at_any_step_loses_nothing_and_leaves_nothing(tmp_path, sample, command):
    for step in count():
        with Shell(tmp_path / str(step)) as shell:
            killed = [sys.executable, "-c", KILLED_AT_A_STEP, *map(str, [step, *command])]
            status = subprocess.run(killed, cwd=copy_of(sample, shell).folder, env=shell.env).returncode
            assert status in (-9, 0)
            # The killed run's broker outlives it by a moment.
            wait_until(lambda shell=shell: is_unlocked(shell.folder / f"{command[3]}.state/broker.lock"))
            assert " 2 tokens in " in shell.call(*command, status=3).stderr
            assert answers(shell, command[3]) == TEXTS
            left = {path.name for path in (shell.folder / f"{command[3]}.state").glob("[!.]*")}
            of_the_output = {"sizes.txt", "output-contents.bin", "output-tally.json"}
            assert left == {"manifest.json", "input-digests.txt", "answers", "logs", *of_the_output}
        if status == 0:
            break
    assert step >= 8


@pytest.mark.parametrize("sample", ["format1", "format2"])
def test_a_seeded_run_finishes_with_the_seeds_that_it_began_with(shell, monkeypatch, sample):
    sent, to_send = [], OneRequest._to_send
    monkeypatch.setattr(OneRequest, "_to_send", lambda *given: sent.append(to_send(*given)) or sent[-1])
    copy_of(sample, shell).call(*HALF_DONE, *NOT_AGAIN, status=3)
    assert [read_body(request.body).seed for request in sent] == [row_seed(1, 2)]


@pytest.mark.parametrize(
    ("sample", "words", "said"),
    [
        ("format1", ["--temperature", 0.5], "temperature was not given"),
        ("format1", ["--update"], "would run every row"),
        ("format1", ["--limit", 2], "ends after 2 rows"),
        ("format2", ["--limit", 2], "ends after 2 rows"),
    ],
)
def test_a_run_that_is_refused_leaves_the_old_state_to_go_on_from(shell, sample, words, said):
    assert said in copy_of(sample, shell).call(*HALF_DONE, *words, status=2).stderr
    assert stored_format(shell) == 1
    shell.call(*HALF_DONE, *NOT_AGAIN, status=3)
    assert (answers(shell), stored_format(shell)) == (TEXTS, 3)


def test_an_update_reuses_the_rows_that_were_only_in_the_old_store(shell):
    shutil.rmtree(copy_of("format2", shell).folder / "out.jsonl.state/answers")
    write_rows(shell.folder / "in.jsonl", [{"text": "new"}, {"text": "first row"}])
    assert "1 answer was reused" in shell.call(*HALF_DONE, "--update", *NOT_AGAIN).stderr


def test_restart_needs_nothing_of_an_old_state_that_is_damaged(shell):
    (copy_of("format2", shell).folder / "out.jsonl.state/broker.db").write_text("not a database" * 100)
    assert "damaged" in shell.call(*HALF_DONE, status=1).stderr
    shell.call(*HALF_DONE, "--restart", status=3)
    assert answers(shell) == TEXTS and not list(shell.folder.glob("out.jsonl.state/broker.db*"))


def test_a_run_of_an_old_release_that_is_still_going_is_not_disturbed(shell):
    with (copy_of("format2", shell).folder / "out.jsonl.state/lock").open("a") as lock:
        fcntl.lockf(lock, fcntl.LOCK_EX)
        assert "another run is using" in shell.run(*HALF_DONE, status=1).stderr
    assert stored_format(shell) == 1


@pytest.mark.parametrize("sample", ["format1", "format2"])
def test_the_rows_that_a_run_left_on_a_shared_pool_are_fetched_from_it(shell, sample):
    state = copy_of(sample, shell).folder / "out.jsonl.state"
    (shell.folder / "shared").mkdir()
    (state / "broker.db").rename(shell.folder / "shared/broker.db")
    manifest = json.loads((state / "manifest.json").read_text())
    manifest["asked"] = {"--model": "echo", "--seed": 1}
    (state / "manifest.json").write_text(json.dumps(manifest))
    command = [*HALF_DONE[:4], "--model", "echo", "--seed", 1, "--broker"]
    assert "Give that --broker" in shell.call(*command, shell.start_listening("broker")[1], status=2).stderr
    _, address = shell.start_listening("serve", *SIM, *NOT_AGAIN, "--state", "shared")
    shell.call(*command, address, status=3)
    with Client(address) as client:
        assert (answers(shell), client.jobs()) == (TEXTS, [])


def test_a_users_file_in_the_state_folder_outlives_the_migration(shell):
    copy_of("format2", shell)
    (mine := shell.folder / "out.jsonl.state/input.txt").write_text("my own\n")
    shell.call(*HALF_DONE, *NOT_AGAIN, status=3)
    assert mine.read_text() == "my own\n" and answers(shell) == TEXTS


@pytest.mark.parametrize("sample", ["old_images1", "old_images2"])
@pytest.mark.parametrize("is_there", [(False, False, True), (True, False)], ids=["gone at first", "gone later"])
def test_a_finished_row_is_taken_over_whatever_becomes_of_its_image(shell, sample, is_there):
    image = copy_of(sample, shell).folder / "a.png"
    for each in is_there:
        image.write_bytes(b"\x89PNG") if each else image.unlink(missing_ok=True)
        shell.call(*HALF_DONE[:-2], "--image-column", "image", *NOT_AGAIN, status=3)
        assert answers(shell) == TEXTS


def test_a_row_without_its_image_is_taken_over_from_an_input_that_now_reads_differently(shell):
    (copy_of("old_images1", shell).folder / "a.png").unlink()
    write_rows(shell.folder / "in.jsonl", [*reversed(read_rows(shell.folder / "in.jsonl"))])
    shell.call(*HALF_DONE[:-2], "--image-column", "image", *NOT_AGAIN, status=3)
    assert answers(shell) == TEXTS[::-1]
