"""Run systems one after the other on the same GPU, and print their times as a table."""

import argparse
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from .measure import SYSTEMS
from .results import WAYS_IN, read, table

EXAMPLE = """
A turn is SYSTEM[,OPTION=JSON...]/CASE[,CASE...], and starts one engine. A case is WORKLOAD[@ROWS][:WAY].
Name a case twice to repeat it. `short@20` is the first 20 rows of `short`.

systems, and their ways:
  llm        vLLM's `LLM`. `:sorted` sorts the rows by hand.
  expert     `LLM` with its best options and sorted rows. `:primed` also runs each shared prefix first.
  sglang     SGLang's offline engine, likewise. It needs an environment of its own, and can add to the same --out.
  pool       promptmill's `generate`. The other ways in are `:file` (promptmill run), `:map`, `:drop-in`
             (promptmill.LLM), `:job` (a stored job) and `:batch` (OpenAI's). `:all` is `generate` and those five.
  run        `promptmill run` with its own engines. Like llm, it takes `:first`, a start with empty caches,
             which must be its turn's first case.
  serve      `vllm serve`
  run-batch  `vllm run-batch`. It takes `:cold`, which includes its start.

workloads:
  text       judge, judge-200, samples, reason, uncapped, docs, chat, short, label, long, long-900, top-p
  chats      docs-chat, mixed
  token ids  labels, judge-500, docs-50, samples-40, reason-256, reason-1k, chat-250, short-prefix, pairs
  replayed   reason-real, reason-real-3k, judge-real, given -e enable_trace_replay=true -e max_model_len=16384
  pipelines  turns, best-of-8
  choices    choices-1, choices-8, choices-1-500, choices-8-500
  schema     given -e 'structured_outputs_config={"backend":"xgrammar","disable_any_whitespace":true}',
             without which random weights write white space until they are cut off
  images     with the model `vision`
  embed      given -e runner=pooling, in a turn that has no other workload

`python -m benchmarks.gpu.shapes` writes models of each kind, for -e load_format=dummy.
`pool` drafts unless it has `speculate=off`. With `acceptance=[0.8,0.6,0.45]`, so many of each draft's tokens are
accepted, and it then takes `:rejected`, in which none are.
`:profiled` (llm, pool) leaves a trace and a table of kernels in FOLDER, given
  -e 'profiler_config={"profiler":"torch","torch_profiler_dir":"FOLDER","torch_profiler_with_stack":false}'

examples:
  python -m benchmarks.gpu --data DATA --model Qwen/Qwen3-0.6B llm/short,long pool/short,long pool,workers=3/short
  python -m benchmarks.gpu --data DATA --model echo pool,engine=sim,workers=1/mixed:all,mixed@20:all
"""
CACHES = ("VLLM_CACHE_ROOT", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH")


def options_of(pairs: list[str]) -> dict[str, Any]:
    def value_of(text: str) -> Any:
        try:
            return json.loads(text)
        except ValueError:
            return text

    return {name: value_of(value) for name, _, value in (pair.partition("=") for pair in pairs)}


def cases_of(text: str) -> list[str]:
    cases = []
    for case in filter(None, text.split(",")):
        name, _, way = case.partition(":")
        cases += [name, *(f"{name}:{each}" for each in WAYS_IN)] if way == "all" else [case]
    return cases


def finishes(turn: dict[str, Any], log: Path, timeout_s: float | None, scratch: str) -> bool:
    env = os.environ | {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1", "SGLANG_HOST_IP": "127.0.0.1"}
    if any(case.endswith(":first") for case in turn["cases"]):
        env |= {name: f"{scratch}/{name}" for name in CACHES}
    command = [sys.executable, "-m", "benchmarks.gpu.measure", json.dumps(turn)]
    with log.open("a") as output:
        process = subprocess.Popen(command, stdout=output, stderr=output, env=env, start_new_session=True)
    try:
        return process.wait(timeout_s) == 0
    except subprocess.TimeoutExpired:
        return False
    finally:
        # vLLM's core outlives its owner, and would keep the GPU's memory from the next turn.
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)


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
        "azure_llm_2023_conv.csv (AzureLLMInferenceTrace_conv.csv of github.com/Azure/AzurePublicDataset);\n"
        "to replay, also reasoning_samples.jsonl and judge_verdicts.jsonl (see docs/performance.md)",
    )
    parser.add_argument(
        "-e", dest="options", action="append", default=[], metavar="OPTION=JSON", help="for every engine"
    )
    parser.add_argument("--scale", type=float, default=1.0, help="the share of each workload's rows to run")
    parser.add_argument("--timeout", type=float, help="the seconds that a turn may take")
    parser.add_argument(
        "--out", type=Path, default=Path("benchmark-results"), help="a folder for figures and logs, which are added to"
    )
    arguments = parser.parse_args()

    arguments.out.mkdir(parents=True, exist_ok=True)
    results = arguments.out / "results.jsonl"
    results.touch()
    failed = False
    for label, _, cases in (turn.partition("/") for turn in arguments.turns):
        system, *own = re.split(r",(?=[a-z])", label)  # A comma in a list of numbers divides nothing.
        if system not in SYSTEMS:
            parser.error(f"{system} is not one of {', '.join(SYSTEMS)}")
        turn = {
            "label": label,
            "system": system,
            "cases": cases_of(cases),
            "model": arguments.model,
            "options": options_of(arguments.options + own),
            "results": str(results),
            "data": arguments.data,
            "scale": arguments.scale,
            "started_at": time.time(),
        }
        log = arguments.out / "engines.log"
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
            if not finishes(turn, log, arguments.timeout, scratch):
                failed = True
                print(f"{label} failed: see {log}", file=sys.stderr)
    print(table(read(results)))
    sys.exit(failed)


main()
