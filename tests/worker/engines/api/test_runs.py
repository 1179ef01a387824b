"""`run --base-url`, and a judge beside a model of the pool's own."""

import signal

import pytest

from promptmill import Pool, PoolError
from promptmill.worker.engines.api.address import ApiServer
from promptmill.worker.engines.api.engine import ApiEngine
from tests.gateway.rig import line
from tests.gateway.rig import said as said_in_line
from tests.support import SIM, read_rows, sentences, wait_until, write_rows
from tests.worker.engines.api.mock_server import HANG_UP, KEY, NAME, NO_QUOTA, Limit, MockServer, error, said

ROWS = sentences(60)


def run(shell, server, *words, status=0):
    if not (shell.folder / "in.jsonl").exists():
        write_rows(shell.folder / "in.jsonl", ROWS)
    command = ["run", "in.jsonl", "-o", "out.jsonl", "--model", NAME, "--base-url", server.url, "--chat"]
    return shell.run(*command, *words, status=status)


def answers(shell):
    return [row["text"] for row in read_rows(shell.folder / "out.jsonl")]


def after(count, server, trouble):
    server.trouble = lambda request: trouble() if len(server.answered) >= count else None


@pytest.mark.parametrize(
    ("reply", "cause"),
    [
        (NO_QUOTA, "the quota is used up (status 429: There is no credit left.)"),
        pytest.param(error(401, f"Incorrect API key provided: {KEY}."), "refuses the key", marks=pytest.mark.slow),
        pytest.param(error(404, "It was retired.", code="model_not_found"), "does not serve", marks=pytest.mark.slow),
    ],
    ids=["quota", "key", "model"],
)
def test_a_run_that_is_shut_out_stops_with_the_cause_and_no_row_is_paid_for_twice(shell, server, reply, cause):
    server.latency_s = 0.3  # So some answers are still under way when the refusal comes.
    after(20, server, lambda: reply)
    stopped = run(shell, server, status=1)
    assert cause in stopped.stderr and "Restarting" not in stopped.stderr
    server.trouble, server.latency_s = lambda request: None, 0
    finished = run(shell, server)
    assert answers(shell) == ROWS and len(server.answered) == len(ROWS)
    stored = [path.read_bytes() for path in shell.folder.rglob("*") if path.is_file()]
    assert not any(KEY.encode() in each for each in [*stored, stopped.stderr.encode(), finished.stderr.encode()])


def test_ctrl_c_keeps_the_answers_under_way_so_that_none_is_paid_for_twice(shell, server):
    write_rows(shell.folder / "in.jsonl", ROWS)
    server.latency_s = 2
    running = shell.start("run", "in.jsonl", "-o", "out.jsonl", "--model", NAME, "--base-url", server.url, "--chat")
    wait_until(lambda: server.answered)
    running.stop(signal.SIGINT)
    assert running.process.returncode == 130
    server.latency_s = 0
    run(shell, server)
    assert answers(shell) == ROWS and len(server.answered) == len(ROWS)


def test_a_run_whose_rows_all_fail_says_why(shell, server):
    write_rows(shell.folder / "in.jsonl", ROWS)
    said = shell.run("run", "in.jsonl", "--model", NAME, "--base-url", server.url, status=3).stderr
    assert "A typical failure: line " in said and "or else send a chat (--chat)" in said


def test_tune_refuses_an_api_before_it_pays_for_anything(shell, server):
    write_rows(shell.folder / "in.jsonl", ROWS)
    refused = shell.run("tune", "in.jsonl", "--model", NAME, "--base-url", server.url, status=2)
    assert "an API has none" in refused.stderr and not server.requests


@pytest.mark.slow
def test_a_rate_limit_fails_no_row(shell):
    with MockServer({"requests": Limit(2400, burst_s=0.5)}, states_limits=False, latency_s=0.01) as server:
        run(shell, server)
    assert answers(shell) == ROWS
    assert {(row["prompt_tokens"], row["output_tokens"]) for row in read_rows(shell.folder / "out.jsonl")} == {(5, 5)}


