"""Sample reasoning on maths problems, and keep the samples whose answers math-verify accepts."""

from math_verify import parse, verify

from promptmill import Pool

PROBLEMS = [{"problem": "What is 1/2 + 1/4?", "solution": r"$\frac{3}{4}$"}]


def is_right(answer, solution):
    return verify(parse(solution), parse(answer))


async def right_samples(llm, row):
    samples = await llm.chat(row["problem"], system=r"Put your answer in \boxed{}.", n=4)
    for sample in samples.outputs:
        is_whole = sample.finish_reason == "stop" and sample.content
        if is_whole and await llm.step(is_right, sample.content, row["solution"], timeout=30):
            yield {"reasoning": sample.reasoning, "answer": sample.content}


with Pool("Qwen/Qwen3-8B", reasoning_parser="qwen3") as pool:
    kept = pool.map(right_samples, PROBLEMS, output="verified.jsonl", max_tokens=16_000)
print(kept)
