"""One system's turn, in a fresh process: it appends a JSON line to the results for each case."""

import json
import os
import sys
import time
from pathlib import Path
from typing import Any

from . import peers, sglang_engine, systems
from .calls import Runner
from .results import WAYS_IN
from .workloads import Item, Workloads, steps_of_every_size

SYSTEMS = {
    "llm": systems.llm,
    "expert": systems.expert,
    "pool": systems.pool,
    "run": systems.run,
    "sglang": sglang_engine.sglang,
    "serve": peers.serve,
    "run-batch": peers.run_batch,
}
# These use kernels or libraries that others do not. The number is the rows that are run to warm them.
FEATURES = {"top-p": 1000, "choices": 20, "schema": 200, "images": 20}


def compiled_models() -> set[Path]:
    root = Path(os.environ.get("VLLM_CACHE_ROOT", "~/.cache/vllm")).expanduser() / "torch_compile_cache"
    return {*root.glob("*"), *root.glob("torch_aot_compile/*")}


def measure(turn: dict[str, Any]) -> None:
    workloads, cases = Workloads(Path(turn["data"]), turn["scale"], turn["model"]), turn["cases"]
    # A model that embeds cannot generate.
    plain = "embed" if any(case.startswith("embed") for case in cases) else "short"

    def record(case: str, **figures: Any) -> None:
        line = json.dumps({"model": Path(turn["model"]).name, "system": turn["label"], "case": case, **figures})
        with Path(turn["results"]).open("a") as results:
            print(line, file=results)

    compiled = compiled_models()
    with SYSTEMS[turn["system"]](turn["model"], turn["options"]) as runners:
        if "" in runners and cases and cases[0].endswith(":first"):
            runners[""](workloads.get(cases[0].removesuffix(":first")))
            record(cases.pop(0), seconds=time.time() - turn["started_at"])
        elif "" in runners:
            runners[""](workloads.get(f"{plain}@10"))
            seconds = time.time() - turn["started_at"]
            record("start" if compiled_models() == compiled else "start, compiling", seconds=seconds)
        if "" in runners and cases:
            warm_up(runners, workloads, cases, plain, turn["scale"])
        for case in cases:
            name, _, way = case.partition(":")
            items = workloads.get(name)
            watch, tokens, cached, rows = runners[way](items)
            if items[0].has_fixed_length and tokens != sum(item.total_tokens for item in items):
                raise SystemExit(f"{turn['label']} made {tokens} tokens on {case}, which is not all")
            cpu = {role: round(seconds, 2) for role, seconds in watch.cpu_seconds.items()}
            record(case, seconds=watch.seconds, tokens=tokens, busy=watch.gpu_busy, cached=cached, rows=rows, cpu=cpu)


def warm_up(runners: dict[str, Runner], workloads: Workloads, cases: list[str], plain: str, scale: float) -> None:
    """Whatever is compiled, imported or started at its first use is then ready, in every engine."""
    names, _, ways = zip(*(case.partition(":") for case in cases), strict=True)
    some: list[Item] = workloads.get(plain)[: max(11, round(1000 * scale))]
    has_token_ids = isinstance(workloads.get(names[0])[0].prompt, tuple)
    runners[""](workloads.get("warm-up") if has_token_ids else some)
    for call in steps_of_every_size() if has_token_ids and scale == 1 else ():
        runners[""](call)
    for feature, rows in FEATURES.items():
        if its_names := [name.partition("@")[0] for name in names if name.startswith(feature)]:
            runners[""](workloads.get(its_names[-1])[:rows])
    for way in WAYS_IN:
        if way in ways:
            # Each engine builds vLLM's server for its first line of a batch, so all of them must get one.
            runners[way](some if way == "batch" else some[:11])


if __name__ == "__main__":
    measure(json.loads(sys.argv[1]))
