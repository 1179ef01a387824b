import json
import resource
import signal
import time

import pandas
import pytest

from promptmill.run.history import facts_of
from tests.support import SIM, descendants, is_alive, read_rows, sentences, wait_until, write_rows

ROWS = sentences(300)
RUN = ["run", "in.jsonl", "-o", "out.jsonl", *SIM, "--progress-interval", 0.05]
SLOWLY = ["--step-ms", 10, "--max-num-seqs", 2]


@pytest.fixture(autouse=True)
def source(shell):
    write_rows(shell.folder / "in.jsonl", ROWS)


def answers(shell, name="out.jsonl"):
    return [row["text"] for row in read_rows(shell.folder / name)]


def interrupt(shell, *words, how=signal.SIGKILL):
    running = shell.start(*RUN, *SLOWLY, *words)
    wait_until(lambda: running.completed() >= 10)
    tree = descendants(running.pid)
    status = running.stop(how)
    wait_until(lambda: not any(map(is_alive, tree)), 10)
    return status, running.completed()


def tokens_made(done):
    return int(done.stderr.partition(" tokens in ")[0].split()[-1].replace(",", ""))


@pytest.mark.parametrize(("how", "status"), [(signal.SIGKILL, -9), (signal.SIGINT, 130), (signal.SIGTERM, 143)])
def test_the_same_command_does_only_the_unfinished_rows(shell, how, status):
    ended, counted = interrupt(shell, how=how)
    assert ended == status
    assert not (shell.folder / "out.jsonl").exists()
    done = shell.call(*RUN, "--workers", 2)  # the hardware may change
    assert answers(shell) == ROWS
    assert 0 < tokens_made(done) <= 5 * (300 - counted)


def test_the_progress_of_a_resumed_run_goes_on_from_where_it_was(shell, monkeypatch):
    def slow_facts_of(row):
        time.sleep(0.002)  # as if the input were large
        return facts_of(row)

    _, counted = interrupt(shell)
    monkeypatch.setattr("promptmill.run.history.facts_of", slow_facts_of)
    lines = [line for line in shell.call(*RUN, "--progress-interval", 0).stderr.splitlines() if line.startswith("{")]
    assert counted <= json.loads(lines[0])["completed"]


def test_a_finished_run_leaves_a_manifest_and_its_answers_and_does_nothing_the_next_time(shell):
    shell.call(*RUN)
    written_at = (shell.folder / "out.jsonl").stat().st_mtime_ns
    left = {path.name for path in (shell.folder / "out.jsonl.state").iterdir()}
    notes = {"manifest.json", "input-digests.txt", "sizes.txt", "output-contents.bin", "output-tally.json"}
    assert left == {*notes, "answers"}
    assert "300 rows done" in shell.call(*RUN, "--crash-on", "r").stderr
    assert (shell.folder / "out.jsonl").stat().st_mtime_ns == written_at


@pytest.mark.parametrize(
    ("name", "read"), [("out.csv", pandas.read_csv), ("out.parquet", pandas.read_parquet), ("out.jsonl.gz", None)]
)
def test_more_rows_continue_a_finished_run(shell, name, read):
    shell.call(*RUN, "-o", name, "--limit", 100)
    assert tokens_made(shell.call(*RUN, "-o", name)) == 5 * 200
    write_rows(shell.folder / "in.jsonl", [*ROWS, "too long", "short"])
    shell.call(*RUN, "-o", name, "--max-model-len", 2, status=3)
    assert tokens_made(shell.call(*RUN, "-o", name, "--retry-failed")) == 2
    table = read(shell.folder / name) if read else pandas.read_json(shell.folder / name, lines=True)
    assert list(table["text"]) == [*ROWS, "too long", "short"]
    assert list(table["index"]) == list(range(302))


def test_another_run_is_refused_by_name_and_restart_starts_over(shell):
    interrupt(shell, "--temperature", 0.5)
    same = [*RUN, "--temperature", 0.5]
    assert "temperature was 0.5 and is now 0.7" in shell.call(*RUN, "--temperature", 0.7, status=2).stderr
    assert '--model was "echo" and is now "other"' in shell.call(*same, "--model", "other", status=2).stderr
    assert "--system was not given" in shell.call(*same, "--system", "Be brief", status=2).stderr
    assert "ends after 100 rows" in shell.call(*same, "--limit", 100, status=2).stderr
    write_rows(shell.folder / "in.jsonl", ["changed", *ROWS[1:]])
    assert "a row differs between line 1 and" in shell.call(*same, status=2).stderr
    shell.call(*RUN, "--restart")
    assert answers(shell) == ["changed", *ROWS[1:]]


