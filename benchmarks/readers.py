"""How fast each streamed format is read, and whether memory grows with the file.

    python benchmarks/readers.py [--rows 100000]

"reader" turns a file into records, as the bare loop does. "rows" also makes prompts and parameters.
Rates are the best of five passes in CPU time. Each memory figure comes from a process of its own.
"""

import argparse
import csv
import gzip
import json
import random
import subprocess
import sys
import tempfile
import time
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from pathlib import Path

import pyarrow
import pyarrow.parquet

from promptmill.data import Input, PromptOptions, ReadOptions
from promptmill.data.read.formats import open_table

SUFFIXES = (".jsonl", ".jsonl.gz", ".csv", ".tsv", ".txt", ".parquet")
WORDS = ["the", "train", "leaves", "at", "noon", "and", "how", "many", "apples,", "remain", "after", "twelve"]

# VmHWM, because ru_maxrss starts from the parent's size.
PEAK_MEMORY = """
import re, sys
from promptmill.data import Input, PromptOptions, ReadOptions
for row in Input([sys.argv[1]], ReadOptions(), PromptOptions()):
    pass
print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""


def sample_rows(count: int) -> Iterator[dict[str, str]]:
    rng = random.Random(0)
    prompts = [" ".join(rng.choices(WORDS, k=rng.randint(10, 80))) for _ in range(1000)]
    for number in range(count):
        yield {"id": f"{number:08}", "prompt": f"{number}: {prompts[number % 1000]}", "topic": "sums"}


def write_sample(path: Path, count: int) -> None:
    rows = sample_rows(count)
    if path.suffix == ".parquet":
        schema = pyarrow.schema([(name, "string") for name in ("id", "prompt", "topic")])
        with pyarrow.parquet.ParquetWriter(path, schema) as parquet:
            while group := list(islice(rows, 50_000)):
                parquet.write_table(pyarrow.Table.from_pylist(group, schema))
        return
    with gzip.open(path, "wt", 1) if path.suffix == ".gz" else path.open("w", newline="") as file:
        if path.suffix in (".csv", ".tsv"):
            table = csv.DictWriter(file, ["id", "prompt", "topic"], delimiter=delimiter_of(path))
            table.writeheader()
            table.writerows(rows)
        else:
            file.writelines(f"{row['prompt'] if path.suffix == '.txt' else json.dumps(row)}\n" for row in rows)


def delimiter_of(path: Path) -> str:
    return "\t" if path.suffix == ".tsv" else ","


def bare_loop(path: Path) -> None:
    if path.suffix == ".parquet":
        for batch in pyarrow.parquet.ParquetFile(path).iter_batches(1024, use_threads=False):
            batch.to_pylist()
        return
    with gzip.open(path, "rt") if path.suffix == ".gz" else path.open(newline="") as file:
        if path.suffix in (".csv", ".tsv"):
            deque(csv.reader(file, delimiter=delimiter_of(path)), 0)
        else:
            deque(file if path.suffix == ".txt" else map(json.loads, file), 0)


def reader_loop(path: Path) -> None:
    with open_table(str(path), ReadOptions(), {"prompt"}) as table:
        deque(table.records, 0)


def row_loop(path: Path) -> None:
    deque(Input([str(path)], ReadOptions(), PromptOptions()), 0)


def seconds(loop: Callable[[], None]) -> float:
    start = time.process_time()
    loop()
    return time.process_time() - start


def peak_mib(path: Path) -> float:
    return int(subprocess.check_output([sys.executable, "-c", PEAK_MEMORY, path])) / 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=100_000)
    count = parser.parse_args().rows
    print(f"{'format':10}{'bare/s':>11}{'reader/s':>19}{'rows/s':>19}{'MiB at N':>10}{'at 10 N':>9}")
    for suffix in SUFFIXES:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, f"sample{suffix}")
            write_sample(path, count)
            loops = [partial(loop, path) for loop in (bare_loop, reader_loop, row_loop)]
            passes = [[seconds(loop) for loop in loops] for _ in range(5)]
            bare, reader, rows = (count / min(times) for times in zip(*passes, strict=True))
            small = peak_mib(path)
            write_sample(path, 10 * count)
            print(
                f"{suffix:10}{bare:11,.0f}{reader:11,.0f} ({reader / bare:.2f}x){rows:11,.0f} "
                f"({rows / bare:.2f}x){small:10.0f}{peak_mib(path):9.0f}",
                flush=True,
            )


if __name__ == "__main__":
    main()
