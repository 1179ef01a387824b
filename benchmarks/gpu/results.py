"""The figures that a run has left, and their table. As a script, it prints the published tables."""

import json
import statistics
from pathlib import Path
from typing import Any

PUBLISHED = Path(__file__).with_name("measured")
WAYS_IN = ("file", "map", "drop-in", "job", "batch")  # to a pool, beside `generate`
COLUMNS = [
    "Model",
    "Case",
    "System",
    "Seconds",
    "Against `LLM`",
    "Against `generate`",
    "Cached",
    "GPU busy",
    "CPU seconds",
]

Runs = dict[tuple[str, str, str], list[dict[str, Any]]]  # by model, case and system


def read(path: Path) -> Runs:
    runs: Runs = {}
    for run in map(json.loads, path.read_text().splitlines()):
        runs.setdefault((run["model"], run["case"], run["system"]), []).append(run)
    return runs


def median_seconds(runs: list[dict[str, Any]]) -> float:
    return float(statistics.median(run["seconds"] for run in runs))


def speed(runs: Runs, model: str, case: str, system: str, baseline: str = "llm") -> float | None:
    """Against a system's plain call, in tokens a second. A time that includes a start has no warm baseline."""
    workload, _, way = case.partition(":")
    baseline_cases = [case] if way in ("cold", "first") else [workload, f"{workload}:sorted"]
    ours = runs[model, case, system]
    for theirs in filter(None, (runs.get((model, each, baseline)) for each in baseline_cases)):
        more_tokens = (
            ours[0]["tokens"] / theirs[0]["tokens"] if ours[0].get("tokens") and theirs[0].get("tokens") else 1
        )
        return float(more_tokens * median_seconds(theirs) / median_seconds(ours))
    return None


def table(runs: Runs) -> str:
    rows = [COLUMNS, ["---"] * len(COLUMNS)]
    for (model, case, system), repeats in sorted(runs.items()):
        seconds = ", ".join(f"{run['seconds']:.{1 if run['seconds'] >= 10 else 2}f}" for run in repeats)
        is_other_way = case.partition(":")[2] in WAYS_IN
        speeds = speed(runs, model, case, system), is_other_way and speed(runs, model, case, system, system)
        ratios = [f"{times:.2f}x" if times else "" for times in speeds]
        shares = ["" if repeats[-1].get(key) is None else f"{repeats[-1][key]:.0%}" for key in ("cached", "busy")]
        cpu = ", ".join(f"{role} {used:.2f}" for role, used in sorted(repeats[-1].get("cpu", {}).items()))
        rows.append([model, case, system, seconds, *ratios, *shares, cpu])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


if __name__ == "__main__":
    for published in sorted(PUBLISHED.glob("*.jsonl")):
        print(published.name, table(read(published)), "", sep="\n")
