import pytest

from promptmill.broker.core import ROLL_CALL_S
from promptmill.broker.scheduling.crash_isolation import LOAD_WAIT_S, RESTART_WAIT_S, CrashIsolation
from promptmill.broker.scheduling.crashes import LOSSES_A_STRIKE
from promptmill.errors import JobError
from promptmill.protocol import messages as m
from tests.broker.rig import Worker, prompts, text_of


def run_until_idle(worker, end="die"):
    """Returns the last worker, and how many requests each engine held when a killer ended it."""
    deaths = []
    while worker.running:
        if any(text.startswith("killer") for text in worker.running):
            deaths.append(len(worker.running))
            worker = getattr(worker, end)()
        else:
            worker.finish()
    return worker, deaths


def test_a_killer_is_found_in_groups_and_then_singly_and_fails_alone(rig, client):
    texts = [*prompts("before", 40), "killer", *prompts("after", 59)]
    job = client.submit(texts)
    _, deaths = run_until_idle(rig.worker(limit=100))
    assert deaths == [100, 32, 1, 1]
    assert client.results(job) == [text.replace("killer", "engine_crash") for text in texts]
    assert client.status(job)["concurrency"] is None


def test_a_killer_in_a_live_call_fails_alone(rig, client):
    record = client.generate(["a", "killer", "b"])
    run_until_idle(rig.worker())
    assert [text_of(output.body) for output in sorted(record.read())] == ["a", "engine_crash", "b"]


def test_suspects_run_where_the_engine_died_while_the_other_workers_carry_on(rig, client):
    crashed, other = rig.worker("crashed", 50), rig.worker("other", 50)
    client.submit(prompts("row", 1000))
    suspects = set(crashed.running)
    isolation_worker = crashed.die()
    for size in (32, 18):
        other.finish()
        assert len(isolation_worker.running) == size and set(isolation_worker.running) <= suspects
        assert len(other.running) == 50 and not suspects & set(other.started)
        isolation_worker.finish()
    assert isolation_worker.running and not suspects & set(isolation_worker.running)


def test_suspects_move_to_another_worker_if_theirs_never_returns(rig, client):
    crashed = rig.worker("crashed")
    client.submit(prompts("row", 4))
    other = rig.worker("other")
    crashed.tracker.died("it died", out_of_memory=False)
    crashed.fall_silent()
    rig.wait(RESTART_WAIT_S - 1)
    assert not other.running
    rig.wait(2)
    assert other.running == ["row 0"]


def test_strikes_survive_a_restart_of_the_broker(rig, client):
    job = client.submit(["killer", *prompts("row", 7)])
    worker = rig.worker().die().die()
    worker.fall_silent()
    rig.restart_broker()
    worker = rig.worker()
    rig.wait(ROLL_CALL_S)
    _, deaths = run_until_idle(worker)
    assert deaths == [1]
    assert client.results(job) == ["engine_crash", *prompts("row", 7)]


def test_an_isolation_worker_that_dials_again_still_runs_its_suspect_alone(rig, client):
    job = client.submit(["suspect"])
    isolation_worker = rig.worker().die()
    client.submit(prompts("row", 20))
    isolation_worker.tracker.session.dial(rig.now)
    # Its hello and its first report arrive in different turns.
    rig.broker.receive(*rig.inbox.pop(), rig.now)
    for _, frame in rig.broker.flush(rig.now):
        isolation_worker.tracker.receive(frame, rig.now)
    rig.settle()
    assert isolation_worker.running == ["suspect"]
    isolation_worker.finish()
    assert client.results(job) == ["suspect"] and len(isolation_worker.running) == 8


def test_running_out_of_memory_halves_concurrency_for_good_and_suspects_no_one(rig, client):
    job = client.submit(prompts("row", 500))
    worker = rig.worker(limit=64).die(out_of_memory=True)
    assert (len(worker.running), client.status(job)["suspects"]) == (32, 0)
    worker = worker.die(out_of_memory=True)
    rig.restart_broker()
    rig.wait(ROLL_CALL_S)
    worker.finish()
    assert len(worker.running) == 16


def test_a_death_that_no_group_reproduces_halves_concurrency(rig, client):
    job = client.submit(prompts("row", 500))
    worker = rig.worker(limit=40).die()
    worker.finish()
    worker.finish()
    assert (len(worker.running), client.status(job)["concurrency"]) == (20, 20)
    worker.finish_everything()
    assert client.results(job) == prompts("row", 500)


def test_a_row_that_kills_the_workers_own_process_is_found_too(rig, client):
    job = client.submit(["a", "killer", "b"])
    run_until_idle(rig.worker(), end="vanish")
    assert client.results(job) == ["a", "engine_crash", "b"]


def test_workers_that_vanish_with_a_batch_add_no_strike_to_a_row(rig, client):
    job = client.submit(["unlucky"])
    worker = rig.worker().die()
    client.submit(prompts("row", 7))
    # A restarted broker does not know that a crash is being isolated, and so it puts other rows beside the suspect.
    rig.restart_broker()
    rig.wait(ROLL_CALL_S)
    assert len(worker.running) == 8
    for _ in range(LOSSES_A_STRIKE):
        worker = worker.vanish()
    worker.finish_everything()
    assert client.results(job) == ["unlucky"]


