"""Pipelines on the simulated engine, each beside a baseline. The GPU's cases are in `benchmarks.gpu`.

cache    second turns, with an input of ten times the cache; against a pass for each turn
one-call a function of one call; against `generate`. The engine takes its usual time, so this runs for minutes.
replay   a rerun in which every answer is kept; against a bare loop that reads them from SQLite
memory   `run --fn` from a file to a file, with 100,000 rows and with 1,000,000
"""

import argparse
import json
import sqlite3
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgpack
import psutil

from promptmill import Pool, SamplingParams

from .gpu import pipelines
from .gpu.systems import sampling
from .gpu.workloads import Item, Workloads
from .scale.memory import peaks_mib

ONE_CALL = """
async def one_call(llm, row):
    return (await llm.generate(row["prompt"], max_tokens=4)).text
"""


def timed(work: Callable[[], Any]) -> float:
    started = time.monotonic()
    work()
    return time.monotonic() - started


def cache(data: Path, scale: float) -> None:
    def second_turns(outputs: list[Any]) -> float:
        """The share of each first turn's prompt that the second one found in the cache."""
        firsts = {output.prompt: output.num_prompt_tokens for output in outputs if output.prompt.count("\n") == 1}
        seconds = [output for output in outputs if output.prompt not in firsts]
        found = sum(min(each.num_cached_tokens, firsts["\n".join(each.prompt.split("\n")[:2])]) for each in seconds)
        return found / sum(firsts.values())

    items = [item._replace(later_turns=item.later_turns[:1]) for item in Workloads(data, scale).get("turns")]
    tokens = sum(len(item.text.split()) for item in items)
    for workers in (1, 4):
        with Pool("echo", engine="sim", workers=workers, step_ms=2, kv_tokens=tokens // 10 // workers) as pool:
            ours, passes = pipelines.by_map(pool, items), pipelines.by_passes(pool, SamplingParams, items)
        print(
            f"second turns, {workers} workers: {second_turns(ours):.0%} cached; in passes, {second_turns(passes):.0%}"
        )


def one_call(data: Path, scale: float) -> None:
    def compare(name: str, items: list[Item]) -> None:
        async def function(llm: Any, row: dict[str, Any]) -> str:
            return str((await llm.generate(row["prompt"], **row["params"])).text)

        rows = [{"prompt": item.prompt, "params": sampling(item)} for item in items]
        with Pool("echo", engine="sim", workers=1) as pool, tempfile.TemporaryDirectory() as folder:
            plain = timed(lambda: pool.generate([row["prompt"] for row in rows], [row["params"] for row in rows]))
            pool.reset_prefix_cache()
            ours = timed(lambda: pool.map(function, rows, output=Path(folder, "out.jsonl")))
        print(f"one call on {name}: {ours:.1f} s; generate, {plain:.1f} s; speed {plain / ours:.2f}")

    for name in ("chat", "docs"):
        compare(name, Workloads(data, scale).get(name))


def replay(data: Path, scale: float) -> None:
    async def function(llm: Any, row: dict[str, Any]) -> str:
        answer = await llm.chat(row["prompt"], max_tokens=32)
        return str((await llm.chat(f"Judge this: {answer.text}", max_tokens=8)).text)

    def bare_loop() -> None:
        for key in keys:
            msgpack.unpackb(db.execute("select body from answers where key = ?", (key,)).fetchone()[0])

    questions = [item.text for item in Workloads(data, 1).get("short")]
    rows = [f"{number} {questions[number % len(questions)]}" for number in range(round(25_000 * scale))]
    with Pool("echo", engine="sim", workers=1, step_ms=0) as pool, tempfile.TemporaryDirectory() as folder:
        output = Path(folder, "out.jsonl")
        first = timed(lambda: pool.map(function, rows, output=output))
        results: list[Any] = []
        again = timed(lambda: results.append(pool.map(function, rows, output=output)))
        assert results[0].reused == 2 * len(rows)
        [file] = Path(folder).glob("*.state/answers/*.db")
        db = sqlite3.connect(file)
        keys = [key for (key,) in db.execute("select key from answers order by rowid")]
        bare = timed(bare_loop)
    rates = [f"{len(keys) / seconds:,.0f}" for seconds in (again, bare, first)]
    print("calls a second: {} in a rerun; {} in a bare loop; {} in the first run".format(*rates))


def run_file(rows: int, *words: str) -> tuple[float, float]:
    """The seconds, and the peak MiB of all the run's processes together."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "steps.py").write_text(ONE_CALL)
        with Path(folder, "in.jsonl").open("w") as file:
            file.writelines(
                json.dumps({"prompt": f"row {number} has a few more words"}) + "\n" for number in range(rows)
            )
        command = [sys.executable, "-m", "promptmill", "run", "in.jsonl", "-o", "out.jsonl", *words]
        command += ["--model", "echo", "--engine", "sim", "--step-ms", "0", "--workers", "1"]
        started, peaks = time.monotonic(), dict[int, float]()
        run = psutil.Popen(command, cwd=folder, stderr=subprocess.DEVNULL)
        while run.poll() is None:
            peaks |= peaks_mib(run)
            time.sleep(0.1)
        with Path(folder, "out.jsonl").open() as file:
            assert run.returncode == 0 and sum(1 for _ in file) == rows
    return time.monotonic() - started, sum(peaks.values())


def memory(data: Path, scale: float) -> None:
    sizes = [round(rows * scale) for rows in (100_000, 1_000_000)]
    small, large = (run_file(rows, "--fn", "steps.py:one_call")[1] for rows in sizes)
    print(f"peak memory: {small:.0f} MiB for {sizes[0]:,} rows; {large:.0f} for {sizes[1]:,}; {large / small:.2f}x")


CASES = {"cache": cache, "one-call": one_call, "replay": replay, "memory": memory}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--data", type=Path, required=True, help="as for benchmarks.gpu")
    parser.add_argument("--scale", type=float, default=1.0, help="of the number of rows")
    options = parser.parse_args()
    for name in options.cases:
        CASES[name](options.data, options.scale)


if __name__ == "__main__":
    main()
