"""One system's turn, in a fresh process: it appends a JSON line to the results for each case."""

import json
import os
import sys
import time
from pathlib import Path
from typing import Any

from . import peers, systems
from .workloads import Workloads, steps_of_every_size

SYSTEMS = {
    "llm": systems.llm,
    "expert": systems.expert,
    "pool": systems.pool,
    "run": systems.run,
    "serve": peers.serve,
    "run-batch": peers.run_batch,
}


def compiled_models() -> set[Path]:
    root = Path(os.environ.get("VLLM_CACHE_ROOT", "~/.cache/vllm")).expanduser() / "torch_compile_cache"
    return {*root.glob("*"), *root.glob("torch_aot_compile/*")}


def measure(turn: dict[str, Any]) -> None:
    workloads = Workloads(Path(turn["data"]), turn["scale"], turn["model"])

    def record(case: str, **figures: Any) -> None:
        line = json.dumps({"model": Path(turn["model"]).name, "system": turn["label"], "case": case, **figures})
        with Path(turn["results"]).open("a") as results:
            print(line, file=results)

    compiled = compiled_models()
    with SYSTEMS[turn["system"]](turn["model"], turn["options"]) as runners:
        cases = turn["cases"]
        if "" in runners and cases and cases[0].endswith(":first"):
            runners[""](workloads.get(cases[0].removesuffix(":first")))
            record(cases.pop(0), seconds=time.time() - turn["started_at"])
        elif "" in runners:
            runners[""](workloads.get("ten"))
            seconds = time.time() - turn["started_at"]
            record("start" if compiled_models() == compiled else "start, compiling", seconds=seconds)
        if "" in runners and cases:
            # Kernels that are compiled at first use are then ready in every engine.
            has_token_ids = isinstance(workloads.get(cases[0].partition(":")[0])[0].prompt, tuple)
            short = workloads.get("short")[: max(11, round(1000 * turn["scale"]))]
            runners[""](workloads.get("warm-up") if has_token_ids else short)
            for call in steps_of_every_size() if has_token_ids and turn["scale"] == 1 else ():
                runners[""](call)
        if "" in runners and any(case.startswith("top-p") for case in cases):
            runners[""](workloads.get("top-p")[:1000])
        if any(case.startswith("choices") for case in cases):
            runners[""](workloads.get("choices-8")[:20])
        for case in cases:
            name, _, way = case.partition(":")
            items = workloads.get(name)
            timing = runners[way](items)
            is_fixed = "stop_token_ids" not in items[0].params
            if is_fixed and timing.output_tokens != sum(item.total_tokens for item in items):
                raise SystemExit(f"{turn['label']} made {timing.output_tokens} tokens on {case}, which is not all")
            figures = {"seconds": timing.watch.seconds, "tokens": timing.output_tokens, "busy": timing.watch.gpu_busy}
            record(case, **figures, cached=timing.cached_share, rows=timing.rows_by_engine)


if __name__ == "__main__":
    measure(json.loads(sys.argv[1]))