def test_a_command_whose_model_never_loaded_may_be_corrected(shell):
    first = shell.start(*RUN, "--model", "mistyped", "--workers", 0, "--bind", "tcp://127.0.0.1:*")
    wait_until(lambda: '"queued": 300' in first.stderr)
    first.stop(signal.SIGINT)
    shell.call(*RUN)
    assert answers(shell) == ROWS


def test_failed_rows_run_again_with_new_parameters(shell):
    write_rows(shell.folder / "in.jsonl", ["a b", "a b c d"])
    strict = [*RUN, "--fail-on", "length"]
    for _ in range(2):
        shell.call(*strict, "--max-tokens", 3, status=3)
    assert read_rows(shell.folder / "out.jsonl")[1]["error"]["code"] == "length"
    assert tokens_made(shell.call(*strict, "--max-tokens", 9, "--retry-failed")) == 4
    shell.call(*strict, "--max-tokens", 9)
    assert answers(shell) == ["a b", "a b c d"]


def test_in_finished_order_a_torn_line_is_written_again(shell):
    interrupt(shell, "--order", "finished")
    output = shell.folder / "out.jsonl"
    assert len(answers(shell)) >= 2
    output.write_bytes(torn := output.read_bytes()[:-20])
    shell.call(*RUN, "--order", "finished")
    assert output.read_bytes().startswith(torn)
    assert sorted((row["index"], row["text"]) for row in read_rows(output)) == list(enumerate(ROWS))


def test_in_finished_order_a_retried_row_replaces_its_error(shell):
    write_rows(shell.folder / "in.jsonl", ["a b c d", "a"])
    shell.call(*RUN, "--order", "finished", "--max-model-len", 3, status=3)
    shell.call(*RUN, "--order", "finished", "--retry-failed")
    assert answers(shell) == ["a", "a b c d"]


def test_an_output_that_someone_else_wrote_needs_overwrite(shell):
    shell.call(*RUN)
    (shell.folder / "out.jsonl").write_text("edited by hand\n")
    assert "has changed" in shell.call(*RUN, status=2).stderr
    assert "has changed" in shell.call(*RUN, "--restart", status=2).stderr
    shell.call(*RUN, "--overwrite")
    assert answers(shell) == ROWS


def test_in_finished_order_the_file_is_checked_and_not_just_counted(shell):
    output, finished = shell.folder / "out.jsonl", [*RUN, "--order", "finished"]
    interrupt(shell, "--order", "finished")
    output.write_text("my own notes\n")
    assert "--overwrite" in shell.call(*finished, status=2).stderr
    write_rows(output, [{"index": 7, "text": "from another store"}] * 500)
    shell.call(*finished)
    assert sorted((row["index"], row["text"]) for row in read_rows(output)) == list(enumerate(ROWS))


def test_a_retry_that_is_refused_changes_nothing(shell):
    rows = ["", *sentences(5000, words=1)]
    write_rows(shell.folder / "in.jsonl", rows)
    finished = [*RUN, "--order", "finished", "--step-ms", 0]
    shell.call(*finished, status=3)
    before = (shell.folder / "out.jsonl").read_text()
    write_rows(shell.folder / "in.jsonl", [*rows[:-1], "changed"])
    assert "a row differs" in shell.call(*finished, "--retry-failed", status=2).stderr
    write_rows(shell.folder / "in.jsonl", rows)
    shell.call(*finished, status=3)
    assert (shell.folder / "out.jsonl").read_text() == before


def test_a_retrys_parameters_do_not_reach_new_rows(shell):
    shell.call(*RUN, "--limit", 2, "--max-tokens", 1)
    assert "only for failed rows" in shell.call(*RUN, "--max-tokens", 3, "--retry-failed", status=2).stderr