@pytest.mark.slow
def test_the_given_limits_hold(shell, server):
    write_rows(shell.folder / "in.jsonl", ROWS[:11])
    for flag, limit in (("--requests-per-minute", 600), ("--tokens-per-minute", 6000)):
        server.answered.clear()
        run(shell, server, flag, limit, "--restart")
        assert server.answered[-1][0] - server.answered[0][0] > 0.5


@pytest.mark.slow
def test_answers_are_reused_until_the_name_leads_to_another_model_or_server(shell, server):
    run(shell, server, "--cache", "cache")
    run(shell, server, "--cache", "cache", "-o", "again.jsonl")
    assert len(server.answered) == len(ROWS)
    with MockServer() as other:
        run(shell, other, "--cache", "cache", "-o", "other.jsonl")
        assert len(other.answered) == len(ROWS)
    server.version = f"{NAME}-2026-01-01"
    run(shell, server, "--cache", "cache", "-o", "newer.jsonl")
    assert len(server.answered) == 2 * len(ROWS)


@pytest.mark.slow
def test_a_folder_that_another_model_began_names_both_ways_on(shell, server):
    run(shell, server, "-o", "out/")
    server.version = f"{NAME}-2026-01-01"
    said = run(shell, server, "-o", "out/", status=2).stderr
    assert "begun with another model" in said and "--update" in said and "--allow-mixed" in said


@pytest.mark.slow
def test_a_run_stops_when_the_model_changes_under_it_and_does_not_go_on_with_the_new_one(shell, server):
    after(20, server, lambda: setattr(server, "version", f"{NAME}-2026-01-01"))
    assert f"with {NAME}-2026-01-01, and no longer {NAME}-2025-01-01" in run(shell, server, status=1).stderr
    assert "begun with another model" in run(shell, server, status=2).stderr
    assert not (shell.folder / "out.jsonl").exists()


@pytest.mark.slow
def test_a_vllm_server_that_comes_back_with_other_weights_under_the_same_name_is_noticed(server):
    def restart(request):
        server.trouble, server.card["root"] = lambda request: None, "/step-200"
        return HANG_UP

    server.card |= {"owned_by": "vllm", "root": "/step-100"}
    with Pool(NAME, base_url=server.url, api_key=KEY) as pool:
        server.trouble = restart
        with pytest.raises(PoolError, match="with /step-200, and no longer /step-100"):
            pool.chat([{"role": "user", "content": "a"}])


@pytest.mark.slow
def test_raw_text_with_no_limit_runs_on_a_vllm_server_that_does_not_lower_limits(server):
    server.card |= {"owned_by": "vllm", "max_model_len": 100}
    too_long = error(400, "This model's maximum context length is 100 tokens. However, you requested 101 tokens.")
    server.trouble = lambda request: too_long if request["max_tokens"] == 100 else None
    with Pool(NAME, base_url=server.url, api_key=KEY) as pool:
        assert pool.generate(["a"])[0].text == "a"
    assert [request["max_tokens"] for request in server.requests] == [100, None]


@pytest.mark.slow
def test_a_function_gets_a_hosted_judge_from_the_command_line(shell, server):
    (shell.folder / "grade.py").write_text(
        "async def grade(llm, row):\n"
        "    answer = await llm.generate(row['text'])\n"
        f"    return {{'verdict': (await llm.chat('Good: ' + answer.text, model='{NAME}')).text}}\n"
    )
    write_rows(shell.folder / "in.jsonl", [{"text": "a b"}])
    judge = f"{NAME} --base-url {server.url}"
    for _ in range(2):
        shell.run("run", "in.jsonl", "-o", "out.jsonl", *SIM, "--fn", "grade.py:grade", "--add-model", judge)
        assert [row["verdict"] for row in read_rows(shell.folder / "out.jsonl")] == ["Good: a b"]
        assert len(server.answered) == 1


