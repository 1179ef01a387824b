"""`promptmill run` from a folder to a folder, with the simulated engine.

    python benchmarks/folders.py growth [--files 1000 10000]   # time, memory and open files; and then a rerun
    python benchmarks/folders.py small-files [--files 200]     # files of 50 rows, against the same rows in one file

Memory and open files are those of the `run` process itself, looked at every 20 ms.
"""

import argparse
import json
import re
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

SMALL_FILE_ROWS = 50


class Measured(NamedTuple):
    seconds: float
    cpu_s: float
    memory_mb: float
    open_files: int

    def __str__(self) -> str:
        return (
            f"{self.seconds:.1f} s ({self.cpu_s:.1f} s of CPU), {self.memory_mb:.0f} MB, {self.open_files} files open"
        )


def write_folder(folder: Path, files: int, rows: int) -> None:
    folder.mkdir()
    for file in range(files):
        prompts = ({"prompt": f"Rewrite document {file}-{row}: " + "word " * 100} for row in range(rows))
        (folder / f"{file:05}.jsonl").write_text("".join(f"{json.dumps(prompt)}\n" for prompt in prompts))


def measure(source: Path, output: str, *words: str) -> Measured:
    command = [
        sys.executable,
        "-m",
        "promptmill",
        "run",
        str(source),
        "-o",
        output,
        "--model",
        "echo",
        "--engine",
        "sim",
    ]
    began_at, cpu_s, memory_kb, open_files = time.monotonic(), 0.0, 0, 0
    with tempfile.TemporaryFile("w+") as errors:
        process = psutil.Popen([*command, *words], stderr=errors, stdin=subprocess.DEVNULL)
        while process.poll() is None:
            with suppress(psutil.Error, OSError):
                peak = re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())
                memory_kb, open_files = max([memory_kb, *map(int, peak)]), max(open_files, process.num_fds())
                cpu_s = sum(process.cpu_times()[:2])
            time.sleep(0.02)
        if process.returncode:
            errors.seek(0)
            raise SystemExit(errors.read())
    return Measured(time.monotonic() - began_at, cpu_s, memory_kb / 1000, open_files)


def growth(folder: Path, counts: list[int], rows: int) -> None:
    firsts = []
    for files in counts:
        write_folder(source := folder / f"in-{files}", files, rows)
        first, again = (
            measure(source, f"{folder}/out-{files}/", "--step-ms", "0", "--max-tokens", "4") for _ in range(2)
        )
        print(f"{files:,} files of {rows} rows: {first}\n  a rerun: {again}", flush=True)
        firsts.append(first)
    few, many = firsts[0], firsts[-1]
    print(f"{many.seconds / few.seconds:.1f} times the time, and {many.memory_mb / few.memory_mb:.2f} times the memory")


def small_files(folder: Path, files: int) -> None:
    """The engine has its usual costs, which are about those of an 8B model on an H100."""
    write_folder(source := folder / "in", files, SMALL_FILE_ROWS)
    (folder / "all.jsonl").write_text("".join(file.read_text() for file in sorted(source.iterdir())))
    one, many = measure(folder / "all.jsonl", f"{folder}/out.jsonl"), measure(source, f"{folder}/out/")
    print(f"One file of {files * SMALL_FILE_ROWS:,} rows: {one}\n{files:,} files: {many}")
    print(f"{one.seconds / many.seconds:.2f} of the speed")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("case", choices=["growth", "small-files"])
    parser.add_argument("--files", type=int, nargs="+")
    parser.add_argument("--rows", type=int, default=5, help="of each file, for growth")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if options.case == "growth":
            growth(Path(folder), options.files or [1000, 10_000], options.rows)
        else:
            small_files(Path(folder), options.files[0] if options.files else 200)


if __name__ == "__main__":
    main()
