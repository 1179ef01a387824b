import pytest

from promptmill.broker.core import ROLL_CALL_S
from promptmill.broker.jobs.live import RESTART_WAIT_S
from promptmill.broker.storage.store import PASSING_KEY_S
from promptmill.client.transport.pending_calls import ABANDONED_CALLS
from promptmill.errors import JobError
from promptmill.protocol import limits
from promptmill.protocol import messages as m
from tests.broker.rig import prompts, rows, text_of


def test_a_restarted_broker_reruns_nothing_that_workers_hold(rig, client):
    workers = [rig.worker("a"), rig.worker("b")]
    job, record = client.submit(prompts("stored", 12)), client.generate(prompts("live", 12))
    workers[0].finish(3)
    rig.restart_broker()
    workers[1].fall_silent()
    workers[1].finish(3)
    workers.append(rig.worker("eager", limit=100))
    rig.wait(ROLL_CALL_S - 1)
    workers[1].join()
    rig.wait(1)
    for worker in workers:
        worker.finish_everything()
    started = [text for worker in workers for text in worker.started]
    assert sorted(started) == sorted(prompts("stored", 12) + prompts("live", 12))
    assert client.results(job) == prompts("stored", 12)
    assert [text_of(output.body) for output in sorted(record.read())] == prompts("live", 12)


def test_a_silent_workers_requests_run_elsewhere_unsuspected(rig, client):
    silent = rig.worker("silent")
    job = client.submit(prompts("row", 8))
    other = rig.worker("other")
    silent.fall_silent()
    rig.wait(limits.SILENCE_S + 1)
    assert other.running == prompts("row", 8)
    silent.join()
    assert not silent.running
    other.finish()
    assert client.results(job) == prompts("row", 8)


def test_a_job_goes_on_after_a_silent_worker_comes_back_for_its_whole_window(rig, client):
    worker, job = rig.worker(limit=200), client.open_job()
    client.add(job, prompts("early", 200))
    worker.fall_silent()
    rig.wait(limits.SILENCE_S + 1)
    worker.limit = 100
    worker.join().finish()
    client.add(job, ["late"])
    assert worker.running == ["late"]


def test_a_dead_clients_live_job_is_cancelled_and_its_stored_job_is_not(rig, client):
    worker = rig.worker()
    client.generate(prompts("live", 100))
    client.submit(prompts("stored", 4))
    client.fall_silent()
    rig.wait(limits.SILENCE_S - 1)
    assert worker.running == prompts("live", 8)
    rig.wait(2)
    assert worker.running == prompts("stored", 4)


def test_a_live_job_whose_client_died_with_the_broker_is_dropped_by_the_workers(rig, client):
    worker = rig.worker()
    client.generate(prompts("live", 8))
    client.fall_silent()
    rig.restart_broker()
    rig.wait(limits.SILENCE_S - 1)
    worker.finish(4)
    assert len(worker.running) == 4 and worker.tracker.owes_outputs
    rig.wait(3)
    assert not worker.running and not worker.tracker.owes_outputs


def test_a_session_that_has_ended_cannot_be_played_again(rig, client):
    rig.worker()
    job = client.submit(["row"])
    client.call(m.CancelJob(job))
    client.tracker.session.send(m.Bye())
    rig.settle()
    client.fall_silent()
    other = rig.client()
    other.call(m.RetryRows(job, []))
    rig.inbox += [(client.identity, frame) for frame in client.frames]
    assert other.status(job)["state"] == "running"


def test_an_open_that_is_sent_again_does_not_revive_a_deleted_jobs_id(rig, client):
    """A worker may still hold outputs under that id, which would pass for the new rows' answers."""
    replies = []
    client.fall_silent()
    client.tracker.call(m.OpenJob("a" * 32, "shared", None, 0, None, "submit"), replies.append)
    other = rig.client()
    assert other.open_job("shared") == "a" * 32
    other.call(m.DeleteJob("a" * 32))
    client.join()
    assert replies[0].value["id"] != "a" * 32


