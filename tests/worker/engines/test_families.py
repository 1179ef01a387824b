"""For each family of models, the rows of `promptmill run` equal the answers of vLLM's own server code."""

import json

import pytest

from tests.support import EXACT_FLAGS, read_rows, write_rows
from tests.worker.engines import tiny_models
from tests.worker.engines.images import data_url
from tests.worker.engines.reference import run_batch

pytestmark = [pytest.mark.vllm, pytest.mark.slow, pytest.mark.timeout(900)]

GREEDY = {"temperature": 0, "max_tokens": 12}
ANSWERS = [{"wet": True}, {"wet": False}]
JSON = {"temperature": 0, "max_tokens": 60, "structured_outputs": {"json": {"enum": ANSWERS}}}
LONG = " ".join(f"Wave {number} is wet." for number in range(tiny_models.WINDOW))
TOOLS = [{"type": "function", "function": {"name": "forecast", "description": "The weather.", "strict": True}}]


def chat(content, params, **more):
    return {"messages": [{"role": "user", "content": content}], "sampling_params": params, **more}


def ordinary_chats():
    seeded = {"temperature": 1.0, "seed": 7, "max_tokens": 12}
    return [chat("Is the sea wet?", GREEDY), chat(LONG, GREEDY), chat(f"{LONG} Why?", seeded), chat("Is it?", JSON)]


def steered(model, biases):
    """Random weights never end their reasoning. So a favoured word repeats until its penalty lets the next one win."""
    from transformers import AutoTokenizer

    tokenizer, by_id = AutoTokenizer.from_pretrained(model), {}
    for text, bias in biases.items():
        [token_id] = tokenizer.encode(text, add_special_tokens=False)
        by_id[token_id] = bias
    return JSON | {"logit_bias": by_id, "frequency_penalty": 2}


def rows_equal_to_the_servers(shell, model, chats, *flags):
    """Run the chats both ways, compare them, and return our rows."""
    lines = []
    for number, row in enumerate(chats):
        body = {"model": model, **row, **row["sampling_params"]}
        del body["sampling_params"]
        lines.append({"custom_id": str(number), "method": "POST", "url": "/v1/chat/completions", "body": body})
    write_rows(shell.folder / "batch.jsonl", lines)
    write_rows(shell.folder / "in.jsonl", chats)
    flags = ["--model", model, *EXACT_FLAGS, *flags]
    auto_tools = ["--enable-auto-tool-choice"] if "--tool-call-parser" in flags else []
    theirs = run_batch(shell, "-i", "batch.jsonl", *flags, *auto_tools)
    assert [line["error"] for line in theirs] == [None] * len(chats)
    ours = read_rows(shell.run("run", "in.jsonl", *flags).stdout)
    for row, line in zip(ours, theirs, strict=True):
        usage, [choice] = line["response"]["body"]["usage"], line["response"]["body"]["choices"]
        message = choice["message"]
        assert (row["text"], row.get("reasoning")) == (message["content"], message["reasoning"])
        assert functions(row) == functions(message)
        assert (row["prompt_tokens"], row["output_tokens"]) == (usage["prompt_tokens"], usage["completion_tokens"])
        assert row["finish_reason"] == choice["finish_reason"].replace("tool_calls", "stop")
    return ours


def functions(message):
    return [call["function"] for call in message.get("tool_calls") or ()]


@pytest.mark.parametrize("make", [tiny_models.mixture_of_experts, tiny_models.sliding_window])
def test_a_text_model(shell, make):
    *free, constrained = rows_equal_to_the_servers(shell, make(shell.folder / "model"), ordinary_chats())
    assert len({row["text"] for row in free}) == len(free)
    assert free[1]["prompt_tokens"] > 4 * tiny_models.WINDOW
    assert constrained["parsed"] in ANSWERS


def test_a_thinking_model_follows_a_schema_after_its_reasoning(shell):
    model = tiny_models.thinking(shell.folder / "model")
    params = steered(model, {" so": 100, "</think>": 90})
    chats = [chat("Is it?", params, chat_template_kwargs={"thinking": thinks}) for thinks in (True, False)]
    thought, direct, *_ = rows_equal_to_the_servers(
        shell, model, chats + ordinary_chats(), "--reasoning-parser", "deepseek_v3"
    )
    assert thought["reasoning"].startswith(" so so") and direct["reasoning"] is None
    assert thought["parsed"] in ANSWERS and direct["parsed"] in ANSWERS


def test_gpt_oss_follows_a_schema_in_its_final_channel_or_calls_a_tool(shell):
    shell.env["VLLM_SYSTEM_START_DATE"] = tiny_models.HARMONY_DATE
    model = tiny_models.gpt_oss(shell.folder / "model")
    marks = {"<|end|>": 90} | dict.fromkeys(["<|channel|>", "<|message|>", "<|start|>", "<|constrain|>"], 50)
    # vLLM's grammar also allows headers and ends that the real model never writes, and that its parser cannot read.
    as_trained = marks | {" ": 40, "}": 40}
    chats = [
        chat("Is the sea wet?", steered(model, as_trained | {"analysis": 40, " so": 100})),
        chat("Is the sea wet?", steered(model, as_trained | {"final": 40})),
        chat("Rain in Oslo?", steered(model, marks | {" to": 60, "{}": 40, "<|call|>": 95}), tools=TOOLS),
    ]
    thought, direct, call = rows_equal_to_the_servers(shell, model, chats, "--tool-call-parser", "openai")
    assert thought["reasoning"].startswith(" so so") and direct["reasoning"] is None
    assert thought["parsed"] in ANSWERS and direct["parsed"] in ANSWERS
    assert functions(call) == [{"name": "forecast", "arguments": "{}"}]


def test_a_vision_model(shell):
    def about(colour):
        image = {"type": "image_url", "image_url": {"url": data_url(colour)}}
        return chat([image, {"type": "text", "text": "What colour is this?"}], GREEDY)

    processor = json.dumps({"size": {"longest_edge": 512}, "do_image_splitting": False})
    flags = ["--mm-processor-kwargs", processor, "--limit-mm-per-prompt.image=1", "--max-num-batched-tokens=128"]
    chats = [about("red"), about("blue"), about("red"), chat("Is the sea wet?", GREEDY)]
    red, blue, *_ = rows_equal_to_the_servers(shell, tiny_models.VISION_MODEL, chats, *flags, "--max-num-seqs=2")
    assert "red" in red["text"].lower() and "blue" in blue["text"].lower()
