"""From the command after an edit to twenty answers, with `--keep-warm` and beside `vllm.LLM` from a new process.

    python -m benchmarks.keep_warm Qwen/Qwen3-8B [--max-tokens 64] [--rounds 5] [OPTION=JSON ...]

It runs on a GPU or on a CPU. Each time runs from the start of the process to its twentieth line of output. Each round
has a new template, so no answer and no prefix is reused. `LLM` starts once untimed, so that it finds its compile cache.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from promptmill.worker.machine import usable_cores, vllm_builds, vllm_is_for_cpu
from promptmill.worker.supervision.gpus import visible_gpus
from promptmill.worker.supervision.vllm_environment import environment

ROWS = 20
_CPU_CACHE_BYTES = 2**29  # On a CPU, vLLM would take most of the machine's memory.
_BASELINE = """
import json, sys
from vllm import LLM, SamplingParams
if __name__ == "__main__":
    model, options, template, tokens = json.loads(sys.argv[1])
    chats = [[{"role": "user", "content": template.format(**json.loads(line))}] for line in open("rows.jsonl")]
    params = SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True)
    for index, output in enumerate(LLM(model, **options).chat(chats, params)):
        print(json.dumps({"index": index, "text": output.outputs[0].text}), flush=True)
"""


def seconds_to_the_answers(words: list[str], folder: Path, env: dict[str, str]) -> float:
    log, started = folder / "log", time.perf_counter()
    with (
        log.open("w") as errors,
        subprocess.Popen([sys.executable, *words], cwd=folder, env=env, stdout=subprocess.PIPE, stderr=errors) as run,
    ):
        assert run.stdout
        times = [time.perf_counter() - started for line in run.stdout if line.startswith(b'{"index"')]
    assert run.returncode == 0 and len(times) == ROWS, log.read_text()[-5000:]
    return times[-1]


def show(name: str, times: list[float]) -> None:
    print(f"| {name} | {statistics.median(times):.2f} | {', '.join(f'{each:.2f}' for each in times)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("options", nargs="*", metavar="OPTION=JSON", help="for the engine, as `LLM` takes them")
    parser.add_argument("--max-tokens", type=int, default=64, help="Every answer has this many.")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--baseline-rounds", type=int, default=1)
    given = parser.parse_intermixed_args()
    options = {name: json.loads(value) for name, _, value in (pair.partition("=") for pair in given.options)}
    gpus = [] if vllm_is_for_cpu() else visible_gpus()[: options.get("tensor_parallel_size", 1)]
    if not gpus:
        options.setdefault("kv_cache_memory_bytes", _CPU_CACHE_BYTES)
    flags = [f"--{name}" if value is True else f"--{name}={value}" for name, value in options.items()]
    flags += ["--gpus", ",".join(gpus)] if gpus else []
    templates = (f"{number}. Say what this review is about: {{text}}" for number in range(10**6))

    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        env = os.environ | {"TMPDIR": temporary}  # So `stop` leaves the user's own warm engines alone.
        reviews = [{"text": f"Parcel {row} came {row + 2} days late, and the lamp was bent."} for row in range(ROWS)]
        (folder / "rows.jsonl").write_text("".join(json.dumps(review) + "\n" for review in reviews))
        (folder / "baseline.py").write_text(_BASELINE)

        def ours(tokens: int, *more: str) -> float:
            words = ["-m", "promptmill", "run", "rows.jsonl", "--model", given.model, *flags, *more]
            words += ["--chat", "--template", next(templates), "--temperature=0", f"--max-tokens={tokens}"]
            return seconds_to_the_answers([*words, "--param", "ignore_eos=true"], folder, env)

        def theirs() -> float:
            arguments = json.dumps([given.model, options, next(templates), given.max_tokens])
            return seconds_to_the_answers(["baseline.py", arguments], folder, env | environment(gpus, 1, folder))

        print(f"{given.model}, {vllm_builds()[0]}, {len(gpus)} GPUs, {usable_cores()} cores, {given.max_tokens} tokens")
        print("| Case | Median seconds | Each |\n|---|---|---|")
        try:
            show("The first command, which loads the model", [ours(given.max_tokens, "--keep-warm", "10m")])
            show("The command after an edit", [ours(given.max_tokens) for _ in range(given.rounds)])
            show("The same, with answers of one token", [ours(1) for _ in range(given.rounds)])
        finally:
            subprocess.run([sys.executable, "-m", "promptmill", "stop"], env=env, stdout=subprocess.DEVNULL)
        if given.baseline_rounds:
            if gpus:  # On a CPU it compiles nothing.
                theirs()
            show("`vllm.LLM` from a new process", [theirs() for _ in range(given.baseline_rounds)])


if __name__ == "__main__":
    main()
