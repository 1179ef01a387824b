"""Whether a row's second turn finds its first in a cache, on real processes."""

import random
from collections.abc import Iterator
from statistics import mean
from typing import Any

from promptmill import Pool

from .figures import Figure, Setup

WORDS = 500
CACHE_TOKENS = 40_000  # of each worker


def second_turns(setup: Setup) -> Iterator[Figure]:
    chance = random.Random(0)
    rows = [" ".join(f"w{chance.randrange(10_000)}" for _ in range(WORDS)) for _ in range(setup.size(1500, 200))]
    alone = _cached_share(rows, 1)
    for workers in (2,) if setup.quick else (2, 4, 8):
        yield Figure(
            f"Second turns of {len(rows):,} rows on {workers} workers: their prefix that is cached",
            f"{_cached_share(rows, workers):.1%}",
            f"{alone:.1%} on one worker",
        )


def _cached_share(rows: list[str], workers: int) -> float:
    with Pool("sim", engine="sim", workers=workers, step_ms=1, kv_tokens=CACHE_TOKENS) as pool:
        return mean(row["cached"] for row in pool.map(_two_turns, [{"prompt": prompt} for prompt in rows]))


async def _two_turns(llm: Any, row: dict[str, str]) -> dict[str, float]:
    first = await llm.generate(row["prompt"], max_tokens=16)
    second = await llm.generate(f"{row['prompt']} {first.text} And then?", max_tokens=16)
    return {"cached": min(1.0, second.num_cached_tokens / first.num_prompt_tokens)}
