"""docs/recipes.md, as it is printed but for the model.

The simulated engine follows no schema and calls no tool, so such a recipe gets a server that says what the test wants.
The slow tests give it real vLLM.
"""

import json
import re

import pandas
import pyarrow.parquet
import pytest

from tests.gateway.rig import line, said
from tests.manual.pages import examples, runs
from tests.manual.scripted import scripted_server
from tests.support import EXACT, MODEL, ROOT, read_rows, write_rows
from tests.worker.engines import tiny_models
from tests.worker.engines.api.mock_server import KEY, NAME
from tests.worker.engines.test_thinking import PUPPET

CHAT_MODEL = '"Qwen/Qwen2.5-7B-Instruct"'
SMALL_ENGINE = f"**{EXACT | {'kv_cache_memory_bytes': 2**28}}"


@pytest.fixture
def shell(shell):
    """Even if a recipe lost its line that turns tracing off, nothing would be sent to OpenAI."""
    shell.env |= {"OPENAI_API_KEY": KEY, "OPENAI_AGENTS_DISABLE_TRACING": "1"}
    return shell


def on_server(program, server):
    [pool] = re.findall(r"Pool\(.*\)", program.code)
    return program.replace(pool, f"Pool({NAME!r}, base_url={server.url!r})")


def on_vllm(program):
    return program.replace(CHAT_MODEL, f"{MODEL!r}, {SMALL_ENGINE}")


def real_vllm(test):
    return pytest.mark.vllm(pytest.mark.slow(pytest.mark.timeout(600)(test)))


def fields_asked_for(request):
    return list(request["response_format"]["json_schema"]["schema"]["properties"])


def review_columns(shell):
    table = pyarrow.parquet.read_table(shell.folder / "reviews.parquet")
    assert table["error"].to_pylist() == [None]
    columns = table.select(["mood", "stars", "would_buy_again"])
    assert [str(kind) for kind in columns.schema.types] == ["string", "int64", "bool"]
    return columns.to_pylist()


def test_each_program_is_also_in_the_folder_of_examples():
    files = {path.read_text().partition('"""\n\n')[2] for path in (ROOT / "examples").glob("*.py")}
    programs = [each for each in examples() if (each.page, each.language) == ("recipes.md", "python")]
    assert programs and [each.section for each in programs if each.code not in files] == []


@runs("recipes.md#rewrite-a-corpus", "command")
def test_a_task_rewrites_its_share_of_the_corpus(shell, command):
    (shell.folder / "corpus").mkdir()
    for number in range(16):
        write_rows(shell.folder / f"corpus/{number}.jsonl", [{"id": f"d{number}", "text": "a b", "url": "c"}])
    command.simulated().run(shell)
    one, _other = (shell.folder / "rewritten").glob("*.jsonl")
    [row] = read_rows(one)
    assert (row["id"], row["text"], "url" in row) == (f"d{one.stem}", "Rewrite this for a textbook: a b", False)


@runs("recipes.md#embed-a-corpus", "command")
def test_a_corpus_is_embedded(shell, command):
    (shell.folder / "corpus").mkdir()
    for name in ("a", "b"):
        pandas.DataFrame({"id": [name], "text": ["some words"]}).to_parquet(shell.folder / f"corpus/{name}.parquet")
    command.simulated().run(shell)
    [row] = pandas.read_parquet(shell.folder / "vectors/b.parquet").to_dict("records")
    assert (row["id"], str(row["embedding"].dtype), "text" in row) == ("b", "float32", False)


@runs("recipes.md#extract-to-a-typed-table", "program")
def test_each_field_becomes_a_typed_column(shell, program):
    review = {"mood": "displeased", "stars": 1, "would_buy_again": False}
    with scripted_server(lambda request: [{"content": json.dumps(review)}]) as server:
        on_server(program, server).run(shell)
    assert review_columns(shell) == [review]
    assert fields_asked_for(*server.requests) == list(review)


@real_vllm
@runs("recipes.md#extract-to-a-typed-table", "program")
def test_real_vllm_fills_the_typed_columns(shell, program):
    on_vllm(program).run(shell)
    [row] = review_columns(shell)
    assert row["mood"] in ("pleased", "displeased") and row["stars"] in range(1, 6)


@runs("recipes.md#verified-reasoning-data", "program")
def test_only_whole_samples_with_the_right_answer_are_kept(shell, program):
    right = {"reasoning": "Two quarters and one.", "content": r"\boxed{0.75}"}
    wrong = {"reasoning": r"Is it \boxed{3/4}? No.", "content": r"\boxed{1/3}"}
    cut = {"reasoning": "Hm.", "content": r"\boxed{3/4}, or", "finish_reason": "length"}
    only_thoughts = {"reasoning": r"\boxed{3/4}", "content": None}
    with scripted_server(lambda request: [wrong, right, cut, only_thoughts]) as server:
        on_server(program, server).run(shell)
    [row] = read_rows(shell.folder / "verified.jsonl")
    assert (row["reasoning"], row["answer"], row["error"]) == (*right.values(), None)


@real_vllm
@runs("recipes.md#verified-reasoning-data", "program")
def test_real_vllms_reasoning_is_kept_apart_from_its_answer(shell, program):
    """The weights are random, and a processor of logits makes them say the answer."""
    from transformers import AutoTokenizer

    model = tiny_models.thinking(shell.folder / "model")
    (shell.folder / "puppet.py").write_text(PUPPET)
    words = AutoTokenizer.from_pretrained(model).encode(r"<think>Hm.</think>\boxed{0.75}<|im_end|>")
    script = {"script": " ".join(map(str, words))}
    program = program.replace('"Qwen/Qwen3-8B"', f"'./model', logits_processors=['puppet:Puppet'], {SMALL_ENGINE}")
    program = program.replace("max_tokens=16_000", f"max_tokens=16_000, extra_args={script}")
    shell.env["PYTHONPATH"] = f"{shell.folder}:{shell.env.get('PYTHONPATH', '')}"
    program.run(shell)
    rows = read_rows(shell.folder / "verified.jsonl")
    assert [(row["reasoning"], row["answer"]) for row in rows] == [("Hm.", r"\boxed{0.75}")] * 4


