"""Cases on a real pool of processes, in wall time. Its engines take no time, so all that is left is our own cost."""

import time
from collections.abc import Callable, Iterator
from statistics import median, quantiles
from typing import NamedTuple

from promptmill import Pool

from .figures import Figure, Setup
from .memory import in_fresh_process, peak_mib

_PARAMS = {"max_tokens": 8}
_FILLER = " ".join(["and a few more words"] * 8)
_STEP_MS = 5


class Cost(NamedTuple):
    time_s: float
    peak_mib: float  # of all processes together
    idle_mib: float


def million_rows(setup: Setup) -> Iterator[Figure]:
    rows = setup.size(1_000_000, 50_000)
    large, small = (in_fresh_process(_measure, _stored_job, count) for count in (rows, rows // 10))
    yield Figure(
        f"A stored job of {rows:,} rows: memory of all processes",
        f"{large.peak_mib:.0f} MiB, {large.peak_mib / small.peak_mib:.2f}x",
        f"{small.peak_mib:.0f} MiB for {rows // 10:,}",
        "at most 1.3x",
        large.peak_mib <= 1.3 * small.peak_mib,
    )
    yield _time(f"A stored job of {rows:,} rows: time", large, small, rows // 10)


def live_call(setup: Setup) -> Iterator[Figure]:
    rows = setup.size(100_000, 20_000)
    large, small = (in_fresh_process(_measure, _live_call, count) for count in (rows, rows // 10))
    large_mib, small_mib = large.peak_mib - large.idle_mib, small.peak_mib - small.idle_mib
    yield Figure(
        f"A live call of {rows:,} prompts: memory above the idle pool's",
        f"{large_mib:.0f} MiB, {large_mib / small_mib:.1f}x",
        f"{small_mib:.0f} MiB for {rows // 10:,}",
        "at most 10x",
        large_mib <= 10 * small_mib,
    )
    yield _time(f"A live call of {rows:,} prompts: time", large, small, rows // 10)


def one_token(setup: Setup) -> Iterator[Figure]:
    times_ms = []
    with Pool("sim", engine="sim", step_ms=_STEP_MS, workers=2) as pool:
        for prompt in _prompts(setup.size(500, 50)):
            time.sleep(0.005)  # so that every process is asleep again
            started = time.perf_counter()
            (output,) = pool.generate(prompt, {"max_tokens": 1}, use_tqdm=False)
            times_ms.append((time.perf_counter() - started) * 1000 - _STEP_MS)
            _check(len(output.outputs[0].token_ids), 1)
    yield Figure(
        "A one-token call on an idle pool: time above the engine's",
        f"median {median(times_ms):.2f} ms, 90th percentile {quantiles(times_ms, n=10)[-1]:.2f} ms",
        f"the engine's step, {_STEP_MS} ms",
        "median at most 3 ms",
        median(times_ms) <= 3,
    )


def _measure(work: Callable[[Pool, int], int], rows: int) -> Cost:
    with Pool("sim", engine="sim", step_ms=0, workers=2) as pool:
        pool.generate("warm up", _PARAMS, use_tqdm=False)
        idle_mib, started = peak_mib(), time.perf_counter()
        _check(work(pool, rows), rows)
        return Cost(time.perf_counter() - started, peak_mib(), idle_mib)


def _stored_job(pool: Pool, rows: int) -> int:
    return sum(output.error is None for output in pool.submit(_prompts(rows), _PARAMS).results())


def _live_call(pool: Pool, rows: int) -> int:
    return sum(output.error is None for output in pool.generate(list(_prompts(rows)), _PARAMS, use_tqdm=False))


def _prompts(count: int) -> Iterator[str]:
    return (f"Question {number}: {_FILLER}" for number in range(count))


def _check(got: int, wanted: int) -> None:
    if got != wanted:
        raise RuntimeError(f"{got:,} came back, where {wanted:,} should have")


def _time(case: str, large: Cost, small: Cost, small_rows: int) -> Figure:
    figure = f"{large.time_s:.1f} s, {large.time_s / small.time_s:.1f}x"
    baseline = f"{small.time_s:.2f} s for {small_rows:,}"
    return Figure(case, figure, baseline, "at most 13x", large.time_s <= 13 * small.time_s)
