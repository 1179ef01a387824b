"""Cases about sharing workers and sharing work, in virtual time."""

from collections.abc import Iterator
from statistics import median

from .figures import Figure, Setup
from .fixed_split import fixed_split
from .virtual_pool import run_job, virtual_pool
from .workloads import Prompt, machine, unrelated

_CALL_EVERY_S = 1.0


def slow_worker(setup: Setup) -> Iterator[Figure]:
    prompts = list(unrelated(setup.size(20_000, 8000), 256, range(16, 257)))
    machines = [machine()._replace(slowdown=3.0), *[machine()] * 3]
    ideal_s = fixed_split(prompts, [machine()]).time_s / sum(1 / each.slowdown for each in machines)
    ours_s, dealt_s = run_job(prompts, machines).time_s, fixed_split(prompts, machines).time_s
    yield Figure(
        f"Four workers, one of them three times slower: {len(prompts):,} rows",
        f"{ours_s:.1f} s, {ours_s / ideal_s:.2f}x the ideal",
        f"ideal {ideal_s:.1f} s; fixed split {dealt_s:.1f} s, {dealt_s / ideal_s:.2f}x",
    )


def many_samples(setup: Setup) -> Iterator[Figure]:
    prompts, machines = [prompt._replace(samples=64) for prompt in unrelated(5, 512, range(512, 513))], [machine()] * 4
    ideal_s = fixed_split([prompts[0]._replace(samples=5 * 64 // 4)], machines[:1]).time_s
    ours_s, dealt_s = run_job(prompts, machines).time_s, fixed_split(prompts, machines).time_s
    yield Figure(
        "Five prompts with `n=64`, on four workers",
        f"{ours_s:.1f} s, {ours_s / ideal_s:.2f}x the ideal",
        f"ideal {ideal_s:.1f} s; whole requests {dealt_s:.1f} s, {dealt_s / ideal_s:.2f}x",
    )


def uneven_tail(setup: Setup) -> Iterator[Figure]:
    rows = setup.size(2000, 400)
    prompts = [*unrelated(rows // 4, 64, range(1024, 1025)), *unrelated(rows - rows // 4, 64, range(32, 33))]
    machines = [machine(kv_tokens=rows * 16)] * 4
    ours, dealt = run_job(prompts, machines), fixed_split(prompts, machines)
    yield Figure(
        f"{rows:,} rows, of which a quarter have long answers, on four workers with small caches",
        f"{ours.time_s:.1f} s, idlest worker {ours.least_busy:.1%} busy",
        f"round robin, which is even here: {dealt.time_s:.1f} s",
    )


def small_call(setup: Setup) -> Iterator[Figure]:
    five = list(unrelated(5, 32, range(16, 17)))
    with virtual_pool([machine()] * 4) as pool:
        idle_s = pool.generate(five)
    jobs = {
        "long answers": list(unrelated(setup.size(30_000, 8000), 32, range(16, 257))),
        "long prompts": list(unrelated(setup.size(4000, 500), 1000, range(8, 17))),
    }
    for name, job in jobs.items():
        alone_s = run_job(job, [machine()] * 4).time_s
        job_s, times_s = _call_during(job, five)
        yield Figure(
            f"Five prompts at a higher priority, every second during {len(job):,} rows with {name}",
            f"median {median(times_s):.2f} s, longest {max(times_s):.2f} s; the job takes {job_s / alone_s:.3f}x",
            f"{idle_s:.2f} s on an idle pool; the job alone {alone_s:.1f} s",
        )


def _call_during(job: list[Prompt], call: list[Prompt]) -> tuple[float, list[float]]:
    """The job's time, and each call's."""
    with virtual_pool([machine()] * 4) as pool:
        record, times_s = pool.submit(job), []
        while record.unfinished:
            next_at = pool.clock.now + _CALL_EVERY_S
            times_s.append(pool.generate(call, priority=-1))
            pool.clock.run_until(lambda: not record.unfinished or pool.clock.now >= next_at)  # noqa: B023
        return pool.finish(record).time_s, times_s
