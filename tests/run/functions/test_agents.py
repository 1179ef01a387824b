"""Agents of two libraries make real tool calls on real vLLM, through `llm.openai()`. Their tracing is off."""

from typing import Literal

import pytest
from pydantic import BaseModel

from promptmill import Pool, RequestError
from tests.run.functions.rig import column
from tests.support import EXACT, MODEL

pytestmark = [pytest.mark.vllm, pytest.mark.slow, pytest.mark.timeout(900)]

ROWS = [{"prompt": f"What is the weather in {city}?"} for city in ("Paris", "Rome", "Paris")]
City = Literal["Paris", "Rome"]


@pytest.fixture(scope="module")
def real():
    with Pool(MODEL, workers=1, kv_cache_memory_bytes=2**28, tool_call_parser="hermes", **EXACT) as pool:
        yield pool


def with_openai_agents(instructions, asked, *, streams):
    import agents

    agents.set_tracing_disabled(True)

    @agents.function_tool
    async def weather(city: City) -> str:
        """Say what the weather is."""
        asked.append(city)
        return f"It rains in {city}."

    async def run(llm, row):
        # So small a model calls a tool only if it must. The library lifts that once it has.
        settings = agents.ModelSettings(tool_choice="weather", parallel_tool_calls=False)
        model = agents.OpenAIChatCompletionsModel("default", llm.openai())
        agent = agents.Agent(
            "forecaster", instructions=instructions, tools=[weather], model=model, model_settings=settings
        )
        if streams:
            result = agents.Runner.run_streamed(agent, row["prompt"])
            assert [event async for event in result.stream_events()]
        else:
            result = await agents.Runner.run(agent, row["prompt"])
        [call_id] = [item["call_id"] for item in result.to_input_list() if item.get("type") == "function_call"]
        return {"answer": result.final_output, "call_id": call_id}

    return run


def with_pydantic_ai(instructions, asked, *, streams):
    from pydantic_ai import Agent
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider

    def settings(context):
        return {"tool_choice": ["weather"], "parallel_tool_calls": False} if context.run_step == 1 else {}

    agent = Agent(instructions=instructions, model_settings=settings)
    agent.instrument = False

    @agent.tool_plain(strict=True)
    async def weather(city: City) -> str:
        """Say what the weather is."""
        asked.append(city)
        return f"It rains in {city}."

    async def read(_, events):
        async for _ in events:
            pass

    async def run(llm, row):
        model = OpenAIChatModel("default", provider=OpenAIProvider(openai_client=llm.openai()))
        result = await agent.run(row["prompt"], model=model, event_stream_handler=read if streams else None)
        parts = [part for message in result.all_messages() for part in message.parts]
        [call_id] = [part.tool_call_id for part in parts if part.part_kind == "tool-call"]
        return {"answer": result.output, "call_id": call_id}

    return run


@pytest.mark.parametrize("streams", [False, True], ids=["whole", "streamed"])
@pytest.mark.parametrize("agent", [with_openai_agents, with_pydantic_ai])
def test_a_rerun_makes_no_request_and_an_edit_to_the_instructions_makes_them_all(real, sent, tmp_path, agent, streams):
    def run(instructions, **options):
        asked = []
        function = agent(instructions, asked, streams=streams)
        rows = real.map(
            function, ROWS, output=tmp_path / "out.jsonl", max_tokens=60, temperature=0.5, seed=1, **options
        )
        assert rows.failed == [] and len(asked) == len(ROWS) and all(column(rows, "answer"))
        return list(rows), len(sent.take())

    first, requests = run("You tell the weather.")
    assert requests == 2 * len(ROWS)
    assert run("You tell the weather.") == (first, 0)
    assert run("You tell the weather, briefly.")[1] == requests
    assert run("You tell the weather.", restart=True) == (first, requests), "with a seed, even a fresh run is the same"


def test_a_response_format_a_reasoning_effort_and_a_document_in_chunks(real):
    class Place(BaseModel):
        city: City

    async def ask(llm, row):
        reply = await llm.openai().chat.completions.parse(
            model=MODEL,
            messages=[{"role": "user", "content": "Name a city, in JSON."}],
            response_format=Place,
            max_completion_tokens=40,
            reasoning_effort="low",
        )
        ids = await llm.tokenize(row["prompt"], add_special_tokens=False)
        chunks = [await llm.detokenize(ids[start : start + 500]) for start in range(0, len(ids), 500)]
        with pytest.raises(RequestError, match="detokenize failed"):
            await llm.detokenize(["no id"])
        return {"city": reply.choices[0].message.parsed.city, "chunks": chunks}

    document = "It rained all day. " * 400
    [row] = real.map(ask, [document], temperature=0)
    assert row["error"] is None
    assert row["city"] in ("Paris", "Rome") and len(row["chunks"]) > 2 and "".join(row["chunks"]) == document
