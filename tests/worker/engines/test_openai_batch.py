"""OpenAI batch files on real vLLM, beside `vllm run-batch`."""

import pytest

from tests.support import EXACT_FLAGS, MODEL, read_rows, write_rows
from tests.worker.engines.reference import run_batch

pytestmark = [pytest.mark.vllm, pytest.mark.slow, pytest.mark.timeout(900)]

IDS_AND_TIMES = ("id", "request_id", "created", "system_fingerprint")  # the last is a hash of the engine's settings
GREEDY = {"temperature": 0, "max_tokens": 8}
ASK = {"messages": [{"role": "user", "content": "Name a colour."}]}
PAIRS = {"query": "Where is Paris?", "documents": ["Paris is in France.", "Cats purr."]}
CLEAN = {
    MODEL: [
        ("/v1/chat/completions", ASK | GREEDY),
        ("/v1/chat/completions", ASK | {"seed": 1, "n": 2, "max_tokens": 8}),
    ],
    "sentence-transformers/all-MiniLM-L6-v2": [("/v1/embeddings", {"input": "Cats purr."})],
    "cross-encoder/ms-marco-MiniLM-L6-v2": [
        ("/v1/rerank", PAIRS),
        ("/v1/score", {"queries": PAIRS["query"], "documents": PAIRS["documents"]}),
    ],
}


def lines(requests, model):
    return [
        {"custom_id": f"r{n}", "method": "POST", "url": url, "body": {"model": model, **body}}
        for n, (url, body) in enumerate(requests)
    ]


def without_ids_and_times(value):
    if isinstance(value, dict):
        return {k: without_ids_and_times(v) for k, v in value.items() if k not in IDS_AND_TIMES}
    if isinstance(value, list):
        return [without_ids_and_times(item) for item in value]
    return pytest.approx(value, abs=1e-4) if isinstance(value, float) else value


@pytest.mark.parametrize("model", CLEAN)
def test_a_clean_file_gives_the_lines_of_run_batch(shell, model):
    write_rows(shell.folder / "in.jsonl", lines(CLEAN[model], model))
    flags = ["-i", "in.jsonl", "--model", model, *(EXACT_FLAGS if model == MODEL else EXACT_FLAGS[:3])]
    theirs = run_batch(shell, *flags)
    shell.run("run", *flags, "-o", "ours.jsonl")
    ours = read_rows(shell.folder / "ours.jsonl")
    assert [line["response"]["status_code"] for line in theirs] == [200] * len(CLEAN[model])
    assert without_ids_and_times(ours) == without_ids_and_times(theirs)


def test_bad_lines_fail_alone_and_the_other_routes_work(shell):
    requests = [
        ("/v1/completions", {"prompt": "Red, green,", **GREEDY}),
        ("/v1/responses", {"input": "Name a colour.", "max_output_tokens": 8}),
        ("/v1/chat/completions", {"messages": "not a list"}),
        ("/v1/completions", {"prompt": "x " * 2000}),
        ("/v1/completions", {"prompt": [-1]}),
        ("/v1/completions", {"prompt": "a", "stream": True}),
        ("/v1/embeddings", {"input": "a"}),
        ("/sleep", {}),
    ]
    rows = lines(requests, "gpt-4o")
    write_rows(shell.folder / "in.jsonl", [*rows, rows[0], None])
    done = shell.run("run", "in.jsonl", "--model", MODEL, *EXACT_FLAGS, status=3)
    out = read_rows(done.stdout)
    assert [line["custom_id"] for line in out] == [*(row["custom_id"] for row in rows), "r0", None]
    assert [line["response"] and line["response"]["status_code"] for line in out] == [
        *(200, 200, 400, 400),
        *(None, None, None, None, 200, None),
    ]
    assert all(line["error"]["message"].startswith("line ") for line in out if not line["response"])
    assert " 0 cut off" not in done.stderr
    assert out[0]["response"]["body"]["model"] == MODEL
    assert done.stderr.count("gpt-4o") == 1 and "r0" in done.stderr and "Restarting" not in done.stderr


def test_a_reasoning_parser_alone_many_stops_and_vllms_own_api_key(shell):
    shell.env["VLLM_API_KEY"] = "for another server"
    chat = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 30, "stop": list("12345")}
    chat["structured_outputs"] = {"choice": ["<think>Hm.</think>Hello"]}
    write_rows(shell.folder / "in.jsonl", lines([("/v1/chat/completions", chat)], MODEL))
    parser = ("--reasoning-parser", "olmo3", "--structured-outputs-config.enable_in_reasoning=true")
    [line] = read_rows(shell.run("run", "in.jsonl", "--model", MODEL, *EXACT_FLAGS, *parser).stdout)
    message = line["response"]["body"]["choices"][0]["message"]
    assert (message["reasoning"], message["content"]) == ("Hm.", "Hello")
    assert list(shell.temporary.glob("vllm*")) == []
