"""Run systems one after the other on the same GPU, and print their times as a table."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

from .measure import SYSTEMS

EXAMPLE = """
A turn is SYSTEM[,OPTION=JSON...]/CASE[,CASE...]. The systems are llm, pool, serve and run-batch.
The cases are short, label, docs, docs-chat, chat, long and long-900; name one twice to repeat it.
`docs:sorted` sorts by hand (llm), `docs:file` goes through `promptmill run` (pool), and
run-batch takes `short:cold`.

example:
  python -m benchmarks.gpu --data DATA --model Qwen/Qwen3-0.6B llm/short,long pool/short,long pool,workers=3/short
"""


def options_of(pairs: list[str]) -> dict[str, Any]:
    def value_of(text: str) -> Any:
        try:
            return json.loads(text)
        except ValueError:
            return text

    return {name: value_of(value) for name, _, value in (pair.partition("=") for pair in pairs)}


def table(results: list[dict[str, Any]]) -> str:
    runs: dict[tuple[str, str], list[dict[str, Any]]] = {}
    for result in results:
        runs.setdefault((result["case"], result["system"]), []).append(result)
    lines = ["| Case | System | Seconds | Speed against `LLM` | Cached | GPU busy |", "|---|---|---|---|---|---|"]
    for (case, system), its_runs in sorted(runs.items()):
        seconds = [run["seconds"] for run in its_runs]
        workload = case.partition(":")[0]
        baseline = [
            run["seconds"] for run in runs.get((workload, "llm")) or runs.get((f"{workload}:sorted", "llm"), [])
        ]
        ratio = f"{statistics.median(baseline) / statistics.median(seconds):.2f}x" if baseline else ""
        shares = ["" if its_runs[-1].get(key) is None else f"{its_runs[-1][key]:.0%}" for key in ("cached", "busy")]
        lines.append(f"| {' | '.join([case, system, ', '.join(f'{s:.1f}' for s in seconds), ratio, *shares])} |")
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog=EXAMPLE, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "turns", nargs="*", default=["llm/short,label,docs,chat,long", "pool/short,label,docs,chat,long"]
    )
    parser.add_argument("--model", required=True)
    parser.add_argument(
        "--data",
        required=True,
        help="a folder with gsm8k_test.jsonl (test.jsonl of github.com/openai/grade-school-math) and\n"
        "azure_llm_2023_conv.csv (AzureLLMInferenceTrace_conv.csv of github.com/Azure/AzurePublicDataset)",
    )
    parser.add_argument(
        "-e", dest="options", action="append", default=[], metavar="OPTION=JSON", help="for every engine"
    )
    parser.add_argument("--scale", type=float, default=1.0, help="the share of each workload's rows to run")
    parser.add_argument("--out", type=Path, default=Path("benchmark-results"), help="a folder for figures and logs")
    arguments = parser.parse_args()

    arguments.out.mkdir(parents=True, exist_ok=True)
    results = arguments.out / "results.jsonl"
    results.write_text("")
    failed = False
    for label, _, cases in (turn.partition("/") for turn in arguments.turns):
        system, *own = label.split(",")
        if system not in SYSTEMS:
            parser.error(f"{system} is not one of {', '.join(SYSTEMS)}")
        turn = {
            "label": label,
            "system": system,
            "cases": cases.split(",") if cases else [],
            "model": arguments.model,
            "options": options_of(arguments.options + own),
            "results": str(results),
            "data": arguments.data,
            "scale": arguments.scale,
            "started_at": time.time(),
        }
        with (arguments.out / "engines.log").open("a") as log:
            env = os.environ | {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1"}
            command = [sys.executable, "-m", "benchmarks.gpu.measure", json.dumps(turn)]
            if subprocess.run(command, stdout=log, stderr=log, env=env).returncode:
                failed = True
                print(f"{label} failed: see {log.name}", file=sys.stderr)
    print(table([json.loads(line) for line in results.read_text().splitlines()]))
    sys.exit(failed)


main()
