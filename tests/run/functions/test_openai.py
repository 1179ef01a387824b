"""`llm.openai()`, `llm.tokenize` and `llm.detokenize`."""

import asyncio
import json

import openai
import pytest

from promptmill import JobError, LoRARequest, Pool
from promptmill.run.functions.openai_bodies import as_events, response_of
from tests.run.functions.rig import codes, column, questions
from tests.support import SIM, read_rows, write_rows

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # OpenAI says that of the route for completions.


def turns(text):
    return [{"role": "user", "content": text}]


async def say(client, text, model="default", **options):
    reply = await client.chat.completions.create(model=model, messages=turns(text), **options)
    return reply.choices[0].message.content


def bodies(sent):
    return [json.loads(body.http_body) for body in sent.take()]


def test_chats_completions_and_embeddings_are_kept_like_other_calls(pool, tmp_path):
    async def all_three(llm, row):
        client = llm.openai()
        assert isinstance(client, openai.AsyncOpenAI)
        chat = await client.chat.completions.create(model="echo", messages=turns(row["question"]), user=next(users))
        text = await client.completions.create(model="default", prompt="a b c", max_tokens=2)
        vectors = await client.embeddings.create(model="echo", input=["a", "b"])
        assert vectors.data[1].embedding == pytest.approx((await llm.embed("b")).outputs.embedding)
        return [chat.choices[0].message.content, text.choices[0].text, chat.id]

    users = map(str, range(100))
    first, second = (pool.map(all_three, questions(2), output=tmp_path / "out.jsonl") for _ in range(2))
    assert [result[:2] for result in column(first, "result")] == [["question 0", "a b"], ["question 1", "a b"]]
    assert (first.reused, second.reused, list(second)) == (0, 8, list(first))


def test_equal_calls_get_seeds_of_their_own_and_a_rerun_gets_the_same(pool, sent):
    async def twice(llm, row):
        return await asyncio.gather(say(llm.openai(), "a"), say(llm.openai(), "a"))

    seeds = [pool.map(twice, ["same", "same"], seed=1) and sent.take_seeds() for _ in range(2)]
    assert len(set(seeds[0])) == 4 and seeds[0] == seeds[1]


def test_the_trace_has_the_request_and_its_response(pool, tmp_path):
    async def ask(llm, row):
        return await say(llm.openai(), "a b")

    pool.map(ask, ["row"], trace=tmp_path / "trace")
    [line] = read_rows(tmp_path / "trace")
    assert (line["body"]["messages"], line["response"]["choices"][0]["message"]["content"]) == (turns("a b"), "a b")


def test_a_stream_has_the_same_kept_answer(pool, tmp_path):
    async def streamed(llm, row):
        client, usage = llm.openai(), {"include_usage": True}
        async with client.chat.completions.stream(model="echo", messages=turns("a b"), stream_options=usage) as stream:
            reply = await stream.get_final_completion()
        parts = [part async for part in await client.completions.create(model="echo", prompt="c d", stream=True)]
        return [reply.choices[0].message.content, reply.usage.total_tokens, parts[0].choices[0].text]

    async def whole(llm, row):
        return await say(llm.openai(), "a b")

    pool.map(whole, ["row"], output=tmp_path / "out.jsonl")
    result = pool.map(streamed, ["row"], output=tmp_path / "out.jsonl")
    assert (column(result, "result"), result.reused) == ([["a b", 4, "c d"]], 1)


def test_a_tool_calls_id_follows_from_the_request_and_the_call():
    def ids(random_id, request=b"request"):
        call = {"id": random_id, "type": "function", "function": {"name": "f", "arguments": "{}"}}
        choice = {"index": 0, "message": {"role": "assistant", "tool_calls": [call, call]}, "finish_reason": "stop"}
        _, text = response_of({"response": (200, json.dumps({"id": random_id, "choices": [choice]}))}, request)
        streamed = json.loads(as_events(json.loads(text), with_usage=False).split("data: ")[2])
        calls = streamed["choices"][0]["delta"]["tool_calls"]
        assert [call["index"] for call in calls] == [0, 1]
        return [streamed["id"], *(call["id"] for call in calls)]

    assert ids("one") == ids("two") and len({*ids("one"), *ids("one", b"the next turn")}) == 6
    assert ids("functions.f:0")[1] == "functions.f:0"


