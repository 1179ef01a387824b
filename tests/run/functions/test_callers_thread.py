"""A function runs on its caller's thread, and on one loop for each client."""

import asyncio
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from promptmill import Client
from tests.run.functions.rig import codes, column, echo, questions
from tests.support import wait_until, write_rows


async def on_the_main_thread(llm, row):
    return threading.current_thread() is threading.main_thread()


def test_it_runs_on_the_callers_thread_and_leaves_the_signals_as_they_were(pool):
    before = signal.getsignal(signal.SIGINT)
    assert column(pool.map(on_the_main_thread, ["a"]), "result") == [True]
    assert signal.getsignal(signal.SIGINT) is before


def test_a_stream_that_one_map_has_opened_serves_the_next_also_from_a_thread_that_runs_a_loop(pool):
    async def repeat(reader, writer):
        while line := await reader.readline():
            writer.write(line)

    async def ask(llm, row):
        if not streams:
            server = await asyncio.start_server(repeat, "127.0.0.1")
            streams.extend(await asyncio.open_connection(*server.sockets[0].getsockname()))
            loops.append(asyncio.get_running_loop())
        streams[1].write(row["prompt"].encode() + b"\n")
        return (await streams[0].readline()).decode().strip()

    async def in_a_notebook():
        return client.map(ask, ["c"])

    streams, loops = [], []
    with Client(pool.address) as client:
        results = [client.map(ask, ["a"]), client.map(ask, ["b"]), asyncio.run(in_a_notebook()), client.map(ask, ["d"])]
    assert [column(rows, "result") for rows in results] == [["a"], ["b"], ["c"], ["d"]]
    wait_until(loops[0].is_closed)


def test_maps_of_one_client_run_at_the_same_time_and_inside_each_other(pool):
    async def meet(llm, row):
        both.wait(30)
        return column(pool.map(echo, questions(1)), "answer")

    both = threading.Barrier(2)
    with ThreadPoolExecutor() as threads:
        results = list(threads.map(lambda text: pool.map(meet, [text]), "ab"))
    assert [column(rows, "result") for rows in results] == [[["question 0"]]] * 2


def test_an_exit_in_one_of_a_rows_tasks_fails_only_that_row(pool):
    async def leave(text):
        return text if text == "stay" else sys.exit(1)

    async def each_row(llm, row):
        return await asyncio.gather(leave(row["prompt"]))

    assert codes(pool.map(each_row, ["go", "stay"])) == ["function_error", None]


BLOCKS = """
import pathlib, time
async def each_row(llm, row):
    pathlib.Path("started").touch()
    time.sleep(3600)
"""


@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, 143)], ids=["INT", "TERM"])
def test_one_signal_ends_a_run_whose_rows_all_block(shell, pool, number, status):
    write_rows(shell.folder / "in.jsonl", questions(100))
    (shell.folder / "blocks.py").write_text(BLOCKS)
    running = shell.start("run", "in.jsonl", "-o", "out.jsonl", "--broker", pool.address, "--fn", "blocks.py:each_row")
    wait_until((shell.folder / "started").exists)
    assert running.stop(number) == status
    assert "the same command resumes" in running.stderr
    assert "Traceback" not in running.stderr
