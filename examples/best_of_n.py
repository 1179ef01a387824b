"""Sample several answers to each question, have the model score them, and keep the best."""

import asyncio
from typing import Literal

from pydantic import BaseModel

from promptmill import Pool

QUESTIONS = ["Why is the sky blue?", "How do vaccines work?"]
RUBRIC = "Score the answer from 1 (wrong) to 5 (correct and clear), in JSON."


class Verdict(BaseModel):
    score: Literal[1, 2, 3, 4, 5]


async def best_of_four(llm, row):
    async def graded(answer):
        task = f"Question: {row['prompt']}\nAnswer: {answer}"
        verdict = await llm.chat(task, system=RUBRIC, schema=Verdict, retries=3)
        return {"answer": answer, "score": verdict.parsed.score}

    samples = await llm.chat(row["prompt"], n=4)
    candidates = await asyncio.gather(*(graded(sample.text) for sample in samples.outputs))
    return max(candidates, key=lambda candidate: candidate["score"])


with Pool("Qwen/Qwen2.5-7B-Instruct") as pool:
    print(pool.map(best_of_four, QUESTIONS, output="best.jsonl", temperature=0.8, max_tokens=1000))
