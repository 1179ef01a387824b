import contextlib
import json
import socket

import openai
import pytest

from promptmill import Client
from tests.gateway.rig import CHAT, ask, endless, line
from tests.support import wait_until


@contextlib.contextmanager
def posting(api, path, header, data=b""):
    """A request on a socket of its own, which may be left unfinished."""
    with socket.create_connection(("127.0.0.1", api.http.base_url.port), timeout=30) as connection:
        connection.sendall(f"POST {path} HTTP/1.1\r\nHost: localhost\r\n{header}\r\n\r\n".encode() + data)
        yield connection


def test_chat_and_completions(api):
    reply = api.openai.chat.completions.create(**ask("one two three", max_tokens=2, n=2))
    assert [(choice.message.content, choice.finish_reason) for choice in reply.choices] == [("one two", "length")] * 2
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (3, 4)
    reply = api.openai.completions.create(
        model="echo", prompt=["a b", "c"], max_tokens=3, extra_body={"ignore_eos": True}
    )
    assert [choice.text for choice in reply.choices] == ["a b a", "c c c"]


def test_streams_add_up_to_the_answer(api):
    text = " ".join(map(str, range(30)))
    *chunks, last = api.openai.chat.completions.create(**ask(text), stream=True, stream_options={"include_usage": True})
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == text
    assert (len(chunks), chunks[-1].choices[0].finish_reason, last.usage.completion_tokens) == (30, "stop", 30)

    events = api.http.post("/v1/completions", json={"prompt": text, "stream": True}).text.split("\n\n")
    assert events[-2:] == ["data: [DONE]", ""]
    assert "".join(json.loads(event[6:])["choices"][0]["text"] for event in events[:-2]) == text

    assert api.openai.responses.create(model="echo", input=text).output_text == text
    with api.openai.responses.stream(model="echo", input=text) as stream:
        assert "".join(event.delta for event in stream if event.type == "response.output_text.delta") == text
        assert stream.get_final_response().output_text == text


def test_embeddings_score_and_rerank(api):
    texts = ["green pears", "blue sky"]
    floats = api.openai.embeddings.create(model="echo", input=texts, encoding_format="float")
    with openai.OpenAI(base_url=api.openai.base_url, api_key="none") as usual, Client(api.broker) as client:
        packed = usual.embeddings.create(model="echo", input=texts)  # as base64, which strict validation refuses
        assert packed.data[1].embedding == pytest.approx(floats.data[1].embedding)
        assert client.embed(texts)[1].outputs.embedding == pytest.approx(floats.data[1].embedding)
    scores = api.http.post("/v1/score", json={"text_1": "blue sky", "text_2": texts}).json()["data"]
    assert [each["score"] for each in scores] == pytest.approx([0, 1])
    ranked = api.http.post("/rerank", json={"query": "sky", "documents": texts, "top_n": 1}).json()["results"]
    assert [each["index"] for each in ranked] == [1]


def test_what_harnesses_ask_for(api):
    assert [(model.id, model.max_model_len) for model in api.openai.models.list()] == [("echo", 131_072)]
    assert api.openai.models.retrieve("echo").id == "echo"
    tokens = api.http.post("/tokenize", json={"model": "echo", "prompt": "a b a"}).json()
    assert (tokens["count"], len(set(tokens["tokens"])), tokens["max_model_len"]) == (3, 2, 131_072)
    assert api.http.post("/tokenize", json=ask("a b a")).json() == tokens
    assert api.http.post("/tokenize", json=ask("a", prompt="a")).status_code == 400
    assert api.http.post("/detokenize", json={"tokens": [1, 2]}).json() == {"prompt": "1 2"}


def test_a_disconnect_cancels_the_request(api):
    with api.openai.chat.completions.create(**endless(), stream=True) as stream:
        next(stream)
        assert api.metric("worker_requests") == 1
    wait_until(lambda: api.metric("worker_requests") == 0)
    body = json.dumps(ask("on", ignore_eos=True)).encode()
    with posting(api, CHAT, f"Content-Length: {len(body)}", body):
        wait_until(lambda: api.metric("worker_requests") == 1)
    wait_until(lambda: api.metric("worker_requests") == api.metric("live_requests") == 0)


def test_a_live_request_passes_a_batch(api):
    batch = api.submit([line(str(n), ignore_eos=True, max_tokens=50) for n in range(10_000)])
    api.when(batch, lambda now: now.status == "in_progress" and now.request_counts.completed)
    assert api.openai.chat.completions.create(**ask("me first")).choices[0].message.content == "me first"
    assert api.metric("backlog_requests", model="echo") > 5000
    api.ended(api.openai.batches.cancel(batch.id))


