"""One system's turn, in a fresh process: it appends a JSON line to the results for each case."""

import json
import os
import sys
import time
from pathlib import Path
from typing import Any

from . import peers, systems
from .workloads import Workloads

SYSTEMS = {"llm": systems.llm, "pool": systems.pool, "serve": peers.serve, "run-batch": peers.run_batch}


def compiled_models() -> set[Path]:
    root = Path(os.environ.get("VLLM_CACHE_ROOT", "~/.cache/vllm")).expanduser() / "torch_compile_cache"
    return {*root.glob("*"), *root.glob("torch_aot_compile/*")}


def measure(turn: dict[str, Any]) -> None:
    workloads = Workloads(Path(turn["data"]), turn["scale"])

    def record(case: str, **figures: Any) -> None:
        line = json.dumps({"model": Path(turn["model"]).name, "system": turn["label"], "case": case, **figures})
        with Path(turn["results"]).open("a") as results:
            print(line, file=results)

    compiled = compiled_models()
    with SYSTEMS[turn["system"]](turn["model"], turn["options"]) as runners:
        if "" in runners:
            runners[""](workloads.get("ten"))
            seconds = time.time() - turn["started_at"]
            record("start" if compiled_models() == compiled else "start, compiling", seconds=seconds)
        if "" in runners and turn["cases"]:
            # Kernels that are compiled at first use are then ready in every engine.
            runners[""](workloads.get("short")[: max(11, round(1000 * turn["scale"]))])
        for case in turn["cases"]:
            name, _, way = case.partition(":")
            items = workloads.get(name)
            timing = runners[way](items)
            if timing.output_tokens != sum(item.output_tokens for item in items):
                raise SystemExit(f"{turn['label']} made {timing.output_tokens} tokens on {case}, which is not all")
            seconds, busy = timing.watch.seconds, timing.watch.gpu_busy
            record(case, seconds=seconds, cached=timing.cached_share, busy=busy, rows=timing.rows_by_engine)


if __name__ == "__main__":
    measure(json.loads(sys.argv[1]))
