"""How memory and wall time grow with a job, on real processes. The engines take no time, so all cost is ours."""

import asyncio
import json
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import psutil

from promptmill import AsyncClient, Pool

from .figures import Figure, Setup
from .memory import in_fresh_process, peak_mib, peaks_mib

_PARAMS = {"max_tokens": 8}
_WHOLE = _PARAMS | {"output_kind": "FINAL_ONLY"}
_FILLER = " ".join(["and a few more words"] * 8)
_RUN_OPTIONS = "--model sim --engine sim --workers 2 --max-tokens 8 --step-ms 0"


class Cost(NamedTuple):
    time_s: float
    peak_mib: float  # of all processes together


def million_rows(setup: Setup) -> Iterator[Figure]:
    rows = setup.size(1_000_000, 50_000)
    large, small = _file_run(rows), _file_run(rows // 10)
    yield Figure(
        f"A file run of {rows:,} rows: memory of all processes",
        f"{large.peak_mib:.0f} MiB, {large.peak_mib / small.peak_mib:.2f}x",
        f"{small.peak_mib:.0f} MiB for {rows // 10:,}",
    )
    yield _time(f"A file run of {rows:,} rows: time", large, small, rows // 10)


def live_call(setup: Setup) -> Iterator[Figure]:
    rows = setup.size(100_000, 20_000)
    large, small = (in_fresh_process(_live_call, count) for count in (rows, rows // 10))
    yield Figure(
        f"A live call of {rows:,} prompts: memory above the idle pool's",
        f"{large.peak_mib:.0f} MiB, {large.peak_mib / small.peak_mib:.1f}x",
        f"{small.peak_mib:.0f} MiB for {rows // 10:,}",
    )
    yield _time(f"A live call of {rows:,} prompts: time", large, small, rows // 10)


def many_calls(setup: Setup) -> Iterator[Figure]:
    calls = setup.size(50_000, 5_000)
    # The small case is over in a second, so one run of it says little.
    before, large, *after = (in_fresh_process(_many_calls, calls // each) for each in (10, 1, 10, 10))
    small = sorted([before, *after])[1]
    yield _time(f"{calls:,} calls of one prompt, all at once: time", large, small, calls // 10)


def _file_run(rows: int) -> Cost:
    with tempfile.TemporaryDirectory() as folder:
        prompts, answers = Path(folder, "prompts.jsonl"), Path(folder, "answers.jsonl")
        with prompts.open("w") as file:
            file.writelines(json.dumps({"prompt": prompt}) + "\n" for prompt in _prompts(rows))
        command = [sys.executable, "-m", "promptmill", "run", str(prompts), "-o", str(answers), *_RUN_OPTIONS.split()]
        peaks: dict[int, float] = {}
        started = time.perf_counter()
        with Path(folder, "log").open("w+") as log, psutil.Popen(command, stdout=log, stderr=log) as run:
            while run.poll() is None:
                peaks |= peaks_mib(run)
                time.sleep(0.1)
            time_s = time.perf_counter() - started
            if run.returncode:
                raise RuntimeError(f"the run failed: {Path(log.name).read_text()[-2000:]}")
        with answers.open("rb") as lines:
            _check(sum(1 for _ in lines), rows)
    return Cost(time_s, sum(peaks.values()))


def _live_call(rows: int) -> Cost:
    with Pool("sim", engine="sim", step_ms=0, workers=2) as pool:
        pool.generate("warm up", _PARAMS, use_tqdm=False)
        idle_mib, started = peak_mib(), time.perf_counter()
        outputs = pool.generate(list(_prompts(rows)), _PARAMS, use_tqdm=False)
        cost = Cost(time.perf_counter() - started, peak_mib() - idle_mib)
    _check(sum(output.error is None for output in outputs), rows)
    return cost


def _many_calls(calls: int) -> Cost:
    async def ask(client: AsyncClient, prompt: str) -> int:
        return sum([output.finished async for output in client.generate(prompt, _WHOLE, prompt)])

    async def ask_all(address: str) -> Cost:
        async with AsyncClient(address) as client:
            await ask(client, "warm up")
            started = time.perf_counter()
            _check(sum(await asyncio.gather(*(ask(client, prompt) for prompt in _prompts(calls)))), calls)
            return Cost(time.perf_counter() - started, peak_mib())

    with Pool("sim", engine="sim", step_ms=0, workers=2) as pool:
        return asyncio.run(ask_all(pool.address))


def _prompts(count: int) -> Iterator[str]:
    return (f"Question {number}: {_FILLER}" for number in range(count))


def _check(got: int, wanted: int) -> None:
    if got != wanted:
        raise RuntimeError(f"{got:,} came back, where {wanted:,} should have")


def _time(case: str, large: Cost, small: Cost, small_rows: int) -> Figure:
    figure = f"{large.time_s:.1f} s, {large.time_s / small.time_s:.1f}x"
    baseline = f"{small.time_s:.2f} s for {small_rows:,}"
    return Figure(case, figure, baseline)
