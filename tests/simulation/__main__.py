"""Run many seeds, or one again: `python -m tests.simulation --seeds 10000`, or `--seed 17`."""

import argparse
import sys
import time
import traceback

from .world import simulate


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.simulation", description=__doc__)
    parser.add_argument("--seed", type=int, default=0, help="the first seed")
    parser.add_argument("--seeds", type=int, default=1, help="how many to run")
    parser.add_argument("--keep-going", action="store_true", help="do not stop at the first failure")
    options = parser.parse_args()
    started, passed, failed = time.monotonic(), 0, []
    for seed in range(options.seed, options.seed + options.seeds):
        try:
            simulate(seed)
            passed += 1
        except Exception:
            traceback.print_exc()
            failed.append(seed)
            if not options.keep_going:
                break
    print(f"{passed:,} seeds passed in {time.monotonic() - started:.0f} s" + (f"; failed: {failed}" if failed else ""))
    return bool(failed)


sys.exit(main())