def test_ten_killers_stop_a_stored_job_and_retry_resumes_it(rig, client):
    job = client.submit([*prompts("killer", 12), *prompts("row", 5)])
    worker, _ = run_until_idle(rig.worker(limit=1))
    status = client.status(job)
    assert (status["state"], status["failed"], status["completed"]) == ("stopped", 10, 0)
    with pytest.raises(JobError, match="retry resumes it"):
        client.call(m.ReadRows(job, "input", 10, 1, wait=True))
    client.call(m.RetryRows(job, []))
    run_until_idle(worker)
    assert client.results(job) == ["engine_crash"] * 12 + prompts("row", 5)


def test_ten_killers_stop_a_live_call(rig, client):
    record = client.generate(prompts("killer", 12))
    run_until_idle(rig.worker(limit=1))
    assert (record.error.code, record.counts.finished) == ("stopped", 10)


def test_a_faulty_gpu_fails_no_row_and_slows_no_job(rig, client):
    faulty, side = rig.worker("faulty", 50, gpus=["0"]), rig.worker("side", 0, gpus=["0"], side=True)
    sound = [rig.worker(f"sound {n}", 50, gpus=[str(n)]) for n in (1, 2)]
    job, deaths = client.submit(prompts("row", 400)), 0
    while client.status(job)["state"] == "running":
        if faulty.running:
            faulty, deaths = faulty.die(), deaths + 1
        for worker in sound:
            worker.finish()
    assert client.results(job) == prompts("row", 400)
    assert (client.status(job)["concurrency"], side.started) == (None, [])
    assert deaths < 10


def test_a_worker_that_has_cleared_a_suspect_convicts_by_itself(rig, client):
    crashed = rig.worker("crashed")
    job = client.submit(["killer", "a"])
    other = rig.worker("other")
    _, deaths = run_until_idle(crashed)
    assert (deaths, client.results(job), other.started) == ([2, 1, 1], ["engine_crash", "a"], [])


def test_a_lone_suspect_has_its_last_try_elsewhere_and_harms_no_row_there(rig, client):
    crashed = rig.worker("crashed", limit=1)
    job = client.submit(["killer"])
    other = rig.worker("other")
    client.submit(prompts("row", 8))
    crashed = crashed.die()
    assert "killer" not in crashed.running + other.running
    _, deaths = run_until_idle(other)
    assert (deaths, client.results(job)) == ([1], ["engine_crash"])


def test_suspects_move_to_another_worker_if_theirs_never_finishes_loading(rig, client):
    crashed = rig.worker("crashed")
    client.submit(prompts("row", 4))
    other = rig.worker("other")
    crashed.tracker.died("it died", out_of_memory=False)
    rig.settle()
    crashed.fall_silent()
    restarted = Worker(rig, crashed.info, 0)
    restarted.tracker.state = "loading"
    restarted.join()
    rig.wait(LOAD_WAIT_S)
    assert not other.running
    rig.wait(RESTART_WAIT_S + 1)
    assert other.running == ["row 0"]


def test_a_killer_that_is_cancelled_does_not_slow_the_job_beside_it(rig, client):
    worker, job = rig.worker(), client.open_job()
    client.add(job, ["a", "b"])
    call = client.generate(["killer"])
    worker = worker.die()
    client.tracker.close(call)
    rig.settle()
    worker.finish_everything()
    assert (client.results(job), client.status(job)["concurrency"]) == (["a", "b"], None)


def test_a_batch_that_kills_the_second_isolation_worker_too_halves_concurrency(rig, client):
    job = client.open_job()
    client.add(job, prompts("row", 100))
    workers = [rig.worker("crashed", 100), rig.worker("other", 100)]
    while client.status(job)["completed"] < 100:
        workers = [worker.die() if len(worker.running) > 20 else worker.finish() or worker for worker in workers]
    assert (client.results(job), client.status(job)["concurrency"]) == (prompts("row", 100), 50)


def stay_down(rig, worker):
    worker.tracker.died("it died", out_of_memory=False)
    worker.tracker.session.send(m.Bye())
    rig.settle()
    worker.fall_silent()


@pytest.mark.parametrize("position", [275, 663, 1275, 1729])
def test_a_faulty_gpu_beside_a_real_killer_fails_no_good_row(rig, client, position):
    texts = prompts("row", 2000)
    texts[position] = "killer"
    workers, back_at = {name: rig.worker(name, 50, gpus=[name]) for name in ("faulty", "a", "b")}, {}
    job = client.submit(texts)
    while client.status(job)["state"] in ("running", "waiting") and rig.now < 4000:
        for name, worker in workers.items():
            if name in back_at:
                if rig.now >= back_at[name]:
                    workers[name], _ = Worker(rig, worker.info, 50).join(), back_at.pop(name)
            elif worker.running and (name == "faulty" or "killer" in worker.running):
                stay_down(rig, worker)
                back_at[name] = rig.now + (19 if name == "faulty" else 20)
            elif rig.now % 10 == 0:
                worker.finish()
        rig.wait(1)
    assert client.results(job) == [text.replace("killer", "engine_crash") for text in texts]


def test_a_crash_isolation_whose_job_is_cancelled_leaves_nothing_for_the_next(rig, client):
    job = client.submit(["a", "killer"])
    worker = rig.worker().die()
    while worker.running != ["killer"]:
        worker.finish()
    stay_down(rig, worker)
    client.call(m.CancelJob(job))
    assert rig.broker.registry.schedulers["model"].isolation == CrashIsolation()
