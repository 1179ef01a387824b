"""The scale benchmarks in virtual time give the same figures on any machine, so they can guard the scheduler."""

from benchmarks.scale.fixed_split import fixed_split
from benchmarks.scale.virtual_pool import run_job, virtual_pool
from benchmarks.scale.workloads import Documents, machine, unrelated

FILE = Documents(400, questions=6, document_tokens=64, systems=2, system_tokens=128)
MACHINES = [machine(scale=16, kv_tokens=40_000)] * 4


def test_a_shuffled_file_computes_each_document_about_once_where_round_robin_does_not() -> None:
    ours, dealt = run_job(FILE.prompts(), MACHINES), fixed_split(FILE.prompts(), MACHINES)

    assert ours.prompt_tokens == dealt.prompt_tokens
    assert FILE.least_computed() <= ours.computed_tokens <= 1.2 * FILE.least_computed()
    assert dealt.computed_tokens > 4 * FILE.least_computed()
    assert ours.least_busy > 0.9


def test_a_run_in_virtual_time_repeats_exactly() -> None:
    assert run_job(FILE.prompts(), MACHINES) == run_job(FILE.prompts(), MACHINES)


def test_a_slow_worker_does_not_hold_up_a_job_as_it_does_a_fixed_split() -> None:
    prompts, fast = list(unrelated(2000, 32, range(2, 9))), machine(scale=32, max_num_seqs=32)
    machines = [fast._replace(slowdown=3 * fast.slowdown), fast, fast, fast]
    ideal_s = fixed_split(prompts, [fast]).time_s / (3 + 1 / 3)

    assert ideal_s <= run_job(prompts, machines).time_s <= 1.2 * ideal_s
    assert fixed_split(prompts, machines).time_s > 2 * ideal_s


def test_a_small_call_passes_a_long_job_unless_its_priority_is_lower() -> None:
    five = list(unrelated(5, 32, range(4, 5)))
    with virtual_pool([machine(scale=32, max_num_seqs=32)] * 2) as pool:
        job = pool.submit(unrelated(2000, 32, range(2, 9)))
        pool.clock.run_for(1.0)

        pool.generate(five)
        assert job.unfinished > 1500

        pool.generate(five, priority=1)
        assert job.unfinished < 200
