"""Library calls of a model behind an API, on one pool."""

import asyncio
import itertools
import json
import time

import pytest
from PIL import Image
from pydantic import BaseModel

from promptmill import AsyncClient, Pool, PoolError, SamplingParams, UsageError
from tests.support import descendants, sentences, texts, wait_until
from tests.worker.engines.api.mock_server import (
    BROKEN,
    HANG_UP,
    KEY,
    NAME,
    OVERLOADED,
    MockServer,
    error,
    said,
)

NOWHERE = "http://127.0.0.1:1/v1"


class Verdict(BaseModel):
    score: int
    reason: str = ""


@pytest.fixture(scope="module")
def hosted():
    with MockServer() as server, Pool(NAME, base_url=server.url + "/", api_key=KEY, stall_timeout=1) as pool:
        yield server, pool


@pytest.fixture
def server(hosted):
    hosted[0].trouble, hosted[0].requests[:] = lambda request: None, []
    return hosted[0]


@pytest.fixture
def pool(hosted):
    return hosted[1]


def chats(prompts):
    return [[{"role": "user", "content": prompt}] for prompt in prompts]


def test_chats_are_answered_with_the_parameters_in_the_servers_words(server, pool):
    assert texts(pool.chat(chats(sentences(100)))) == sentences(100)
    [output] = pool.chat(chats(["a b c"]), SamplingParams(max_tokens=2, n=2, temperature=0.5, top_k=0, seed=7))
    assert [(sample.text, sample.finish_reason) for sample in output.outputs] == [("a b", "length")] * 2
    assert output.num_prompt_tokens == 3
    sent = {"max_completion_tokens": 2, "n": 2, "temperature": 0.5, "seed": 7}
    assert server.requests[-1] == {"model": NAME, "messages": chats(["a b c"])[0], **sent}


def test_a_schema_is_sent_in_the_form_that_the_server_enforces(server, pool):
    good, bad = pool.chat(chats(['{"score": 4, "reason": "x"}', "four"]), schema=Verdict)
    assert (good.parsed, bad.error.code) == (Verdict(score=4, reason="x"), "invalid_json")
    sent = server.requests[0]["response_format"]["json_schema"]
    assert sent["strict"] and "default" not in json.dumps(sent)
    assert (sent["schema"]["required"], sent["schema"]["additionalProperties"]) == (["score", "reason"], False)


def test_tools_images_and_embeddings(server, pool):
    [called] = pool.chat(chats(["a"]), tools=[{"type": "function", "function": {"name": "look_up"}}])
    assert [call["function"]["name"] for call in called.outputs[0].tool_calls] == ["look_up"]
    pool.chat([{"role": "user", "content": [{"type": "image_pil", "image_pil": Image.new("RGB", (2, 2))}]}])
    assert server.requests[-1]["messages"][0]["content"][0]["image_url"]["url"].startswith(
        "data:image/png;base64,iVBOR"
    )
    assert pool.embed(["a b c"])[0].outputs.embedding == [3, 0.5]


def test_a_stream_gets_its_answer_in_one_part(pool):
    async def parts():
        async with AsyncClient(pool.address) as client:
            return [part.text async for part in client.generate({"messages": chats(["a b"])[0]}, SamplingParams(), "1")]

    assert asyncio.run(parts()) == ["a b"]


@pytest.mark.parametrize(
    ("params", "options", "name"),
    [
        ({"top_k": 5}, {}, "top_k"),
        ({"logprobs": 2}, {}, "logprobs"),
        ({"structured_outputs": {"regex": "a+"}}, {}, "structured_outputs.regex"),
        ({}, {"continue_final_message": True}, "continue_final_message"),
        ({}, {"truncate_prompt_tokens": 5}, "truncate_prompt_tokens"),
    ],
)
def test_what_the_server_cannot_do_is_refused_by_name_and_not_sent(server, pool, params, options, name):
    [output] = pool.chat(chats(["a"]), params, **options)
    assert (output.error.code, output.error.message.partition(":")[0], server.requests) == ("unsupported", name, [])


def test_so_are_other_tasks_and_controls(pool):
    assert "choose" in pool.choose(["a"], ["b", "c"])[0].error.message
    assert "ends raw text at 16 tokens" in pool.generate(["a"])[0].error.message
    assert "If the model only chats, use --chat" in pool.generate(["a"], {"max_tokens": 5})[0].error.message
    for name, call in (
        ("tokenize", lambda: pool.tokenize("a")),
        ("reload_weights", lambda: pool.reload_weights("/", "v2")),
    ):
        with pytest.raises(PoolError, match=f"{name}: it is not supported"):
            call()
    with pytest.raises(PoolError, match="hold 1 worker"):
        pool.scale(2)
    assert texts(pool.chat(chats(["a"]))) == ["a"]