def test_overload_gets_429(api):
    with contextlib.ExitStack() as streams:
        for _ in range(3):
            streams.enter_context(api.openai.chat.completions.create(**endless(), stream=True))
        with pytest.raises(openai.RateLimitError) as raised:
            api.openai.chat.completions.create(**ask("a"))
        assert raised.value.response.headers["retry-after"] == "1"
    wait_until(lambda: api.http.post(CHAT, json=ask("a")).is_success)


def test_a_pause_ends_a_stream_with_an_error(api):
    with api.openai.chat.completions.create(**endless(), stream=True) as stream, Client(api.broker) as client:
        next(stream)
        client.pause_generation()
        client.resume_generation()
        with pytest.raises(openai.APIError, match="aborted"):
            list(stream)


@pytest.mark.parametrize("stream", [False, True])
def test_wrong_requests_raise_the_right_class(api, stream):
    with pytest.raises(openai.NotFoundError, match="it has: echo"):
        api.openai.chat.completions.create(**ask("a", model="ecko"), stream=stream)
    for wrong in (ask(""), ask("a", max_tokens=0), ask("a", messages=[]), ask("a", model=7)):
        with pytest.raises(openai.BadRequestError):
            api.openai.chat.completions.create(**wrong, stream=stream)


@pytest.mark.parametrize("path", [CHAT, "/v1/embeddings", "/v1/batches", "/v1/files", "/tokenize", "/detokenize"])
def test_a_body_that_makes_no_sense_gets_400(api, path):
    deep = b'{"messages":' + b"[" * 500 + b"]" * 500 + b"}"
    half = rb'{"prompt": "\ud800", "input": "\ud800", "messages": [{"role": "user", "content": "\ud800"}]}'
    for body in (b"", b"{", b"[]", b"\xff", b"[" * 50_000, deep, half, rb'{"model": "\ud800"}', b'{"n": 1e999}'):
        response = api.http.post(path, content=body, headers={"content-type": "application/json"})
        assert (response.status_code, set(response.json()["error"])) == (400, {"message", "type", "param", "code"}), (
            body[:40]
        )


def test_a_request_cannot_have_a_worker_open_a_file_or_a_url(api):
    for url in (f"file://{api.shell.folder}/a.png", str(api.shell.folder / "a.png"), f"{api.url}/static/icon.svg"):
        for part in ({"type": "image_url", "image_url": {"url": url}}, {"type": "input_image", "image_url": url}):
            assert "media URL" in api.http.post(CHAT, json=ask([part])).json()["error"]["message"]
    inline = [{"type": "text", "text": "see"}, {"type": "image_url", "image_url": {"url": "data:image/png;base64,"}}]
    assert api.http.post(CHAT, json=ask(inline, metadata={"source_url": "anywhere"})).is_success


@pytest.mark.parametrize(("path", "limit"), [(CHAT, 100_000), ("/v1/batches", 100_000), ("/v1/files", 4_000_000)])
def test_too_much_gets_413_before_it_has_all_been_sent(api, path, limit):
    with posting(api, path, f"Content-Length: {limit + 1}") as connection:
        assert connection.recv(12) == b"HTTP/1.1 413"
    data = b'--b\r\nContent-Disposition: form-data; name="file"; filename="a"\r\n\r\n' + b"x" * limit
    headers = "Transfer-Encoding: chunked\r\nContent-Type: multipart/form-data; boundary=b"
    with posting(api, path, headers, b"%x\r\n%s\r\n" % (len(data), data)) as connection:
        assert connection.recv(12) == b"HTTP/1.1 413"


def test_pages_of_other_sites_are_refused(api):
    for headers in (
        {"host": "other.invalid"},
        {"host": "[::1"},
        {"origin": "http://other.invalid"},
        {"origin": "null"},
    ):
        assert api.http.post(CHAT, json=ask("a"), headers=headers).status_code == 403
    assert api.http.post(CHAT, json=ask("a"), headers={"origin": api.url}).is_success


def test_an_address_is_checked_before_anything_starts(api):
    assert "--insecure" in api.shell.run("gateway", "--broker", api.broker, "--http", "0.0.0.0:0", status=2).stderr
    assert "HOST:PORT" in api.shell.run("gateway", "--broker", api.broker, "--http", "here", status=2).stderr
    assert "cannot listen" in api.shell.run("gateway", "--broker", api.broker, "--http", api.url, status=1).stderr


def test_help_loads_no_web_framework(shell):
    done = shell.python("-X", "importtime", "-m", "promptmill", "--help")
    assert "gateway" in done.stdout
    assert "fastapi" not in done.stderr and "uvicorn" not in done.stderr