def test_what_a_request_leaves_out_comes_from_map(pool, sent):
    async def two(llm, row):
        client = llm.openai()
        return [await say(client, "a b c", temperature=None), await say(client, "a b c", max_completion_tokens=1)]

    result = pool.map(two, ["row"], max_tokens=2, temperature=0.5, system="Be brief.", schema={"type": "object"})
    assert column(result, "result") == [["a b", "a"]]
    common = {"temperature": 0.5, "messages": [{"role": "system", "content": "Be brief."}, *turns("a b c")]}
    assert bodies(sent) == [common | {"max_tokens": 2}, common | {"max_completion_tokens": 1}]


def test_answers_are_kept_by_their_adapter_also_on_a_pool_that_has_adapters(tmp_path):
    async def ask(llm, row):
        return await say(llm.openai(), "a")

    (tmp_path / "adapter_model.safetensors").write_text("weights")
    adapter = LoRARequest("mine", 1, str(tmp_path))
    with Pool("echo", engine="sim", workers=1, step_ms=0) as pool:
        pool.add_lora(adapter)
        runs = [pool.map(ask, ["row"], output=tmp_path / "o.jsonl", lora_request=each) for each in [None, adapter] * 2]
        assert [run.reused for run in runs] == [0, 0, 1, 1]


def test_a_client_that_a_library_holds_on_to_serves_each_row_as_its_own(pool, tmp_path):
    async def ask(llm, row):
        clients.append(llm.openai())
        return await say(clients[0], "the same")

    clients = []
    for concurrency, reused in ((1, 0), (3, 3)):
        result = pool.map(ask, questions(3), output=tmp_path / "out.jsonl", concurrency=concurrency)
        assert (result.failed, result.reused) == ([], reused)
    with pytest.raises(openai.BadRequestError, match="row has ended"):
        asyncio.run(say(clients[0], "too late"))


def test_a_call_that_cannot_be_answered_names_the_cause_and_fails_only_its_row(pool):
    calls = {
        "context": lambda client: say(client, "word " * 30_000),
        "half a character": lambda client: client.post(
            "/completions", content=rb'{"prompt": "\ud800"}', cast_to=object
        ),
        "no /v1/responses": lambda client: client.responses.create(model="echo", input="a"),
        "list of messages": lambda client: client.chat.completions.create(model="echo", messages=["a"]),
        "fine": lambda client: say(client, "fine"),
    }

    async def call(llm, row):
        try:
            return str(await calls[row["prompt"]](llm.openai()))
        except openai.APIStatusError as error:
            return error.message

    for row in pool.map(call, [*calls], system="Be brief."):
        assert row["prompt"] in row["result"]


@pytest.mark.parametrize(
    "call", [lambda llm: say(llm.openai(), "a", model="gpt"), lambda llm: llm.tokenize("a", model="gpt")]
)
def test_a_model_that_the_pool_lacks_ends_the_run(pool, call):
    async def ask(llm, row):
        return await call(llm)

    with pytest.raises(JobError, match="no model 'gpt'; it has: echo"):
        pool.map(ask, ["row"])


def test_many_rows_tokenize_texts_that_are_longer_than_the_context(pool):
    async def ends(llm, row):
        ids = await llm.tokenize(row["text"])
        return [len(ids), await llm.detokenize(ids[:1])]

    result = pool.map(ends, [{"text": "a " * 30_000}, {"text": 5}, *[{"text": "a b"}] * 300])
    word = pool.detokenize(pool.tokenize("a"))
    assert column(result, "result") == [[30_000, word], None, *[[2, word]] * 300]
    assert codes(result)[1] == "function_error"


def test_tokenize_starts_the_runs_workers_and_waits_for_them_beyond_the_rows_timeout(shell):
    write_rows(shell.folder / "in.jsonl", questions(1))
    (shell.folder / "f.py").write_text("async def f(llm, row):\n    return len(await llm.tokenize(row['question']))\n")
    words = ["--fn", "f.py:f", "--load-ms", 2500, "--row-timeout", 2, "--connect-timeout", 1]
    assert column(read_rows(shell.call("run", "in.jsonl", *SIM, *words).stdout), "result") == [2]