def test_waits_that_timed_out_do_not_pile_up_at_the_broker(rig, client, monkeypatch):
    monkeypatch.setattr("promptmill.broker.jobs.stored.PARKED_A_JOB", 2 * ABANDONED_CALLS)
    job, replies = client.submit(["row"]), []
    client.tracker.call(m.GetJob(job, wait=True), replies.append)
    for _ in range(3 * ABANDONED_CALLS):
        call_id = client.tracker.call(m.GetJob(job, wait=True), replies.append)
        rig.settle()
        client.tracker.hang_up(call_id)
        if not client.tracker.session.is_open:
            client.join()
    rig.worker().finish()
    assert [reply.error or reply.value["state"] for reply in replies] == ["finished"]


def test_a_job_expires_on_time_across_a_restart(rig, client):
    worker = rig.worker()
    job = client.submit(["row"], name="brief", ttl_s=60)
    rig.wait(30)
    rig.restart_broker()
    rig.wait(29)
    assert client.status(job)["state"] == "running"
    rig.wait(1)
    with pytest.raises(JobError, match="expired"):
        client.status(job)
    assert not worker.running
    assert client.open_job("brief") != job


def test_deleting_a_large_job_takes_many_short_turns_and_goes_on_after_a_restart(rig, client):
    kept, job = client.submit(["kept"]), client.open_job()
    for n in range(10):
        client.call(m.AddRows(job, str(n), b"", rows(["row"]) * 4000))
    client.tracker.call(m.DeleteJob(job), lambda reply: None)
    rig.broker.receive(*rig.inbox.pop(), rig.now)
    changes = []
    while not changes or rig.broker.has_chores:
        if len(changes) == 10:
            rig.restart_broker()
        before = rig.database.total_changes
        rig.broker.flush(rig.now)
        changes.append(rig.database.total_changes - before)
    assert len(changes) >= 20 and max(changes) <= 4000
    for table in ("jobs", "batches", "requests", "queue"):
        assert rig.database.execute(f"select count(*) from {table}").fetchone() == (1,)
    assert rig.client().status(kept)["total"] == 1


def test_a_live_call_ends_with_the_causes_only_once_every_worker_has_failed(rig):
    def fail(worker):
        worker.tracker.state = "failed"
        worker.tracker.session.send(m.Applied(m.PoolState().id, worker.info.id * 3000))

    first, second = rig.worker("a", limit=0), rig.worker("b", limit=0)
    call = rig.client().generate(["text"])
    fail(first)
    rig.wait(2 * RESTART_WAIT_S)
    fail(second)
    rig.wait(RESTART_WAIT_S / 2)
    assert call.error is None
    rig.wait(RESTART_WAIT_S)
    assert call.error.code == "no_worker" and "on a: aaa" in call.error.message


def test_an_answer_that_cannot_be_packed_is_a_failed_row(rig, client):
    worker, job = rig.worker(), client.submit(["a"])
    [request_id] = worker.tracker.runs
    worker.tracker.finished(request_id, {"outputs": [{"text": "\ud83d", "token_ids": [1], "finish_reason": "stop"}]})
    rig.settle()
    assert client.results(job) == ["engine_error"]


def test_an_output_wakes_only_the_readers_who_wait_for_it(rig, client):
    worker, job, replies, queries = rig.worker(limit=500), client.submit(prompts("row", 500)), [], []
    for index in range(500):
        client.tracker.call(m.ReadRows(job, "input", index, 1, wait=True), replies.append)
    rig.settle()
    rig.database.set_trace_callback(queries.append)
    worker.finish(1)
    assert len(replies) == 1 and len(queries) < 50
    worker.finish()
    assert len(replies) == 500


def test_a_key_that_only_guards_against_resending_is_forgotten_after_a_day(rig, client):
    job = client.open_job()
    batches = [m.AddRows(job, key, b"", rows(["a"]), keep_key=key == "kept") for key in ("kept", "passing")]
    assert [client.call(batch)[0] for batch in batches * 2] == [0, 1, 0, 1]
    rig.now += PASSING_KEY_S
    rig.wait(1)
    assert rig.database.execute("select key from batches").fetchall() == [("kept",)]
