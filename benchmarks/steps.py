"""How many trivial steps run in a second, in processes, beside threads and beside the standard library's pool.

Each row makes one step and no call. The times include starting the processes.
"""

import argparse
import tempfile
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

from promptmill import Pool

from .pipelines import timed


def length(text: str) -> int:
    return len(text)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=20_000)
    texts = [f"row {number}" for number in range(parser.parse_args().rows)]

    def by_steps(output: Path | None = None, *, thread: bool = False) -> None:
        async def each_row(llm: Any, row: dict[str, Any]) -> Any:
            return await llm.step(length, row["prompt"], thread=thread)

        assert [row["result"] for row in pool.map(each_row, texts, output=output)] == list(map(length, texts))

    def by_executor() -> None:
        assert list(executor.map(length, texts)) == list(map(length, texts))

    # It forks, so it must be done before this process has threads.
    with ProcessPoolExecutor() as executor:
        seconds = {"ProcessPoolExecutor, with no rows and nothing kept": timed(by_executor)}
    with Pool("echo", engine="sim", workers=1) as pool, tempfile.TemporaryDirectory() as folder:
        seconds["in processes"] = timed(by_steps)
        seconds["in processes, and kept"] = timed(partial(by_steps, Path(folder, "processes.jsonl")))
        seconds["a rerun of those"] = timed(partial(by_steps, Path(folder, "processes.jsonl")))
        seconds["on threads, and kept"] = timed(partial(by_steps, Path(folder, "threads.jsonl"), thread=True))
    for name, taken in seconds.items():
        print(f"{len(texts) / taken:8,.0f} steps a second: {name}")


if __name__ == "__main__":
    main()
