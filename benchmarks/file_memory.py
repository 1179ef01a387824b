"""The peak memory of `promptmill run` on files with large rows or many columns, with the simulated engine.

    python benchmarks/file_memory.py [--baseline CHECKOUT] [--scales 1 10] [--cases parquet jsonl columns]

The baseline is another checkout of promptmill, and runs only at scale 1, since its memory may grow with the rows.
Each figure is one process's peak resident memory (VmHWM), read every 20 ms until that process ends.
At scale 10 a case needs up to 45 GB in $TMPDIR, which is freed afterwards.
"""

import argparse
import contextlib
import json
import os
import random
import re
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import psutil
import pyarrow
import pyarrow.parquet

ROOT = Path(__file__).resolve().parent.parent
MB = 10**6
ROLES = ("run", "broker", "worker")
GROUP_ROWS = 500
PAGE_ROWS = 10


def long_texts(count: int, size_bytes: int) -> Iterator[str]:
    """Each is different. A word is a token to the simulated engine, so long words let them fit its context."""
    text = random.Random(0).randbytes(size_bytes // 2).hex(" ", 500)[: size_bytes - 9]
    return (f"{number:08} {text}" for number in range(count))


def write_parquet(path: Path, rows: int) -> None:
    """Row groups of 500 MB, in pages of 10 MB."""
    schema, texts = pyarrow.schema([("prompt", "string")]), long_texts(rows, MB)
    with pyarrow.parquet.ParquetWriter(path, schema, write_batch_size=PAGE_ROWS) as writer:
        for _ in range(rows // GROUP_ROWS):
            writer.write_table(pyarrow.table([[next(texts) for _ in range(GROUP_ROWS)]], schema=schema))


def write_long_lines(path: Path, rows: int) -> None:
    with path.open("w") as file:
        file.writelines(f"{json.dumps({'prompt': text})}\n" for text in long_texts(rows, 8 * MB))


def write_many_columns(path: Path, rows: int) -> None:
    """Each row has one of 3,000 columns, of which half hold numbers and half hold text."""
    with path.open("w") as file:
        for number in range(rows):
            row = {"prompt": f"row {number}", f"column{number % 3000}": number if number % 2 else f"value {number}"}
            file.write(f"{json.dumps(row)}\n")


class Case(NamedTuple):
    rows: int
    write: Callable[[Path, int], None]
    input_name: str
    output_name: str


CASES = {
    "parquet": Case(500, write_parquet, "in.parquet", "out.jsonl"),
    "jsonl": Case(120, write_long_lines, "in.jsonl", "out.jsonl"),
    "columns": Case(20_000, write_many_columns, "in.jsonl", "out.parquet"),
}


def peaks_mib(checkout: Path, source: Path, output: Path) -> dict[str, float]:
    """Run the file with that checkout's code, and give the peak of each kind of process."""
    command = [sys.executable, "-m", "promptmill", "run", str(source), "-o", str(output), "--max-tokens", "1"]
    command += ["--engine", "sim", "--model", "echo", "--step-ms", "0"]
    peaks = dict.fromkeys(ROLES, 0.0)
    with tempfile.TemporaryFile("w+") as errors:
        run = psutil.Popen(command, env=os.environ | {"PYTHONPATH": str(checkout / "src")}, stderr=errors)
        while run.poll() is None:
            with contextlib.suppress(psutil.Error, OSError):
                for process in [run, *run.children(recursive=True)]:
                    role = "run" if process is run else role_of(process)
                    peak = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())
                    if role and peak:
                        peaks[role] = max(peaks[role], int(peak[1]) / 1024)
            time.sleep(0.02)
        if run.returncode:
            errors.seek(0)
            sys.exit(errors.read())
    return peaks


def role_of(process: psutil.Process) -> str | None:
    words = process.cmdline()
    return next((role for role in ROLES if f"promptmill.{role}" in words), None)


def count_rows(output: Path) -> int:
    if output.suffix == ".parquet":
        return pyarrow.parquet.read_metadata(output).num_rows
    with output.open("rb", buffering=MB) as file:
        return sum(1 for _ in file)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--baseline", type=Path, metavar="CHECKOUT")
    parser.add_argument("--scales", type=int, nargs="+", default=[1, 10])
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    options = parser.parse_args()
    print(f"{'case':9}{'rows':>8}  {'code':9}" + "".join(f"{role + ' MiB':>12}" for role in ROLES))
    for name in options.cases:
        case = CASES[name]
        for scale in options.scales:
            checkouts = {"baseline": options.baseline if scale == 1 else None, "this": ROOT}
            with tempfile.TemporaryDirectory() as folder:
                rows, source = case.rows * scale, Path(folder, case.input_name)
                case.write(source, rows)
                for label, checkout in checkouts.items():
                    if checkout:
                        output = Path(folder, f"{label}-{case.output_name}")
                        peaks = peaks_mib(checkout.resolve(), source, output)
                        assert count_rows(output) == rows
                        output.unlink()
                        figures = "".join(f"{peaks[role]:12,.0f}" for role in ROLES)
                        print(f"{name:9}{rows:8,}  {label:9}{figures}", flush=True)


if __name__ == "__main__":
    main()