@pytest.mark.slow
@runs("recipes.md#verified-reasoning-data", "program")
def test_raising_n_makes_only_the_new_samples(shell, program):
    with scripted_server(lambda request: [{"reasoning": "Hm.", "content": r"\boxed{0.75}"}] * request["n"]) as server:
        for n in (4, 6):
            on_server(program.replace("n=4", f"n={n}"), server).run(shell)
    assert [request["n"] for request in server.requests] == [4, 2]
    assert [row["reasoning"] for row in read_rows(shell.folder / "verified.jsonl")] == ["Hm."] * 6


@runs("recipes.md#best-of-n", "program")
def test_the_best_sample_is_kept_and_a_new_rubric_asks_only_for_verdicts(shell, program):
    def say(request):
        if "response_format" not in request:
            return [{"content": f"worth {score}"} for score in (2, 5, 1, 3)]
        return [{"content": json.dumps({"score": int(request["messages"][-1]["content"][-1])})}]

    with scripted_server(say) as server:
        on_server(program, server).run(shell)
        server.requests.clear()
        on_server(program.replace("correct and clear", "correct"), server).run(shell)
    assert [(row["answer"], row["score"]) for row in read_rows(shell.folder / "best.jsonl")] == [("worth 5", 5)] * 2
    assert list(map(fields_asked_for, server.requests)) == [["score"]] * 8


@real_vllm
@runs("recipes.md#best-of-n", "program")
def test_real_vllm_scores_its_own_samples(shell, program):
    on_vllm(program).replace("max_tokens=1000", "max_tokens=40, seed=1").run(shell)
    assert [row["score"] in range(1, 6) for row in read_rows(shell.folder / "best.jsonl")] == [True] * 2


@runs("recipes.md#a-hosted-judge", "program")
def test_a_hosted_judge_is_paid_once(shell, program):
    with scripted_server(lambda request: [{"content": '{"reason": "It only asks.", "is_correct": false}'}]) as server:
        program = program.simulated().replace("https://api.openai.com/v1", server.url).replace("gpt-5-mini", NAME)
        for _ in range(2):
            program.run(shell)
            [row] = read_rows(shell.folder / "graded.jsonl")
            assert (row["answer"], row["reason"], row["is_correct"]) == ("Why is the sky blue?", "It only asks.", False)
    assert list(map(fields_asked_for, server.requests)) == [["reason", "is_correct"]]


@runs("recipes.md#an-agent", "program")
def test_an_agents_conversation_is_saved_with_its_call_of_a_tool(shell, program):
    def say(request):
        if (last := request["messages"][-1])["role"] == "tool":
            return [{"content": f"We have {last['content']}."}]
        function = {"name": request["tools"][0]["function"]["name"], "arguments": '{"item": "apples"}'}
        return [{"content": None, "tool_calls": [{"id": "call_1", "type": "function", "function": function}]}]

    with scripted_server(say) as server:
        on_server(program, server).run(shell)
    [row] = read_rows(shell.folder / "shop.jsonl")
    _question, call, result, _answer = row["turns"]
    assert (call["name"], result["output"], row["answer"]) == ("stock_of", "12", "We have 12.")


@real_vllm
@runs("recipes.md#an-agent", "program")
def test_an_agent_answers_on_real_vllm(shell, program):
    on_vllm(program).replace("max_tokens=1000", "max_tokens=100, temperature=0").run(shell)
    [row] = read_rows(shell.folder / "shop.jsonl")
    assert row["error"] is None and row["answer"] == row["turns"][-1]["content"][0]["text"] != ""


@runs("recipes.md#rl-rollouts-with-new-weights", "program")
def test_rollouts_name_their_weights(shell, program):
    printed = program.simulated().run(shell, shell.folder, shell.folder)
    assert printed.splitlines() == [f"step-{step} {[0.0] * 4}" for step in (1, 1, 2, 2)]


@real_vllm
@runs("recipes.md#rl-rollouts-with-new-weights", "program")
def test_real_vllms_rollouts_name_their_weights_and_have_logprobs(shell, program):
    printed = program.replace('"Qwen/Qwen3-8B"', f"{MODEL!r}, {SMALL_ENGINE}").run(shell, MODEL)
    rollouts = [each.split(" ", 1) for each in printed.splitlines()]
    assert [(version, max(json.loads(logprobs)) < 0) for version, logprobs in rollouts] == [("step-1", True)] * 2


@runs("recipes.md#move-an-openai-batch-job-here", "command")
def test_a_batch_file_gives_openais_lines(shell, command):
    write_rows(shell.folder / "batch.jsonl", [line("first", "a b")])
    command.simulated().run(shell)
    [row] = read_rows(shell.folder / "results.jsonl")
    assert (row["custom_id"], said(row)) == ("first", "a b")


def test_a_readable_run_shows_no_json_even_in_a_pipe(shell):
    done = shell.run("run", "--prompt", "a b", "--model", "echo", "--engine", "sim", "--readable")
    assert done.stdout == "[0]\nprompt: a b\noutput: a b\n\n"
    assert "1 of 1 rows, and 2 tokens." in done.stderr
    assert '{"type"' not in done.stderr
