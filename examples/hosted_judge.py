"""Answer questions on your own GPUs, and have a hosted model grade the answers. Its key is in $OPENAI_API_KEY."""

from pydantic import BaseModel

from promptmill import Pool


class Verdict(BaseModel):
    reason: str
    is_correct: bool


async def answer_and_grade(llm, row):
    answer = await llm.chat(row["prompt"], max_tokens=1000)
    task = f"Is this answer correct?\nQuestion: {row['prompt']}\nAnswer: {answer.text}"
    verdict = await llm.chat(task, model="gpt-5-mini", schema=Verdict)
    return {"answer": answer.text, **verdict.parsed.model_dump()}


with Pool("Qwen/Qwen2.5-7B-Instruct") as pool:
    pool.add_model("gpt-5-mini", base_url="https://api.openai.com/v1")
    print(pool.map(answer_and_grade, ["Why is the sky blue?"], output="graded.jsonl"))
