"""Run an agent of the openai-agents library for each question, and keep its whole conversation."""

from agents import Agent, OpenAIChatCompletionsModel, Runner, function_tool, set_tracing_disabled

from promptmill import Pool

set_tracing_disabled(True)  # Otherwise the library sends every turn to OpenAI.


@function_tool
def stock_of(item: str) -> int:
    """Count an item in the shop."""
    return {"apples": 12}.get(item, 0)


async def shopkeeper(llm, row):
    model = OpenAIChatCompletionsModel("default", llm.openai())
    agent = Agent("shopkeeper", instructions="You keep a shop.", tools=[stock_of], model=model)
    result = await Runner.run(agent, row["prompt"])
    return {"answer": result.final_output, "turns": result.to_input_list()}


with Pool("Qwen/Qwen2.5-7B-Instruct", tool_call_parser="hermes") as pool:
    print(pool.map(shopkeeper, ["Do you have apples?"], output="shop.jsonl", max_tokens=1000))
