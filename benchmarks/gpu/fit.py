"""The simulated engine's times beside those measured with the 8b model, and the constants that fit them best."""

import argparse
from pathlib import Path
from unittest.mock import patch

import numpy as np

from promptmill.worker.engines.sim import batching

from .results import PUBLISHED, median_seconds, read
from .workloads import Item, Workloads

CONSTANTS = ("STEP_S", "TOKEN_S", "CACHE_READ_S")
# The times are those of `LLM`, since the simulated engine has no shared attention.
CASES = ["docs", "docs-chat:sorted", "chat", "short"]
LIMITS = {"max_num_seqs": 1024, "max_num_batched_tokens": 16_384, "kv_tokens": 417_904}  # as in the measured engine


def simulated_seconds(items: list[Item]) -> float:
    core = batching.SimCore(**LIMITS)
    for index, item in enumerate(items):
        core.add(batching.Sequence(index, [hash(word) for word in item.text.split()], item.output_tokens))
    seconds = 0.0
    while core.waiting or core.running:
        seconds += core.begin_step()
        core.end_step()
    return seconds


def work(items: list[Item]) -> list[float]:
    """What each constant is multiplied by. The steps do not depend on their cost, so the time is linear in them."""
    amounts = []
    for name in CONSTANTS:
        with patch.multiple(batching, **{each: float(each == name) for each in CONSTANTS}):
            amounts.append(simulated_seconds(items))
    return amounts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="as for `python -m benchmarks.gpu`")
    workloads = Workloads(parser.parse_args().data, 1.0)
    runs = read(PUBLISHED / "8b.jsonl")

    def items_of(case: str) -> list[Item]:
        name, _, way = case.partition(":")
        return sorted(workloads.get(name), key=lambda item: item.text) if way else workloads.get(name)

    amounts = np.array([work(items_of(case)) for case in CASES])
    measured = np.array([median_seconds(runs["8b", case, "llm"]) for case in CASES])
    current = [getattr(batching, name) for name in CONSTANTS]
    best = np.linalg.lstsq(amounts / measured[:, None], np.ones(len(CASES)), rcond=None)[0]

    for title, constants in (("Current", current), ("Least squares", best)):
        print(f"{title}:", ", ".join(f"{name} = {value:.3g}" for name, value in zip(CONSTANTS, constants, strict=True)))
        print("| Case | Measured | Simulated | Error |\n|---|---|---|---|")
        for case, real, simulated in zip(CASES, measured, amounts @ constants, strict=True):
            print(f"| {case} | {real:.1f} s | {simulated:.1f} s | {simulated / real - 1:+.0%} |")
        print()


if __name__ == "__main__":
    main()
