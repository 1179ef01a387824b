"""What must hold after every turn of the broker, and what must be left once everything is over."""

from itertools import chain

from promptmill.protocol import limits, parts


def check_broker(broker):
    for scheduler in broker.registry.schedulers.values():
        _check_workers(scheduler)
        assert all(scheduler.jobs.get(job.id) is job for job in scheduler.isolation.waiting), "a suspect has no job"
        for job in scheduler.jobs.values():
            assert (job.id in broker.live.jobs) != (job.id in broker.stored.feeders), "a job needs exactly one record"
            _check_window(scheduler, job)
    for job_id, feeder in broker.stored.feeders.items():
        assert feeder.job.upstream >= 0
        assert feeder.job.upstream + len(feeder.job.entries) == broker.stored.records[job_id].unfinished


def _check_workers(scheduler):
    ready = [worker for worker in scheduler.workers.values() if worker.state == "ready"]
    assert scheduler.ready.total() == len(ready)
    assert set(scheduler.has_credit) == {
        w for w in ready if w.active < w.limit and w.active_bytes < limits.WINDOW_BYTES
    }
    by_worker = {
        (job_id, ticket, worker)
        for worker in scheduler.workers.values()
        for job_id, tickets in scheduler.leases.of_worker(worker).items()
        for ticket in tickets
    }
    by_job = {(job_id, *lease) for job_id, leases in scheduler.leases.holders.items() for lease in leases.items()}
    assert by_worker == by_job, "a lease has no worker, or has two"


def _check_window(scheduler, job):
    backlog = job.backlog
    entries = chain(backlog.ahead, backlog.queue, *backlog.lanes.values())
    waiting = {entry.request.ticket for entry in entries if entry.waiting}
    to_run = job.entries.keys() - job.divisions.keys()
    for whole, division in job.divisions.items():
        to_run |= division.unanswered.keys()
        samples = [number for part in (*division.unanswered, *division.outputs) for number in parts.samples_of(part)]
        assert sorted(samples) == list(range(parts.divisible_samples(job.entries[whole].request)))
        assert whole not in scheduler.leases.of_job(job.id), "a request runs both whole and in parts"
    leased = to_run & scheduler.leases.of_job(job.id).keys()
    places = [*waiting, *leased, *scheduler.isolation.waiting.get(job, ())]
    assert sorted(places) == sorted(to_run), "a request must be in exactly one place"
    assert backlog.size == len(waiting)
    assert job.size_bytes == sum(len(entry.request.body) for entry in job.entries.values())


def leftovers(world):
    """A name for each thing that is still held."""
    broker = world.broker.broker
    if broker is None:
        return ["the broker is down"]
    held = {"live jobs": broker.live.jobs, "stored jobs": broker.stored.records, "feeders": broker.stored.feeders}
    for model, scheduler in broker.registry.schedulers.items():
        held[f"windows for {model}"] = scheduler.jobs
        held[f"leases for {model}"] = scheduler.leases.holders
        held[f"a crash isolation for {model}"] = scheduler.isolation.waiting or scheduler.isolation.worker_id
        held[f"credit for {model}"] = any(w.active or w.active_bytes for w in scheduler.workers.values())
    for worker in world.workers:
        if tracker := worker.tracker:
            held[f"requests at {worker.name}"] = tracker.runs or tracker.active_bytes or worker.engine.running
            held[f"outputs at {worker.name}"] = tracker.owes_outputs or tracker.held_bytes
    for client in world.clients:
        held[f"calls at {client.name}"] = client.tracker and client.tracker.is_waiting
    for table in ("jobs", "batches", "requests", "queue", "strikes", "outputs"):
        held[f"rows in {table}"] = world.broker.database.execute(f"select 1 from {table}").fetchone()
    return [name for name, something in held.items() if something]
