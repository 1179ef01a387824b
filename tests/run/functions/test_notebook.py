"""In a real Jupyter kernel, whose own event loop is running."""

import sys

import pytest
from jupyter_client.manager import start_new_kernel

from tests.support import wait_until

CELL = """
from promptmill import Client

def size(text):
    return len(text)

async def two_calls(llm, row):
    answered.append(await llm.chat(row["prompt"]))
    if len(answered) == 30:
        print("all are answered", flush=True)
    await llm.chat("a", ignore_eos=True, max_tokens=most)
    return await llm.step(size, row["prompt"])

answered = []
Client(address).map(two_calls, [f"row {n}" for n in range(30)], output=output)
"""


@pytest.fixture
def kernel(tmp_path, monkeypatch):
    for name in ("JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR", "IPYTHONDIR"):
        monkeypatch.setenv(name, str(tmp_path))
    monkeypatch.setenv("PATH", sys.executable.rpartition("/")[0], prepend=":")
    manager, client = start_new_kernel()
    yield manager, client
    client.stop_channels()
    manager.shutdown_kernel(now=True)


def test_a_cell_shows_a_bar_and_keeps_its_calls_when_it_is_interrupted(kernel, pool, tmp_path):
    def run(code, on_message=lambda message: None):
        messages = []
        client.execute_interactive(code, output_hook=lambda m: (messages.append(m), on_message(m)), timeout=60)
        return {message["msg_type"]: message["content"] for message in messages}

    def interrupt_once_all_are_answered_under_a_bar(message):
        # Any sooner, and some answers may be kept that their rows have not seen, so their number would be unknown.
        awaited = {text for text in unseen if text in message["content"].get("text", "")}
        if awaited and awaited == unseen:
            wait_until(lambda: pool.status()["workers"][0]["requests"])
            manager.interrupt_kernel()
        unseen.difference_update(awaited)

    (manager, client), unseen = kernel, {"0/30", "all are answered"}
    run(f"address, output, most = {pool.address!r}, {str(tmp_path / 'out.jsonl')!r}, 19_000")
    shown = run(CELL, interrupt_once_all_are_answered_under_a_bar)
    assert shown["error"]["ename"] == "KeyboardInterrupt"
    result = run(f"most = 1\n{CELL}")["execute_result"]["data"]["text/plain"]
    assert result.startswith("MapResult(30 rows, 0 failed, 0 dropped, 30 answers reused)")
