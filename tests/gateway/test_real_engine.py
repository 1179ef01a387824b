import asyncio
import json

import openai
import pytest

from tests.gateway.rig import ask, line, said, serve
from tests.support import EXACT_FLAGS, MODEL, wait_until

pytestmark = [pytest.mark.vllm, pytest.mark.slow, pytest.mark.timeout(600)]

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
CITY = {
    "type": "object",
    "properties": {"city": {"enum": ["Paris", "Rome"]}},
    "required": ["city"],
    "additionalProperties": False,
}


def test_chat_a_stream_a_tool_call_a_schema_and_a_batch(shell):
    tools = ("--enable-auto-tool-choice", "--tool-call-parser", "hermes")
    api = serve(shell, *EXACT_FLAGS, *tools, model=["--model", MODEL]).wait_for_a_worker(400)
    chat, text, exact = api.openai.chat.completions.create, "Name a city.", {"model": MODEL, "temperature": 0}
    question = ask(text, max_tokens=12, **exact)
    reply = chat(**question)
    answer = reply.choices[0].message.content
    assert answer
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chat(**question, stream=True)) == answer

    wait_until(lambda: api.metric("output_tokens_total") == 2 * reply.usage.completion_tokens)

    question["max_tokens"] = 60
    schema = {"type": "json_schema", "json_schema": {"name": "city", "schema": CITY}}
    assert json.loads(chat(**question, response_format=schema).choices[0].message.content)["city"] in ("Paris", "Rome")
    tool = {"type": "function", "function": {"name": "weather", "parameters": CITY, "strict": True}}
    reply = chat(**question, tools=[tool], tool_choice={"type": "function", "function": {"name": "weather"}})
    [call] = reply.choices[0].message.tool_calls
    assert (call.function.name, list(json.loads(call.function.arguments))) == ("weather", ["city"])

    batch = api.ended(api.submit([line("a", text, max_tokens=12, **exact), line("long", "x " * 2000, **exact)]))
    assert [said(each) for each in api.lines(batch.output_file_id)] == [answer]
    assert [each["response"]["status_code"] for each in api.lines(batch.error_file_id)] == [400]
    assert batch.usage.output_tokens > 0

    for _ in range(2):
        chat(**ask("word " * 300, max_tokens=1, **exact))
    wait_until(lambda: api.metric("cached_tokens_total") >= 256)

    tokens = api.http.post("/tokenize", json={"prompt": text}).json()["tokens"]
    assert api.http.post("/detokenize", json={"tokens": tokens}).json()["prompt"] == text
    with pytest.raises(openai.BadRequestError):
        chat(**ask("x " * 2000, **exact), stream=True)
    with chat(**ask(text, extra_body={"ignore_eos": True}, **exact), stream=True) as stream:
        next(stream)
        wait_until(lambda: api.metric("worker_running") == 1)
    wait_until(lambda: api.metric("worker_running") == 0)


def test_embeddings(shell):
    api = serve(shell, "--dtype", "float32", "--enforce-eager", model=["--model", EMBEDDER]).wait_for_a_worker(400)
    reply = api.openai.embeddings.create(
        model=EMBEDDER, input=["a cat", "a kitten", "tax law"], encoding_format="float"
    )
    cat, kitten, law = (each.embedding for each in reply.data)
    assert len(cat) == 384
    assert sum(a * b for a, b in zip(cat, kitten, strict=True)) > sum(a * b for a, b in zip(cat, law, strict=True))
    with pytest.raises(openai.APIStatusError, match="does not"):
        api.openai.chat.completions.create(**ask("a", model=EMBEDDER))


def test_a_streams_last_line_waits_for_the_output_so_that_hanging_up_on_it_cancels_nothing():
    from promptmill.worker.engines.vllm.requests.openai import OpenAIApp

    async def app(scope, receive, send):
        await send({"type": "http.response.start", "status": 200})
        for part in events:
            await send({"type": "http.response.body", "body": part.encode()})

    events, deltas = ["data: {}\n\n", "data: [DONE]\n\n"], []
    answer = asyncio.run(OpenAIApp(None, None, None, None)._post(app, "/", b"", deltas.append))
    assert answer == (200, "".join(events))
    assert deltas == [{"response": (200, events[0])}]