def test_a_retry_that_is_refused_for_its_new_rows_changes_nothing(shell):
    write_rows(shell.folder / "in.jsonl", ["a", "a b c d e", "x"])
    strict = [*RUN, "--fail-on", "length"]
    assert "1 failed, counting any cut off" in shell.call(*strict, "--limit", 2, "--max-tokens", 3, status=3).stderr
    assert "--retry-failed applies this" in shell.call(*strict, "--max-tokens", 30, status=2).stderr
    assert "was 3 and is now 30" in shell.call(*strict, "--max-tokens", 30, "--retry-failed", status=2).stderr
    shell.call(*strict, "--max-tokens", 3, status=3)
    assert answers(shell) == ["a", "a b c", "x"]
    assert read_rows(shell.folder / "out.jsonl")[1]["error"]["code"] == "length"


def test_a_resume_may_spell_its_paths_another_way(shell):
    for folder in ("in", "model"):
        (shell.folder / folder).mkdir()
    write_rows(shell.folder / "in/a.jsonl", ["one", "far too long"])
    write_rows(shell.folder / "in/b.jsonl", ["two"])
    shell.call("run", "in", "-o", "out/", *SIM, "--model", "model", "--max-model-len", 2, status=3)
    again = ["run", shell.folder / "in", "-o", shell.folder / "out", *SIM, "--model", "./model/"]
    shell.call(*again, "--retry-failed")
    assert (answers(shell, "out/a.jsonl"), answers(shell, "out/b.jsonl")) == (["one", "far too long"], ["two"])
    write_rows(shell.folder / "in/a.jsonl", ["one"])
    write_rows(shell.folder / "in/b.jsonl", ["far too long", "two"])
    assert "a.jsonl has changed" in shell.call(*again, status=2).stderr


def test_in_finished_order_a_resume_leaves_the_lines_that_are_there_in_their_order(shell):
    write_rows(shell.folder / "in.jsonl", ["a b c d e f", "a b c", "a", "far too long " * 9])
    finished = [*RUN, "--order", "finished", "--max-model-len", 20]
    shell.call(*finished, status=3)
    before = (shell.folder / "out.jsonl").read_text()
    assert [text for text in answers(shell) if text] == ["a", "a b c", "a b c d e f"]
    shell.call(*finished, status=3)
    assert (shell.folder / "out.jsonl").read_text() == before


def test_a_failed_row_stays_failed_and_other_hardware_runs_no_row_again(shell):
    write_rows(shell.folder / "in.jsonl", ["one", "far too long"])
    shell.call(*RUN, "--max-model-len", 2, status=3)
    assert "tokens in" not in shell.call(*RUN, "--crash-on", "o", status=3).stderr
    assert answers(shell) == ["one", None]


def test_a_retrys_answers_stay_when_other_rows_still_fail_and_are_kept_under_its_parameters(shell):
    write_rows(shell.folder / "in.jsonl", ["a", "a b c", "a b c d e f"])
    strict = [*RUN, "--fail-on", "length", "--param", "logprobs=null"]
    shell.call(*strict, "--max-tokens", 2, status=3)
    assert tokens_made(shell.call(*strict, "--max-tokens", 4, "--retry-failed", status=3)) == 7
    for most in (4, 2):
        assert "tokens in" not in shell.call(*strict, "--max-tokens", most, status=3).stderr
        assert answers(shell) == ["a", "a b c", "a b c d"]
    shell.call(*strict, "--max-tokens", 2, "--update", status=3)
    assert answers(shell) == ["a", "a b", "a b"]
    said = shell.call(*strict, "--max-tokens", 4, "--update", status=3).stderr
    assert "2 answers were reused. 1 began from kept samples" in said and "tokens in" not in said


def test_the_manifest_which_quotes_the_prompts_template_follows_the_umask(shell):
    write_rows(shell.folder / "in.jsonl", ["one"])
    shell.run(*RUN, umask=0o077)
    assert (shell.folder / "out.jsonl.state/manifest.json").stat().st_mode & 0o777 == 0o600


def test_a_pools_folder_is_never_taken_for_a_runs(shell):
    broker, _ = shell.start_listening("broker", "--state", "pool")
    assert "holds a pool's jobs" in shell.call(*RUN, "--state", "pool", "--restart", status=1).stderr
    assert (shell.folder / "pool/broker.db").exists() and broker.process.poll() is None


