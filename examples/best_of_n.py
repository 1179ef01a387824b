"""Sample several answers to each question, have a judge score them, and keep the best.

Start `promptmill serve --model ...` first. Then edit RUBRIC and run this again: only the verdicts are made anew.
"""

import asyncio
from typing import Any, Literal

from pydantic import BaseModel

from promptmill import Client, PipelineLLM

QUESTIONS = [
    {"id": "capital", "prompt": "What is the capital of France?"},
    {"id": "colours", "prompt": "Name three colours of the rainbow."},
    {"id": "python", "prompt": "Write a Python function that adds two numbers."},
]
RUBRIC = "Score the answer from 1 (wrong or unclear) to 5 (correct and clear). Reply in JSON."


class Verdict(BaseModel):
    score: Literal[1, 2, 3, 4, 5]


async def best_of_four(llm: PipelineLLM, row: dict[str, Any]) -> dict[str, Any]:
    async def score(answer: str) -> int:
        text = f"Question: {row['prompt']}\nAnswer: {answer}"
        verdict = await llm.chat(text, system=RUBRIC, schema=Verdict, retries=3, max_tokens=50)
        return verdict.parsed.score

    samples = await llm.chat(row["prompt"], n=4, max_tokens=40)
    answers = [sample.text for sample in samples.outputs]
    scores = await asyncio.gather(*map(score, answers))
    return {"answer": answers[scores.index(max(scores))], "score": max(scores)}


with Client() as client:
    best = client.map(best_of_four, QUESTIONS, output="best.jsonl", id="id", temperature=0.8, seed=1)
for row in best:
    print(f"{row['id']}: {row['error'] or (row['score'], row['answer'])}")
print(f"reused: {best.reused}")