@pytest.mark.slow
def test_batch_lines_go_as_they_are(shell, server):
    write_rows(shell.folder / "in.jsonl", [line("a", "a b c", max_tokens=2, logprobs=True), line("b", top_k=3)])
    shell.run("run", "in.jsonl", "-o", "out.jsonl", "--model", NAME, "--base-url", server.url, status=3)
    good, bad = read_rows(shell.folder / "out.jsonl")
    assert said_in_line(good) == "a b" and server.requests[0]["logprobs"]
    assert bad["response"]["status_code"] == 400 and "top_k" in bad["response"]["body"]["error"]["message"]


@pytest.mark.slow
def test_a_reply_to_a_batch_line_in_another_form_than_openais_ends_no_worker(shell, server):
    choices = [{"message": {"content": "b"}, "finish_reason": "stop"}]
    replies = {
        "a list": (400, [{"error": {"code": 400, "message": "Unknown name."}}], {}),
        "no counts": (200, {"choices": choices, "usage": {"prompt_tokens": None, "completion_tokens": 1.0}}, {}),
    }
    server.trouble = lambda request: replies.get(said(request))
    write_rows(shell.folder / "in.jsonl", [line(text, text) for text in replies])
    done = shell.run("run", "in.jsonl", "-o", "out.jsonl", "--model", NAME, "--base-url", server.url, status=3)
    responses = [row["response"] for row in read_rows(shell.folder / "out.jsonl")]
    assert [(each["status_code"], each["body"], {}) for each in responses] == list(replies.values())
    assert len(server.requests) == 2 and "Restarting" not in done.stderr


@pytest.mark.parametrize(
    ("name", "path", "key", "cause"),
    [
        (NAME, "/v1", "sk-a-wrong-key", r"refuses the key.*Incorrect API key provided: Bearer \[the key\]"),
        (NAME, "/v1", None, r"needs a key, which comes from \$OPENAI_API_KEY"),
        ("jugde", "/v1", KEY, "The model `jugde` does not exist"),
        (NAME, "", KEY, "that the URL ends as in /v1"),
    ],
)
def test_a_start_that_cannot_work_names_the_cause(server, name, path, key, cause):
    with pytest.raises(PoolError, match=cause):
        ApiEngine(name, ApiServer(server.url.removesuffix("/v1") + path, key)).load()


@pytest.mark.slow
def test_a_server_that_is_not_there_is_named():
    with MockServer() as server:
        pass
    with pytest.raises(PoolError, match=f"{server.url} cannot be reached"):
        ApiEngine(NAME, ApiServer(server.url, KEY)).load()


@pytest.mark.slow
def test_a_server_that_takes_no_seed_gets_none_of_ours(server):
    server.trouble = lambda request: error(400, 'Unknown name "seed".') if "seed" in request else None
    with Pool(NAME, base_url=server.url, api_key=KEY, seed=1) as pool:
        assert pool.chat([{"role": "user", "content": "a"}])[0].text == "a"


def test_a_key_on_the_command_line_is_refused_and_not_repeated(shell, server):
    refusal = shell.call(
        "run", "--prompt", "a", "--model", NAME, "--base-url", server.url, f"--api-key={KEY}", status=2
    )
    assert "$OPENAI_API_KEY" in refusal.stderr and KEY not in refusal.stderr


@pytest.mark.slow
def test_raising_n_asks_only_for_the_new_samples(shell, server):
    write_rows(shell.folder / "in.jsonl", ["a b c"])
    run(shell, server, "-n", 2, "--max-tokens", 2)
    assert " 6 tokens in " in run(shell, server, "-n", 5, "--max-tokens", 2, "--update").stderr
    [row] = read_rows(shell.folder / "out.jsonl")
    assert [(sample["text"], sample["output_tokens"]) for sample in row["completions"]] == [("a b", 2)] * 5
    assert "cannot be continued" in run(shell, server, "-n", 5, "--max-tokens", 3, "--update").stderr
    assert [request["n"] for request in server.requests] == [2, 3, 5]