def test_a_deleted_output_is_written_again_from_the_answers(shell):
    shell.call(*RUN)
    (shell.folder / "out.jsonl").unlink()
    said = shell.call(*RUN).stderr
    assert "--restart gives new ones" in said and "300 answers were reused" in said and "tokens in" not in said
    assert answers(shell) == ROWS


def test_two_runs_cannot_share_a_state_folder(shell):
    first = shell.start(*RUN, *SLOWLY)
    wait_until(first.completed)
    assert "another run is using" in shell.call(*RUN, status=1).stderr


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("manifest.json", "{", "damaged"),
        ("input-digests.txt", "?\n", "damaged"),
        ("sizes.txt", "[1]\n", "damaged"),
        ("manifest.json", json.dumps({"format": 99}), "upgrade"),
    ],
)
def test_a_damaged_state_folder_is_refused_and_left_alone(shell, name, content, cause):
    interrupt(shell, how=signal.SIGINT)
    damaged = shell.folder / "out.jsonl.state" / name
    damaged.write_text(content)
    assert cause in shell.call(*RUN, status=1).stderr
    assert damaged.read_text() == content


def test_a_full_disk_is_a_clear_error_and_the_run_resumes(shell):
    rows = sentences(3000, words=8)
    write_rows(shell.folder / "in.jsonl", rows)

    def little_room():
        resource.setrlimit(resource.RLIMIT_FSIZE, (400_000, 400_000))

    full = shell.run(*RUN, "--step-ms", 0, "--max-num-seqs", 16, status=1, preexec_fn=little_room)
    assert "disk is probably full" in full.stderr
    assert 0 < tokens_made(shell.call(*RUN, "--step-ms", 0)) < 8 * 3000
    assert answers(shell) == rows


@pytest.mark.slow
def test_ten_rows_that_kill_the_engine_stop_the_run_and_it_can_be_resumed(shell):
    write_rows(shell.folder / "in.jsonl", ["fine"] + ["BOOM"] * 12)
    stopped = shell.python("-c", QUICK_RESTARTS, *RUN, "--crash-on", "BOOM", status=1)
    assert "10 of this call's requests have killed the engine" in stopped.stderr
    shell.call(*RUN, status=3)
    assert answers(shell).count(None) == 10


QUICK_RESTARTS = """
import promptmill.cli, promptmill.worker.supervision.supervisor as supervisor
supervisor.LONGEST_BACK_OFF_S = 0.01
promptmill.cli.main()
"""


STARS = """
import pydantic

class Rating(pydantic.BaseModel):
    stars: int

    @pydantic.field_validator("stars")
    @classmethod
    def is_known(cls, stars):
        assert stars != 0, "nobody gives none"
        return stars

class Reworded(Rating):
    pass
"""


@pytest.mark.parametrize("first", [[], ["--cache", "cache"]], ids=["made", "reused"])
def test_a_row_that_failed_a_validator_is_not_taken_for_good_once_the_class_has_changed(shell, first):
    (shell.folder / "stars.py").write_text(STARS)
    write_rows(shell.folder / "in.jsonl", ['{"stars": 3}', '{"stars": 0}'])
    if first:
        shell.call(*RUN, *first, "--json-schema", "stars.py:Rating", "-o", "other.jsonl", status=3)
    shell.call(*RUN, *first, "--json-schema", "stars.py:Rating", status=3)
    reworded = [*RUN, "--json-schema", "stars.py:Reworded"]
    assert tokens_made(shell.call(*reworded, "--retry-failed", status=3)) == 2
    shell.call(*reworded, status=3)
    good, bad = read_rows(shell.folder / "out.jsonl")
    assert (good["error"], bad["error"]["code"]) == (None, "invalid_json")


@pytest.mark.parametrize("max_tokens", [3, 9])
def test_a_deleted_output_is_written_again_with_its_retried_rows(shell, max_tokens):
    write_rows(shell.folder / "in.jsonl", ["a b", "a b c d"])
    strict = [*RUN, "--fail-on", "length"]
    shell.call(*strict, "--max-tokens", 3, status=3)
    shell.call(*strict, "--max-tokens", 9, "--retry-failed")
    (shell.folder / "out.jsonl").unlink()
    assert "2 answers were reused" in shell.call(*strict, "--max-tokens", max_tokens).stderr
    assert answers(shell) == ["a b", "a b c d"]
