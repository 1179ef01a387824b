"""Sample and judge with two models that take turns on one GPU, beside a run for each. The times include the starts.

python -m benchmarks.gpu.turns GENERATOR JUDGE [--rows N] [--max-tokens N] [OPTION=JSON ...]

The options are those of `Pool`, for both models. With `'engine="sim"'` it needs neither a model nor a GPU.
"""

import argparse
import json
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

from promptmill import Pool

TOPICS = ("rain", "bread", "trains", "the moon", "cats", "snow", "tea")


class Job:
    def __init__(self, given: argparse.Namespace) -> None:
        self._generator, self._judge, self._max_tokens = given.generator, given.judge, given.max_tokens
        self._options = {"gpus": given.gpu}
        self._options |= {name: json.loads(value) for name, _, value in (pair.partition("=") for pair in given.options)}
        self.rows = [f"Write story {number}, about {TOPICS[number % len(TOPICS)]}." for number in range(given.rows)]

    async def sample(self, llm: Any, row: dict[str, Any]) -> dict[str, str]:
        return {"story": (await llm.generate(row["prompt"], max_tokens=self._max_tokens, ignore_eos=True)).text}

    async def judge(self, llm: Any, row: dict[str, Any]) -> dict[str, str]:
        question = f"{row['story']}\nIs this story good?"
        return {"verdict": (await llm.generate(question, max_tokens=16, ignore_eos=True, model=self._judge)).text}

    async def both(self, llm: Any, row: dict[str, Any]) -> dict[str, str]:
        story = await self.sample(llm, row)
        return story | await self.judge(llm, story)

    def in_two_runs(self, folder: Path) -> Any:
        with Pool(self._generator, **self._options) as pool:
            stories = pool.map(self.sample, self.rows, output=folder / "stories.jsonl")
        with Pool(self._judge, **self._options) as pool:
            return pool.map(self.judge, stories, output=folder / "verdicts.jsonl")

    def in_turns(self, folder: Path) -> Any:
        with Pool(self._generator, **self._options) as pool:
            pool.add_model(self._judge, **self._options)
            return pool.map(self.both, self.rows, output=folder / "verdicts.jsonl")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("generator")
    parser.add_argument("judge")
    parser.add_argument("options", nargs="*", metavar="OPTION=JSON")
    parser.add_argument("--gpu", default="0")
    parser.add_argument("--rows", type=int, default=4000)
    parser.add_argument("--max-tokens", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--warm", action="store_true", help="skip the untimed first round, which compiles the models")
    given = parser.parse_intermixed_args()
    job = Job(given)
    if not given.warm:
        with tempfile.TemporaryDirectory() as folder:
            Job(argparse.Namespace(**vars(given) | {"rows": 1})).in_two_runs(Path(folder))
    seconds: dict[Any, list[float]] = {job.in_two_runs: [], job.in_turns: []}
    for _ in range(given.rounds):
        for way, times in seconds.items():
            with tempfile.TemporaryDirectory() as folder:
                started = time.monotonic()
                result = way(Path(folder))
                times.append(time.monotonic() - started)
                assert len(result) == len(job.rows) and not result.failed
    separate, turns = map(statistics.median, seconds.values())
    print(f"in turns: {turns:.1f} s; in two runs: {separate:.1f} s; speed {separate / turns:.2f}")


if __name__ == "__main__":
    main()
