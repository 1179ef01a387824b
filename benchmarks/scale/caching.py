"""Cases about the prefix cache, in virtual time."""

from collections.abc import Iterator
from itertools import islice

from .figures import Figure, Setup
from .fixed_split import Tally, fixed_split
from .memory import in_fresh_process, peak_mib
from .virtual_pool import run_job, virtual_pool
from .workloads import MOONCAKE_BLOCK_TOKENS, MOONCAKE_SCALE, Documents, machine, mooncake

SCALE = 16
FILE_ROWS_A_SECOND = 10_000  # 100 MB a second, at the size that the rows stand for


def mooncake_trace(setup: Setup) -> Iterator[Figure]:
    case = "Cache hits on the Mooncake trace: 4 workers, 700 blocks each"
    if setup.data is None:
        yield Figure(case, "needs `--data`", "")
        return
    prompts = list(islice(mooncake(setup.data), 2000 if setup.quick else None))
    machines = [machine(scale=MOONCAKE_SCALE, kv_tokens=700 * MOONCAKE_BLOCK_TOKENS)] * 4
    ours, dealt = run_job(prompts, machines).hit_rate, fixed_split(prompts, machines).hit_rate
    in_order = fixed_split(prompts, machines[:1]).hit_rate
    endless = fixed_split(prompts, [machine(scale=MOONCAKE_SCALE, kv_tokens=2**50)]).hit_rate
    baseline = f"endless cache {endless:.1%}; file order on one engine {in_order:.1%}; round robin {dealt:.1%}"
    yield Figure(case, f"{ours:.1%}", baseline)


def shuffled_file(setup: Setup) -> Iterator[Figure]:
    large = Documents(setup.size(100_000, 5000), questions=6, document_tokens=2048 // SCALE)
    small = large._replace(documents=large.documents // 10)
    ours, large_mib = in_fresh_process(_run_file, large)
    _, small_mib = in_fresh_process(_run_file, small)
    dealt = fixed_split(large.prompts(), [machine(scale=SCALE)] * 4)
    best = 1 - large.least_computed() / ours.prompt_tokens
    yield Figure(
        f"Cache hits in a shuffled file of {large.rows:,} rows, six on each document",
        f"{ours.hit_rate:.1%}",
        f"best possible {best:.1%}; round robin {dealt.hit_rate:.1%}",
    )
    yield Figure(
        "Memory for that file",
        f"{large_mib:.0f} MiB, {large_mib / small_mib:.2f}x",
        f"{small_mib:.0f} MiB for {small.rows:,} rows",
    )


def _run_file(file: Documents) -> tuple[Tally, float]:
    with virtual_pool([machine(scale=SCALE)] * 4) as pool:
        return pool.run_file(file.prompts(), FILE_ROWS_A_SECOND), peak_mib()


def shared_prefixes(setup: Setup) -> Iterator[Figure]:
    machines = [machine(scale=SCALE)] * 8
    hot = Documents(1, setup.size(40_000, 20_000), document_tokens=2048 // SCALE)
    ours, dealt = run_job(hot.prompts(), machines), fixed_split(hot.prompts(), machines)
    yield Figure(
        f"One hot prefix: {hot.rows:,} rows, 8 workers",
        _describe(hot, ours, "the prefix"),
        f"round robin: {_describe(hot, dealt, 'the prefix')}",
    )
    many = Documents(setup.size(6000, 2000), 6, document_tokens=1024 // SCALE, systems=4, system_tokens=2048 // SCALE)
    ours, dealt = run_job(many.prompts(), machines), fixed_split(many.prompts(), machines)
    yield Figure(
        f"Four system prompts over {many.documents:,} documents, six rows on each, 8 workers",
        _describe(many, ours, "a document"),
        f"round robin: {_describe(many, dealt, 'a document')}",
    )


def _times_computed(file: Documents, tally: Tally) -> float:
    """Whatever was computed beyond the least possible is charged to the documents."""
    return 1 + (tally.computed_tokens - file.least_computed()) / (file.documents * file.document_tokens)


def _describe(file: Documents, tally: Tally, what: str) -> str:
    computed = f"{what} computed {_times_computed(file, tally):.2f} times"
    return f"{tally.time_s:.1f} s, idlest worker {tally.least_busy:.1%} busy, {computed}"
