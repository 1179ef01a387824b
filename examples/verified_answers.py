"""Samples answers to maths problems, and keeps those that math-verify accepts."""

from collections.abc import AsyncIterator
from typing import Any

from math_verify import parse, verify

from promptmill import Client, PipelineLLM

PROBLEMS = [
    {"problem": "What is 1/2 + 1/4?", "solution": r"$\frac{3}{4}$"},
    {"problem": "Which is greater, 9 or 12?", "solution": "12"},
]


def is_right(answer: str, solution: str) -> bool:
    return bool(verify(parse(solution), parse(answer)))


async def right_answers(llm: PipelineLLM, row: dict[str, Any]) -> AsyncIterator[dict[str, str]]:
    samples = await llm.chat(row["problem"], n=4, temperature=0.8, max_tokens=200)
    for sample in samples.outputs:
        if await llm.step(is_right, sample.text, row["solution"], timeout=30):
            yield {"answer": sample.text}


with Client() as client:
    kept = client.map(right_answers, PROBLEMS, output="verified.jsonl")
print(f"{len(kept)} rows, {len(kept.failed)} failed")
