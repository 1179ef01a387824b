"""How long `show` and `diff` take on a large run of the simulated engine, beside reading its output with `json`.

    python -m benchmarks.show [--rows 1000000] [--folder DIR]

The run is killed when nine tenths of its rows have finished, and then resumed. Its last row fails.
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

import promptmill

_PROMPTMILL = [sys.executable, "-m", "promptmill"]
_RUN = "run in.jsonl -o out.jsonl --model sim --engine sim --workers 2 --max-tokens 8 --step-ms 0"
_READ = "import json\nfor line in open('out.jsonl'): json.loads(line)"


def report(what: str, command: list[str], folder: Path, rounds: int = 3) -> None:
    times, cpu_before = [], cpu_of_children()
    for _ in range(rounds):
        started = time.perf_counter()
        subprocess.run(command, cwd=folder, check=True, stdout=subprocess.DEVNULL)
        times.append(time.perf_counter() - started)
    cpu_s = (cpu_of_children() - cpu_before) / rounds
    print(f"| {what} | {statistics.median(times):.2f} s | {cpu_s:.2f} s |", flush=True)


def cpu_of_children() -> float:
    return os.times().children_user + os.times().children_system


def finished_rows(folder: Path) -> int:
    return promptmill.show(folder / "out.jsonl").done if (folder / "out.jsonl.state").exists() else 0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--folder", help="where the files go")
    given = parser.parse_args()
    run, show = [*_PROMPTMILL, *_RUN.split()], [*_PROMPTMILL, "show", "out.jsonl"]

    with tempfile.TemporaryDirectory(dir=given.folder) as temporary:
        folder = Path(temporary)
        with (folder / "in.jsonl").open("w") as file:
            for number in range(given.rows - 1):
                file.write(json.dumps({"prompt": f"Question {number}: {'and a few more words ' * 8}"}) + "\n")
            file.write("{}\n")
        print("| Command | Time | CPU time |\n|---|---|---|")
        with subprocess.Popen(run, cwd=folder, stderr=subprocess.DEVNULL) as running:
            while running.poll() is None and finished_rows(folder) < 0.9 * given.rows:
                time.sleep(0.5)
            report("`show`, while the run goes on", show, folder, rounds=1)
            running.kill()
        report(f"`show`, after a kill at {finished_rows(folder):,} rows", show, folder)
        subprocess.run(run, cwd=folder, stderr=subprocess.DEVNULL, check=False)
        report(f"`show`, at the end, with {finished_rows(folder):,} rows done", show, folder)
        report("`show --failed`", [*show, "--failed"], folder)
        report("Reading the output with `json`", [sys.executable, "-c", _READ], folder, rounds=1)
        (folder / "copy.jsonl").hardlink_to(folder / "out.jsonl")
        report("`show` of a copy that has no state", [*_PROMPTMILL, "show", "copy.jsonl"], folder, rounds=1)
        report("`diff`", [*_PROMPTMILL, "diff", "copy.jsonl", "out.jsonl"], folder, rounds=1)


if __name__ == "__main__":
    main()
