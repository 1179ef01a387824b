"""Images on real vLLM with a tiny vision model. No row waits for the image of another, or fails by it."""

import asyncio
import time

import pytest

from promptmill import Pool
from tests.support import EXACT, read_rows, ready_workers, wait_until, write_rows
from tests.worker.engines import tiny_models
from tests.worker.engines.images import ImageServer, data_url

pytestmark = [pytest.mark.vllm, pytest.mark.slow, pytest.mark.timeout(600)]

GREEDY = {"temperature": 0, "max_tokens": 4, "ignore_eos": True}
SLOTS = 4
STALL_S = 15


@pytest.fixture(scope="module")
def real(tmp_path_factory):
    model = tiny_models.vision(tmp_path_factory.mktemp("model"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("VLLM_IMAGE_FETCH_TIMEOUT", "500")  # so that only the tests end a download
        with Pool(model, **EXACT, max_num_seqs=SLOTS, stall_timeout=STALL_S) as pool:
            [worker] = ready_workers(pool)
            yield pool
            assert [each["pid"] for each in ready_workers(pool)] == [worker["pid"]], "the engine was restarted"


@pytest.fixture
def server():
    with ImageServer() as server:
        yield server


def about(url, text="What is this?"):
    content = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": text}]
    return {"messages": [{"role": "user", "content": content}]}


def as_line(number, chat):
    return {"custom_id": str(number), "method": "POST", "url": "/v1/chat/completions", "body": chat}


@pytest.mark.parametrize("is_batch_file", [False, True])
def test_urls_that_do_not_answer_hold_no_other_row(real, shell, server, is_batch_file):
    """There are more of them than the worker has credit for, and they come first."""
    held, others = 3 * SLOTS, 20
    chats = [about(f"{server.url}/held/{n}") for n in range(held)]
    chats += [about(f"{server.url}/quick/{n}") for n in range(others)]
    write_rows(shell.folder / "in.jsonl", [as_line(*each) for each in enumerate(chats)] if is_batch_file else chats)
    flags = ["--max-tokens", 4, "--temperature", 0, "--progress-interval", 0.1]
    run = shell.start("run", "in.jsonl", "-o", "out.jsonl", "--broker", real.address, *flags)
    wait_until(lambda: run.completed() == others and len(server.paths) == len(chats), 120)
    server.release.set()
    assert run.process.wait(60) == 0, run.stderr
    rows = read_rows(shell.folder / "out.jsonl")
    answers = [row["response"]["body"]["choices"][0]["message"] if is_batch_file else row["text"] for row in rows]
    assert answers[:held] == answers[held : 2 * held]


def test_a_long_download_is_no_stall_and_can_be_aborted(real, server):
    with real.session() as session:
        waiting, aborted = session.add([about(f"{server.url}/held/{n}") for n in range(2)], GREEDY)
        wait_until(lambda: len(server.paths) == 2)
        until = time.monotonic() + STALL_S + 3
        session.abort(aborted)
        assert [(output.index, output.outputs[0].finish_reason) for output in session.get()] == [(aborted, "abort")]
        assert session.get(timeout=max(0, until - time.monotonic())) == []
        server.release.set()
        assert [(output.index, output.error) for output in session.get()] == [(waiting, None)]
    assert len(server.paths) == 2  # a restarted engine would have asked again


def test_a_download_that_times_out_names_its_url(server, monkeypatch):
    from vllm.connections import HTTPConnection

    from promptmill.worker.engines.vllm.requests import downloads

    async def fetch():
        downloads.owner.set(1)
        watcher.watch()
        async with await connection.get_async_client():
            await connection.async_get_bytes(f"{server.url}/held/1", timeout=0.01)

    connection, watcher = HTTPConnection(), downloads.Downloads()
    monkeypatch.setattr(downloads, "global_http_connection", connection)
    monkeypatch.setenv("VLLM_MEDIA_FETCH_MAX_RETRIES", "1")
    with pytest.raises(TimeoutError, match="/held/1 did not answer in time"):
        asyncio.run(fetch())
    assert watcher.waiting_requests() == 0


def test_a_url_or_an_image_that_is_bad_fails_its_own_row(real, server):
    urls = [f"{server.url}/missing", "data:image/png;base64,AAAA", f"{server.url}/255", data_url(255)]
    missing, broken, fetched, given = real.generate([about(url) for url in urls], GREEDY)
    assert (missing.error.code, broken.error.code) == ("invalid_request", "invalid_request")
    assert "404" in missing.error.message and "/missing" in missing.error.message
    assert fetched.outputs[0].token_ids == given.outputs[0].token_ids


def test_a_row_that_is_refused_after_rendering_does_not_fail_the_next_with_its_image(real):
    chat = about(data_url("teal"))
    assert real.generate(chat, GREEDY | {"structured_outputs": {"regex": "("}})[0].error
    assert [output.error for output in real.generate([chat] * 3, GREEDY)] == [None] * 3


def test_nor_does_a_line_of_a_batch_file(real, shell):
    chat = about(data_url("olive")) | GREEDY
    for body, status in ((chat | {"structured_outputs": {"regex": "("}}, 3), (chat, 0)):
        write_rows(shell.folder / "in.jsonl", [as_line(0, body)])
        shell.run("run", "in.jsonl", "--broker", real.address, status=status)


def test_an_image_may_be_an_object_beside_a_raw_prompt(real):
    from PIL import Image

    [chat] = real.generate(about(data_url("red")), GREEDY)
    images = {"image": Image.new("RGB", (64, 64), "red")}
    [raw] = real.generate({"prompt": chat.prompt, "multi_modal_data": images}, GREEDY)
    assert (raw.prompt_token_ids, raw.outputs[0].token_ids) == (chat.prompt_token_ids, chat.outputs[0].token_ids)


def test_choices_about_an_image_have_the_logprobs_of_generating_them(real):
    for colour in ("red", "blue"):
        question = about(data_url(colour))
        [said] = real.generate(question, GREEDY | {"logprobs": 0})
        [sample] = said.outputs
        whole, first = real.loglikelihood(question, [sample.token_ids, sample.token_ids[:1]])
        assert (whole.logprob, whole.is_greedy) == (pytest.approx(sample.cumulative_logprob, abs=1e-3), True)
        assert first.logprob == pytest.approx(sample.logprobs[0][sample.token_ids[0]].logprob, abs=1e-3)
    assert sum(real.choose(question, ["red", "dark blue"])[0].probs.values()) == pytest.approx(1)
