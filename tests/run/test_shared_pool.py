"""A run on a pool that others use too: it is listed, can be cancelled, and outlasts the pool's controls."""

import json

import pytest

from promptmill import JobError, Pool
from promptmill.run import one_request
from tests.support import read_rows, sentences, wait_until, write_rows

ROWS = sentences(200)
FUNCTION = "async def ask(llm, row):\n    return {'text': (await llm.generate(row['prompt'])).text}"


@pytest.fixture
def slow_pool():
    with Pool("echo", engine="sim", workers=1, step_ms=4, max_num_seqs=2) as pool:
        yield pool


@pytest.fixture
def command(shell, slow_pool):
    write_rows(shell.folder / "in.jsonl", ROWS)
    return ["run", "in.jsonl", "-o", "out.jsonl", "--broker", slow_pool.address, "--progress-interval", 0.05]


def texts(shell):
    return [row["text"] for row in read_rows(shell.folder / "out.jsonl")]


@pytest.mark.parametrize("function", [[], ["--fn", "asking.py:ask"]], ids=["plain", "function"])
def test_a_run_is_listed_with_its_progress_and_can_be_cancelled_and_resumed(shell, slow_pool, command, function):
    (shell.folder / "asking.py").write_text(FUNCTION)
    running = shell.start(*command, *function)
    wait_until(lambda: any(job.status()["completed"] for job in slow_pool.jobs()))
    slow_pool.pause_generation(mode="keep")
    [listed] = json.loads(shell.call("jobs", "--json", "--broker", slow_pool.address).stdout)
    assert (listed["kind"], listed["origin"], listed["total"], listed["failed"]) == ("live", "run", 200, 0)
    assert "keeps its rows itself" in shell.call("results", listed["name"], *command[4:6], status=1).stderr
    shell.call("cancel", listed["name"], "--broker", slow_pool.address)
    assert running.process.wait(30) == 1 and "the same command resumes it" in running.stderr
    with pytest.raises(JobError, match="no job named"):
        slow_pool.job(listed["name"])
    slow_pool.resume_generation()
    assert " 1,000 tokens in " not in shell.call(*command, *function).stderr
    assert texts(shell) == ROWS and slow_pool.jobs() == []


def test_short_rows_start_without_waiting_for_the_rest_of_the_input(monkeypatch):
    monkeypatch.setattr(one_request, "GATHER_S", 3600)
    with Pool("echo", engine="sim", workers=1, step_ms=0) as pool:

        def rows():
            yield from ({"word": str(number)} for number in range(1024))
            wait_until(lambda: any(job["completed"] for job in pool.status()["jobs"]))
            yield {"word": "1024"}

        assert [row["text"] for row in pool.map("{word}", rows())] == [str(number) for number in range(1025)]


def test_rows_that_a_pause_aborts_run_again(shell, slow_pool, command):
    running = shell.start(*command)
    wait_until(running.completed)
    slow_pool.pause_generation(mode="abort")
    slow_pool.resume_generation()
    assert running.process.wait(60) == 0, running.stderr
    assert texts(shell) == ROWS


def test_a_run_stops_where_other_weights_would_get_into_its_output(shell, slow_pool, command):
    running = shell.start(*command)
    wait_until(running.completed)
    (shell.folder / "model.safetensors").write_text("trained")
    slow_pool.reload_weights(shell.folder, "v2")
    assert running.process.wait(60) == 1 and "the model has changed during the run" in running.stderr
    assert "the checkpoint has changed" in shell.call(*command, status=2).stderr
    assert not (shell.folder / "out.jsonl").exists()
