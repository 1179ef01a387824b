"""A run that stops early keeps the answers that an API is working on, so that none is paid for twice."""

import asyncio
import signal
import threading

import pytest

from promptmill import AsyncClient, JobError, Pool
from tests.support import read_rows, sentences, wait_until, write_rows
from tests.worker.engines.api.mock_server import KEY, NAME, MockServer

pytestmark = pytest.mark.slow

ROWS = sentences(40)


@pytest.fixture(scope="module")
def running_server():
    with MockServer() as server:
        yield server


@pytest.fixture(scope="module")
def pool(running_server):
    with Pool("echo", engine="sim", step_ms=1) as pool:
        pool.add_model(NAME, base_url=running_server.url, api_key=KEY)
        yield pool


@pytest.fixture
def server(running_server, pool):
    running_server.requests.clear()
    running_server.latency_s = 2
    return running_server


async def judged(llm, row):
    answer = await llm.generate(row["prompt"])
    return {"text": (await llm.chat(answer.text, model=NAME)).text}


@pytest.mark.parametrize(
    ("fn", "options"), [("{prompt}", {"model": NAME, "chat": True}), (judged, {})], ids=["template", "judge"]
)
def test_ctrl_c_during_a_map(pool, server, tmp_path, fn, options):
    def press_ctrl_c():
        wait_until(lambda: server.requests)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    threading.Thread(target=press_ctrl_c).start()
    with pytest.raises(KeyboardInterrupt):
        pool.map(fn, ROWS, output=tmp_path / "out.jsonl", **options)
    server.latency_s = 0
    assert [row["text"] for row in pool.map(fn, ROWS, output=tmp_path / "out.jsonl", **options)] == ROWS
    assert len(server.requests) == len(ROWS)


def test_a_function_that_stops_the_run(pool, server, tmp_path):
    async def stops(llm, row):
        if row["prompt"] == ROWS[-1]:
            await asyncio.to_thread(wait_until, lambda: server.requests)
            await llm.chat("a", model="absent")
        return await judged(llm, row)

    with pytest.raises(JobError, match="absent"):
        pool.map(stops, ROWS, output=tmp_path / "out.jsonl")
    server.latency_s = 0
    assert [row["text"] for row in pool.map(judged, ROWS, output=tmp_path / "out.jsonl")] == ROWS
    assert len(server.requests) == len(ROWS)


def test_an_input_that_breaks_off(pool, server, tmp_path):
    def rows():
        yield from many
        wait_until(lambda: server.requests)
        raise OSError("the disk has gone")

    many, options = sentences(101), {"output": tmp_path / "out.jsonl", "model": NAME, "chat": True}
    with pytest.raises(OSError, match="the disk has gone"):
        pool.map("{prompt}", rows(), **options)
    server.latency_s = 0
    assert [row["text"] for row in pool.map("{prompt}", many, **options)] == many
    assert len(server.requests) == len(many)


def test_a_map_that_is_cancelled(pool, server, tmp_path):
    async def cancel_and_resume():
        async with AsyncClient(pool.address, "echo") as client:
            mapping = asyncio.create_task(client.map(judged, ROWS, output=tmp_path / "out.jsonl"))
            await asyncio.to_thread(wait_until, lambda: server.requests)
            mapping.cancel()
            with pytest.raises(asyncio.CancelledError):
                await mapping
            server.latency_s = 0
            return await client.map(judged, ROWS, output=tmp_path / "out.jsonl")

    assert [row["text"] for row in asyncio.run(cancel_and_resume())] == ROWS
    assert len(server.requests) == len(ROWS)


@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, 143)], ids=["INT", "TERM"])
def test_a_command_on_a_shared_pool(pool, server, shell, number, status):
    write_rows(shell.folder / "in.jsonl", ROWS)
    command = ["run", "in.jsonl", "-o", "out.jsonl", "--broker", pool.address, "--model", NAME, "--chat"]
    running = shell.start(*command)
    wait_until(lambda: server.requests)
    assert running.stop(number) == status
    server.latency_s = 0
    shell.call(*command)
    assert [row["text"] for row in read_rows(shell.folder / "out.jsonl")] == ROWS
    assert len(server.requests) == len(ROWS)
