"""Let the model look things up until it can answer. Start `promptmill serve --model ...` first.

The model chooses each action through a schema, which works with any model. With a `--tool-call-parser`, you can give
`tools=` to `llm.chat` instead, and read the sample's `tool_calls`.
"""

from typing import Any, Literal

from pydantic import BaseModel

from promptmill import Client, PipelineLLM

MOST_LOOKUPS = 3
SYSTEM = "You keep a shop. Look up the stock of an item, or say that you are ready to answer. Reply in JSON."


class Action(BaseModel):
    look_up: Literal["apples", "pears", "ready"]


def stock_of(item: str) -> int:
    """It stands for slow work, such as a search or a test suite. Its result is kept like an answer."""
    return {"apples": 12, "pears": 0}[item]


async def answer_with_tools(llm: PipelineLLM, row: dict[str, Any]) -> dict[str, Any]:
    messages = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": row["prompt"]}]
    looked_up = []
    for _ in range(MOST_LOOKUPS):
        action = await llm.chat(messages, schema=Action, retries=3)
        if (item := action.parsed.look_up) == "ready":
            break
        looked_up.append(item)
        messages.append({"role": "assistant", "content": action.text})
        messages.append({"role": "user", "content": f"There are {await llm.step(stock_of, item)} {item}."})
    answer = await llm.chat([*messages, {"role": "user", "content": "Now answer in a sentence."}])
    return {"answer": answer.text, "looked_up": looked_up}


with Client() as client:
    questions = ["Do you have apples?", "Are there more pears than apples?"]
    for row in client.map(answer_with_tools, questions, output="shop.jsonl", temperature=0.7, max_tokens=40, seed=1):
        print(f"{row['index']}: {row['error'] or (row['looked_up'], row['answer'])}")
