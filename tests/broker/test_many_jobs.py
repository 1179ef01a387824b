"""Jobs that are over cost the broker nothing."""

import sys

import pytest

from promptmill.errors import JobError
from promptmill.protocol import messages as m
from tests.broker.rig import prompts


def lines_run(action):
    """A measure of work that does not depend on the clock."""
    lines, earlier = 0, sys.gettrace()

    def trace(frame, event, argument):
        nonlocal lines
        lines += event == "line"
        return trace

    sys.settrace(trace)
    try:
        action()
    finally:
        sys.settrace(earlier)
    return lines


@pytest.mark.parametrize("ttl_s", [None, 3600])
def test_an_idle_broker_that_is_polled_does_the_same_work_however_many_jobs_are_over(rig, client, ttl_s):
    rig.worker()

    def idle():
        rig.wait(2)
        return client.call(m.GetOverview())

    work = []
    for _ in range(2):
        for _ in range(100):
            client.submit([], ttl_s=ttl_s)
        idle()
        work.append(lines_run(idle))
    assert work[0] == work[1]
    assert idle()["job_counts"]["finished"] == len(client.call(m.GetStatus())["jobs"]) == 200


def test_a_job_expires_at_the_time_that_it_was_last_given_also_after_a_restart(rig, client):
    sooner, later, deleted, kept = (client.submit([], ttl_s=ttl_s) for ttl_s in (100, 5, 5, None))
    for _ in range(10):
        client.call(m.ExpireJob(sooner, 5))
        client.call(m.ExpireJob(later, 20))
        client.call(m.ExpireJob(later, 30))
    client.call(m.DeleteJob(deleted))
    rig.wait(21)
    assert [job["id"] for job in client.call(m.GetStatus())["jobs"]] == [later, kept]
    rig.restart_broker()
    rig.wait(10)
    with pytest.raises(JobError, match="expired"):
        client.status(later)
    assert client.call(m.GetOverview())["job_counts"]["finished"] == 1


def test_the_overview_counts_what_the_status_lists(rig, client):
    def overview():
        now = client.call(m.GetOverview())
        counts = {state: count for state, count in now["job_counts"].items() if count}
        return counts, now["live_calls"], sum(now["backlog"].values()), len(now["running_jobs"])

    cancelled, _ = client.submit(prompts("a", 3)), client.submit(prompts("b", 20))
    client.generate(prompts("c", 2))
    assert overview() == ({"waiting": 2}, 1, 25, 0)
    client.call(m.CancelJob(cancelled))
    worker = rig.worker()
    assert overview() == ({"cancelled": 1, "running": 1}, 1, 22, 1)
    worker.finish_everything()
    client.call(m.DeleteJob(cancelled))
    counts, _, _, running = overview()
    assert (counts, running) == ({"finished": 1}, 0)
