"""Runs the benchmarks beyond one GPU with the simulated engine, and prints them as one Markdown table."""

import argparse
import gc
import sys
import time
from pathlib import Path

from . import balance, caching, fleet, growth, keys, latency, throughput, turns
from .figures import Figure, Setup, table
from .workloads import MOONCAKE_FILE

CASES = {
    "broker": throughput.stored_requests,
    "slow-worker": balance.slow_worker,
    "samples": balance.many_samples,
    "tail": balance.uneven_tail,
    "turns": turns.second_turns,
    "mooncake": caching.mooncake_trace,
    "shuffled": caching.shuffled_file,
    "prefixes": caching.shared_prefixes,
    "small-call": balance.small_call,
    "fleet": fleet.many_workers,
    "live": growth.live_call,
    "calls": growth.many_calls,
    "million": growth.million_rows,
    "one-token": latency.one_token,
    "keys": keys.with_keys,
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.scale", description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"any of {', '.join(CASES)}; by default, all")
    parser.add_argument(
        "--data",
        type=Path,
        metavar="DIR",
        help=f"a folder with {MOONCAKE_FILE}: the conversation trace in FAST25-release/traces/ of "
        "github.com/kvcache-ai/Mooncake (commit 3b5a594, Apache-2.0)",
    )
    parser.add_argument("--quick", action="store_true", help="small sizes, for a quick check")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.cases if name not in CASES]:
        parser.error(f"there is no case {unknown[0]!r}; choose from {', '.join(CASES)}")
    if arguments.data and not (arguments.data / MOONCAKE_FILE).is_file():
        parser.error(f"--data: {arguments.data} has no {MOONCAKE_FILE}")

    # As the broker's and the worker's processes do.
    gc.freeze()
    gc.set_threshold(50_000)
    figures: list[Figure] = []
    for name in arguments.cases or CASES:
        started = time.monotonic()
        figures += CASES[name](Setup(arguments.quick, arguments.data))
        print(f"{name} took {time.monotonic() - started:.0f} s", file=sys.stderr)
    print(table(figures))


if __name__ == "__main__":
    main()
