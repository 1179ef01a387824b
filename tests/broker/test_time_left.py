"""The time left, from the real broker, worker and client in virtual time."""

import random

import pytest

from benchmarks.scale.virtual_pool import virtual_pool
from benchmarks.scale.workloads import Machine, Prompt, machine, passage
from promptmill.protocol import messages as m
from promptmill.protocol.work import Work, work_of
from tests.broker.rig import prompts, rows

ENGINES = {
    "prompts cost nothing": machine(max_num_seqs=32, step_ms=40),
    "prompts cost as on a GPU": Machine(machine(max_num_seqs=64).options, slowdown=10),
}
WAYS = {
    "stored": lambda pool, prompts: pool.finish(pool.submit(prompts)),
    "generate": lambda pool, prompts: pool.generate(prompts),
}


def mixed_lengths(*, share_a_prefix=False):
    """Each answer is as long as its prompt, and no limit says so. With one prefix, they run from short to long."""
    chance = random.Random(0)
    return [Prompt(passage(0 if share_a_prefix else n, chance.randint(2, 150)), None) for n in range(1500)]


def mixed_limits():
    return [Prompt(passage(n, 20), 30 if n % 5 == 0 else 3) for n in range(6000)]


def alike(count, answer_tokens):
    return [Prompt(passage(n, 5), answer_tokens) for n in range(count)]


def watch(pool):
    """A list that gains the time and all the estimates, twice a second."""
    seen = []
    pool.clock.every(0.5, lambda: seen.append((pool.clock.now, pool.times_left())))
    return seen


def check(seen, job, since=0.0, shown=0.6):
    """After a tenth of the job's time, the estimate is within 30% or blank, and mostly it is not blank."""
    its = [(at, times[job]) for at, times in seen if job in times and at >= since]
    ended_at = its[-1][0] + 0.25
    late = its[len(its) // 10 :]
    ratios = [seconds / (ended_at - at) for at, seconds in late if seconds is not None]
    assert len(ratios) > shown * len(late)
    assert min(ratios) > 0.7 and max(ratios) < 1.3


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("workload", [mixed_lengths, mixed_limits])
def test_the_time_left_is_near_the_truth_when_rows_differ_in_cost(workload, engine, way):
    with virtual_pool([ENGINES[engine]]) as pool:
        seen = watch(pool)
        WAYS[way](pool, workload())
    (job,) = {job for _, times in seen for job in times}
    check(seen, job)


def test_it_is_near_the_truth_when_the_rows_grow_longer_and_longer():
    with virtual_pool([ENGINES["prompts cost nothing"]]) as pool:
        seen = watch(pool)
        pool.finish(job := pool.submit(mixed_lengths(share_a_prefix=True)))
    check(seen, job.id, shown=0.4)


@pytest.mark.parametrize(("count", "answer_tokens"), [(600, 40), (3000, 5)])
def test_it_allows_for_the_share_that_a_job_gains_when_another_ends(count, answer_tokens):
    with virtual_pool([ENGINES["prompts cost nothing"]] * 2) as pool:
        seen = watch(pool)
        first = pool.submit(alike(6000, 20))
        pool.clock.run_for(20)
        second, since = pool.submit(alike(count, answer_tokens)), pool.clock.now
        pool.finish(first)
    check(seen, first.id, since)
    check(seen, second.id, shown=0.4)


def work_through(rig, worker, seconds):
    for _ in range(2 * seconds):
        worker.finish(5)
        rig.wait(0.5)


def test_a_job_that_waits_behind_another_has_none_yet_and_does_not_hide_the_others(rig, client):
    worker = rig.worker()
    job, later = client.submit(prompts("a", 1000)), client.submit(prompts("b", 50), priority=1)
    work_through(rig, worker, 10)
    assert client.status(job)["seconds_left"] == pytest.approx(90, rel=0.05)
    assert client.status(later)["seconds_left"] is None


def test_it_is_blank_while_more_rows_may_come_and_while_no_worker_makes_progress(rig, client):
    worker, job = rig.worker(), client.open_job()
    client.add(job, prompts("a", 1000))
    work_through(rig, worker, 10)
    assert client.status(job)["seconds_left"] is None
    client.call(m.CloseJob(job))
    work_through(rig, worker, 10)
    assert client.status(job)["seconds_left"] == pytest.approx(80, rel=0.05)
    worker.beat = lambda: worker.tracker.heartbeat(8, 0.0, {}, rig.now, stalled_s=60)
    rig.wait(1)
    assert client.status(job)["seconds_left"] is None


def test_a_restarted_broker_counts_the_work_that_is_left_of_a_large_job(rig, client):
    worker, texts = rig.worker(), prompts("a", 4500)
    job = client.open_job()
    client.add(job, texts[:4000], max_tokens=7)
    client.add(job, texts[4000:])
    client.call(m.CloseJob(job))
    worker.finish()
    finished = set(client.results(job))
    left = [
        row for text, row in zip(texts, rows(texts[:4000], 7) + rows(texts[4000:]), strict=True) if text not in finished
    ]
    rig.restart_broker()
    rig.wait(2)
    assert rig.broker.stored.feeders[job].job.work_left == work_of(left) != Work()
