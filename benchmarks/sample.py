"""How long `run --sample 20` takes on a large file, with a simulated engine that takes no time.

    python -m benchmarks.sample [--rows 1000000]

Each figure is the whole command, from a new process, with the start of its pool. The CPU time depends less on what
else the machine is doing.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

_RUN = [sys.executable, "-m", "promptmill", "run", "in.jsonl", "--model", "sim", "--engine", "sim", "--step-ms", "0"]
_TEMPLATE = ["--chat", "--template", "Answer this on {topic}: {question}"]
_FUNCTION = "async def answer(llm, row):\n    return (await llm.chat(row['question'])).text\n"
_READ = "import json\nfor line in open('in.jsonl'): json.loads(line)"
_COMMANDS = {
    "`--sample 20` with a template": [*_RUN, *_TEMPLATE, "--sample", "20", "-o", "template.jsonl"],
    "`--sample 20` with a function": [*_RUN, "--fn", "f.py:answer", "--sample", "20", "-o", "function.jsonl"],
    "The same with `--seed`": [*_RUN, "--fn", "f.py:answer", "--sample", "20", "-o", "seeded.jsonl", "--seed", "1"],
    "`--limit 20`, which reads only the first rows": [*_RUN, *_TEMPLATE, "--limit", "20", "-o", "first.jsonl"],
    "Reading the file once with `json`": [sys.executable, "-c", _READ],
}


def cpu_seconds() -> float:
    """Of the commands that have ended."""
    times = os.times()
    return times.children_user + times.children_system


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    rows = parser.parse_args().rows
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "f.py").write_text(_FUNCTION)
        with Path(folder, "in.jsonl").open("w") as file:
            for number in range(rows):
                question = f"Question {number}: {'and a few more words ' * 8}"
                file.write(json.dumps({"id": number, "topic": f"topic {number % 10}", "question": question}) + "\n")
        print("| Command | Time | CPU time |\n|---|---|---|")
        for name, command in _COMMANDS.items():
            started, cpu_before = time.perf_counter(), cpu_seconds()
            subprocess.run(command, cwd=folder, check=True, capture_output=True)
            print(
                f"| {name} | {time.perf_counter() - started:.1f} s | {cpu_seconds() - cpu_before:.1f} s |", flush=True
            )


if __name__ == "__main__":
    main()
