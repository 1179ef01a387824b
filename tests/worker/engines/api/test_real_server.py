"""Against vLLM's own server, on loopback."""

import json
import socket
import subprocess
import sys

import openai
import pytest

from promptmill import Pool, SamplingParams
from tests.gateway.rig import line, said
from tests.support import EXACT_FLAGS, MODEL, Shell, descendants, read_rows, wait_until, write_rows
from tests.worker.engines.api.mock_server import KEY
from tests.worker.engines.reference import ENV

pytestmark = [pytest.mark.vllm, pytest.mark.slow, pytest.mark.timeout(900)]

# `vllm serve` itself does not start under the CPU build, whose distribution has another name.
_SERVE = """
from vllm.entrypoints.cli.serve import ServeSubcommand, make_arg_parser
from vllm.utils.argparse_utils import FlexibleArgumentParser
if __name__ == "__main__":
    ServeSubcommand.cmd(make_arg_parser(FlexibleArgumentParser()).parse_args())
"""
PROMPTS = ["The capital of France is", "One, two, three,"]
CHAT = [{"role": "user", "content": "Name a colour."}]
GREEDY = {"temperature": 0, "max_tokens": 8}


@pytest.fixture(scope="module")
def direct(tmp_path_factory):
    """OpenAI's client of the server."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with Shell(tmp_path_factory.mktemp("server")) as shell, (log := shell.folder / "log").open("w") as output:
        flags = [*EXACT_FLAGS, f"--kv-cache-memory-bytes={2**29}", "--host=127.0.0.1", f"--port={port}"]
        command, env = [sys.executable, "-c", _SERVE, "--model", MODEL, *flags], shell.env | ENV | {"VLLM_API_KEY": KEY}
        server = subprocess.Popen(command, env=env, stdout=output, stderr=output)
        try:
            wait_until(lambda: "startup complete" in log.read_text() or server.poll() is not None, 600)
            assert server.poll() is None, log.read_text()[-5000:]
            with openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key=KEY) as client:
                yield client
        finally:
            for process in [*(descendants(server.pid) if server.poll() is None else ()), server]:
                process.kill()
            server.wait()


def run(shell, direct, rows, *words, status=0):
    write_rows(shell.folder / "in.jsonl", rows)
    done = shell.run("run", "in.jsonl", "--model", MODEL, "--base-url", direct.base_url, *words, status=status)
    return done if status == 1 else read_rows(done.stdout)


def test_a_run_gives_the_servers_own_answers_and_a_row_that_is_too_long_fails_alone(shell, direct):
    *rows, long = run(shell, direct, [*PROMPTS, "word " * 2000], "--temperature", 0, "--max-tokens", 8, status=3)
    theirs = [direct.completions.create(model=MODEL, prompt=prompt, **GREEDY) for prompt in PROMPTS]
    assert [(row["text"], row["prompt_tokens"], row["output_tokens"]) for row in rows] == [
        (each.choices[0].text, each.usage.prompt_tokens, each.usage.completion_tokens) for each in theirs
    ]
    assert long["error"]["code"] == "context_length_exceeded"


def test_batch_lines(shell, direct):
    [row] = run(shell, direct, [line("a", CHAT[0]["content"], **GREEDY)])
    assert said(row) == direct.chat.completions.create(model=MODEL, messages=CHAT, **GREEDY).choices[0].message.content


def test_a_wrong_key_stops_the_run(shell, direct):
    shell.env["OPENAI_API_KEY"] = "sk-a-wrong-key"
    assert "refuses the key" in run(shell, direct, PROMPTS, status=1).stderr


def test_vllms_own_parameters_and_token_ids(direct):
    with Pool(MODEL, base_url=str(direct.base_url), api_key=KEY) as pool:
        assert pool.model_info()["max_model_len"] == 1024
        [greedy] = pool.chat(CHAT, SamplingParams(**GREEDY))
        [narrow] = pool.chat(CHAT, SamplingParams(top_k=1, max_tokens=8, n=2))
        assert [sample.token_ids for sample in narrow.outputs] == [greedy.outputs[0].token_ids] * 2 != [[], []]
        [chosen] = pool.chat(CHAT, {"structured_outputs": {"choice": ["red", "blue"]}})
        assert chosen.text in ("red", "blue")
        schema = {"type": "object", "properties": {"warm": {"type": "boolean"}}, "required": ["warm"]}
        [shaped] = pool.chat(
            CHAT, {"temperature": 0, "max_tokens": 60}, schema=schema | {"additionalProperties": False}
        )
        assert json.loads(shaped.text) == shaped.parsed and shaped.parsed.keys() == {"warm"}
        # With no limit, an answer runs to the end of the context, and not to that route's usual 16 tokens.
        [unlimited] = pool.generate([[5] * 1000], {"ignore_eos": True})
        assert len(unlimited.outputs[0].token_ids) == 24
        assert pool.embed(["a"])[0].error.code == "unsupported"