def test_a_row_that_the_server_rejects_fails_alone(server, pool):
    replies = {
        "long": error(400, "The input is too long.", code="context_length_exceeded"),
        "huge": error(429, "Request too large for judge on tokens per min (TPM).", "tokens", "rate_limit_exceeded"),
        "flagged": error(403, f"The input was flagged for {KEY}."),
        "odd": (200, {"choices": [{}]}, {}),
        "listed": (400, [{"error": {"code": 400, "message": "Unknown name."}}], {}),
    }
    server.trouble = lambda request: replies.get(said(request))
    *failed, good = pool.chat(chats([*replies, "good"]))
    codes = ["context_length_exceeded", "too_large", "forbidden", "engine_error", "invalid_request"]
    assert [each.error.code for each in failed] == codes
    assert (good.text, len(server.requests)) == ("good", 6)
    assert failed[4].error.message.endswith("the server refused it: Unknown name.")
    assert "flagged for [the key]" in failed[2].error.message


def test_an_outage_of_any_kind_fails_no_row_and_restarts_no_worker(server, pool):
    [worker] = pool.status()["workers"]
    kinds = itertools.cycle([OVERLOADED, BROKEN, HANG_UP, (502, "<html>", {}), (200, BROKEN[1], {})])
    until = time.monotonic() + 1.6
    server.trouble = lambda request: next(kinds) if time.monotonic() < until else None
    assert texts(pool.chat(chats(sentences(20)))) == sentences(20)
    assert [each["pid"] for each in pool.status()["workers"]] == [worker["pid"]]


def ending_with(server, reason):
    choice = {"message": {"content": "half of"}, "finish_reason": reason}
    return 200, {"model": server.version, "choices": [choice]}, {}


@pytest.mark.parametrize("reason", ["abort", "error", "insufficient_system_resource"])
def test_an_answer_that_the_server_broke_off_is_asked_for_again(server, pool, reason):
    server.trouble = lambda request: ending_with(server, reason) if len(server.requests) == 1 else None
    assert texts(pool.chat(chats(["half of it"]))) == ["half of it"]


def test_an_answer_that_the_servers_filter_cut_fails_its_row(server, pool):
    server.trouble = lambda request: ending_with(server, "content_filter")
    [output] = pool.chat(chats(["half of it"]))
    assert (output.error.code, len(server.requests)) == ("forbidden", 1)
    assert "content filter" in output.error.message


def test_a_row_that_alone_makes_the_server_fail_is_given_up(server, pool):
    server.trouble = lambda request: BROKEN if said(request) == "poison" else None
    poison, good = pool.chat(chats(["poison", "good"]))
    assert (poison.error.code, good.text) == ("engine_error", "good")
    assert "status 500: The server had an error." in poison.error.message


def test_a_paused_pool_sends_nothing_and_a_call_that_ends_is_not_tried_again(server, pool):
    server.trouble = lambda request: OVERLOADED if said(request) == "dropped" else None
    with pytest.raises(TimeoutError):
        pool.chat(chats(["dropped"]), timeout=0.2)
    wait_until(lambda: not pool.status()["workers"][0]["requests"])
    pool.pause_generation(mode="keep")
    server.requests.clear()
    job = pool.submit([{"messages": chats(["a"])[0]}])
    pool.resume_generation()
    assert texts(job.results()) == list(map(said, server.requests)) == ["a"]


def test_the_worker_loads_no_torch_and_no_process_shows_the_key(pool):
    processes = descendants()
    [worker] = [each for each in processes if "promptmill.worker" in each.cmdline()]
    assert not any("torch" in mapped.path for mapped in worker.memory_maps())
    shown = [" ".join([*each.cmdline(), *each.environ().values()]) for each in processes]
    assert KEY not in " ".join([*shown, repr(pool._first), repr(pool.status()), repr(pool.model_info())])


def test_retry_after_is_honoured(server, pool):
    times = []

    def limit_the_first(request):
        times.append(time.monotonic())
        return error(429, "Slow down.", "rate_limit_error", "slow_down", retry_after=2) if len(times) == 1 else None

    server.trouble = limit_the_first
    assert texts(pool.chat(chats(["a"]))) == ["a"]
    assert len(times) == 2 and times[1] - times[0] >= 2


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"base_url": "127.0.0.1:1"}, "base_url: give the server's URL"),
        ({"base_url": ""}, "base_url: give the server's URL"),
        ({"base_url": f"http://me:{KEY}@127.0.0.1:1/v1"}, "no password"),
        ({"base_url": f"{NOWHERE}?key={KEY}"}, "no password or query"),
        ({"base_url": NOWHERE, "api_key": f"{KEY}\nmore"}, "one line"),
        ({"base_url": NOWHERE, "requests_per_minute": 0}, "above 0"),
        ({"base_url": NOWHERE, "dtype": "half"}, "dtype: it does not apply"),
        ({"base_url": NOWHERE, "gpus": [0]}, "gpus: it does not apply"),
        ({"base_url": NOWHERE, "workers": 2}, "has one"),
        ({"api_key": KEY}, "give base_url too"),
    ],
)
def test_a_wrong_option_is_refused_without_repeating_a_secret(options, cause):
    with pytest.raises(UsageError, match=cause) as refusal:
        Pool(NAME, **options)
    assert KEY not in refusal.value.message
