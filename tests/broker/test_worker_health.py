"""What `status` says about workers that are lost, restarting or stuck."""

from dataclasses import replace

from promptmill.broker.models import worker_health
from promptmill.protocol import messages as m
from tests.broker.rig import Worker


def troubles(client, tenant=None):
    status = client.call(m.GetStatus(tenant=tenant))
    workers = status["workers"] + status["lost_workers"]
    return {w["id"]: w["trouble"] and (w["trouble"]["kind"], w["trouble"]["cause"]) for w in workers}


def test_a_worker_that_falls_silent_is_stuck_and_then_lost_until_another_takes_its_rank(rig, client):
    rig.worker("a")
    rig.worker("b").fall_silent()
    rig.wait(4)
    assert troubles(client) == {"a": None, "b": ("stuck", "it has stopped answering")}
    rig.wait(7)
    status = client.call(m.GetStatus())
    assert [worker["id"] for worker in status["workers"]] == ["a"]
    assert status["lost_workers"][0]["trouble"] == {
        "kind": "lost",
        "since": 10.5,
        "cause": "it did not answer for 10 s",
    }
    rig.worker("elsewhere", model="other")
    assert "b" in troubles(client)
    rig.worker("c")
    assert "b" not in troubles(client)


def test_a_lost_worker_is_forgotten_in_the_end(rig, client, monkeypatch):
    monkeypatch.setattr(worker_health, "REMEMBER_S", 30)
    rig.worker().fall_silent()
    rig.wait(40)
    assert troubles(client)
    rig.wait(2)
    assert not troubles(client)


def test_an_engine_that_keeps_dying_is_restarting_also_in_the_moments_when_it_is_ready(rig, client):
    worker = rig.worker().die()
    assert troubles(client) == {"w": None}
    worker.die()
    assert troubles(client) == {"w": ("restarting", "it died")}
    rig.wait(worker_health.CRASH_LOOP_S)
    [described] = client.call(m.GetStatus())["workers"]
    assert (described["trouble"], described["losses"], described["last_loss"]["cause"]) == (None, 2, "it died")


def test_an_engine_that_keeps_dying_is_restarting_between_its_starts_and_lost_once_they_cease(rig, client):
    last = rig.worker().die()
    last.tracker.session.send(m.Bye("it died again"))
    rig.settle()
    last.fall_silent()
    rig.wait(30)
    assert troubles(client) == {"w": ("restarting", "it died again")}
    rig.wait(worker_health.CRASH_LOOP_S)
    assert troubles(client) == {"w": ("lost", "it died again")}


def test_a_worker_that_loads_again_is_restarting_for_the_cause_that_its_supervisor_saw(rig, client):
    first = rig.worker()
    first.fall_silent()
    second = Worker(rig, replace(first.info, pid=2, restart_cause="it was killed"), 8)
    second.tracker.state = "loading"
    second.join()
    assert troubles(client) == {"w": ("restarting", "it was killed")}
    assert "killed" not in str(client.call(m.GetStatus(tenant="lab")))
    assert troubles(client, "lab")["w"][0] == "restarting"


def test_a_worker_that_leaves_on_purpose_is_not_missed_but_one_that_cannot_go_on_is(rig, client):
    leaving, draining, failing = rig.worker("a").die(), rig.worker("b"), rig.worker("c")
    draining.tracker.state = "draining"
    leaving.tracker.session.send(m.Bye())
    failing.tracker.session.send(m.Bye("no such model"))
    rig.settle()
    for worker in (leaving, draining, failing):
        worker.fall_silent()
    rig.wait(11)
    assert troubles(client) == {"c": ("lost", "no such model")}


def test_an_engine_that_makes_no_step_is_stuck(rig, client):
    worker = rig.worker()
    for stalled_s, kind in [(11, "stuck"), (0, None)]:
        worker.tracker.heartbeat(1, 0.0, {}, rig.now, stalled_s)
        rig.settle()
        assert (troubles(client)["w"] or [None])[0] == kind


def test_a_load_shows_its_phase_and_is_stuck_after_two_minutes_without_progress(rig, client):
    worker = Worker(rig, m.WorkerInfo("w", "host", 1, "m"), 8)
    worker.tracker.state = "loading"
    worker.join()
    for idle_s, trouble in [(119, None), (121, ("stuck", "its load makes no progress"))]:
        worker.tracker.heartbeat(0, 0.0, {}, rig.now, loading=m.Loading("compiling", idle_s=idle_s))
        rig.settle()
        assert troubles(client) == {"w": trouble}
        assert client.call(m.GetStatus())["workers"][0]["loading"]["phase"] == "compiling"
