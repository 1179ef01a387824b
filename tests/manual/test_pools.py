"""The examples that start a pool, or use one over HTTP."""

import json
import re
import shutil
import socket
import subprocess

import pytest

from promptmill import Client
from tests.gateway.rig import Api, ask, said, serve
from tests.manual.pages import all_blocks, runs
from tests.manual.rig import add_inputs, answers, commands
from tests.support import Shell, read_rows, ready_workers, texts, wait_until

GATEWAY = "http://127.0.0.1:8000"


@pytest.fixture
def shell(shell):
    add_inputs(shell.folder)
    shell.env["PROMPTMILL_BROKER"] = "file:address"
    return shell


@pytest.fixture(scope="module")
def api(tmp_path_factory):
    """One gateway for the examples that take one for granted."""
    with Shell(tmp_path_factory.mktemp("pool")) as shell:
        add_inputs(shell.folder)
        yield serve(shell, "--step-ms", 1, "--allow-controls").wait_for_a_worker()


def curl(api, block):
    """The reply to each of the block's commands."""
    if not shutil.which("curl"):
        pytest.skip("needs curl")
    lines = block.replace(GATEWAY, api.url).commands
    return [json.loads(subprocess.check_output([*words, "--noproxy", "*", "--silent", "--fail"])) for words in lines]


@runs("pools.md#a-pool-that-keeps-running", "example")
def test_a_job_is_submitted_and_fetched(shell, example):
    serving, submit, results, status = commands(example)
    shell.start(*serving)
    wait_until((shell.folder / "address").exists)
    assert shell.run(*submit).stdout == "nightly\n"
    shell.run(*results)
    assert answers(shell) == ["a b"]
    assert re.search(r"nightly .* finished", shell.run(*status).stdout)


@runs("pools.md#several-machines", "example")
def test_a_run_uses_a_broker_and_a_worker_that_were_started_apart(shell, example):
    keys, broker, worker, run = commands(example)
    shell.call(*keys)
    shell.start(*broker)
    shell.start(*worker)
    shell.run(*run)
    assert answers(shell) == ["a b"]


@runs("security.md#a-pool-with-keys", "example")
def test_a_key_lets_its_owner_in_until_it_is_revoked(shell, example):
    keys, add, serving, worker, submit, revoke = commands(example)
    shell.call(*keys)
    assert re.search(r"alice +client +research", shell.call(*add).stdout)
    for name in ("worker.key", "alice.key"):
        shutil.copy(shell.folder / "keys" / name, shell.folder)
    shell.start(*worker)
    assert Api(shell, shell.start(*serving)).http.get("/v1/models").status_code == 401
    name = shell.run(*submit).stdout.strip()
    with Client(f"file:{shell.folder / 'address'}", key=shell.folder / "keys" / "admin.key") as admin:
        assert texts(admin.job(f"research/{name}").results()) == ["a b"]
        wait_until(lambda: len(ready_workers(admin)) == 2)
    assert "alice" not in shell.call(*revoke).stdout


@runs("hardware.md#a-model-on-several-nodes", "example")
def test_two_nodes_make_one_worker(shell, example):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1] - 1  # The simulated engine uses only the port after it.
    for words in commands(example):
        shell.start(*words, "--master-port", port)
    with Client(f"file:{shell.folder / 'address'}") as client:
        assert texts(client.generate("a b")) == ["a b"]
        assert len(ready_workers(client)) == 1


@runs("http.md#http-openais-api-metrics-and-the-dashboard", "example")
def test_each_way_to_start_a_gateway_answers_a_chat(shell, example):
    for words in commands(example):
        api = Api(shell, shell.start(*words)).wait_for_a_worker()
        reply = api.openai.chat.completions.create(**ask("a b", model=api.openai.models.list().data[0].id))
        assert reply.choices[0].message.content == "a b"


@runs("http.md#batches", "example")
def test_openais_client_runs_the_line_that_the_page_shows(shell, api, example):
    (line,) = (each for each in all_blocks() if (each.section, each.language) == (example.section, "json"))
    (shell.folder / "requests.jsonl").write_text(line.code)
    shell.python("-c", example.replace(GATEWAY, api.url).replace("sleep(5)", "sleep(0.05)").code)
    assert [said(row) for row in read_rows(shell.folder / "answers.jsonl")] == ["Hi"]


@runs("http.md#live-requests", "example")
def test_curl_gets_a_live_answer(api, example):
    (reply,) = curl(api, example)
    assert reply["choices"][0]["message"]["content"] == "Name a colour."


@runs("http.md#controls", "example")
def test_curl_replaces_the_weights(api, example):
    replies = curl(api, example.replace("/checkpoints", "checkpoints"))
    assert replies == [{"status": "paused"}, {"status": "reloaded", "version": "step-100"}, {"status": "resumed"}]
