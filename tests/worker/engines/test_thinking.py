"""On real vLLM with a reasoning parser, stop strings and constraints apply to the answer, by every way in.

The weights are random, so each test puts its words into the model's mouth with a processor of logits.
"""

import json

import pytest

from promptmill import Pool
from tests.support import EXACT, read_rows, write_rows
from tests.worker.engines import tiny_models

pytestmark = [pytest.mark.vllm, pytest.mark.slow, pytest.mark.timeout(600)]

# The favoured token wins unless a constraint forbids it. The request names the tokens, and the last is the model's end.
PUPPET = """
from vllm.v1.sample.logits_processor import AdapterLogitsProcessor

class Puppet(AdapterLogitsProcessor):
    def is_argmax_invariant(self):
        return False

    def new_req_logits_processor(self, params):
        if not params.extra_args:  # vLLM's warm-up
            return None
        script = [int(token) for token in params.extra_args["script"].split()]

        def favour(output_ids, logits):
            logits[script[min(len(output_ids), len(script) - 1)]] += 1000
            return logits

        return favour
"""
ASKED = "<|im_start|>user\nWhere?<|im_end|>\n<|im_start|>assistant\n"
CHAT = [{"role": "user", "content": "Where?"}]
THINKS = {"chat_template_kwargs": {"thinking": True}}
CITIES = {"choice": ["Rome", "Oslo"]}


@pytest.fixture(scope="module")
def real(tmp_path_factory):
    folder = tmp_path_factory.mktemp("thinking")
    (folder / "puppet.py").write_text(PUPPET)
    model = tiny_models.thinking(folder / "model")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(folder), prepend=":")
        with Pool(model, reasoning_parser="qwen3", logits_processors=["puppet:Puppet"], **EXACT) as pool:
            yield pool


@pytest.fixture(scope="module")
def saying(real):
    def params(words, **more):
        script = " ".join(map(str, real.tokenize(f"{words}<|im_end|>")))
        return {"temperature": 0, "max_tokens": 40, "extra_args": {"script": script}, **more}

    return params


def run(shell, real, rows, *flags, status=0):
    write_rows(shell.folder / "in.jsonl", rows)
    done = shell.call("run", "in.jsonl", "--broker", real.address, *flags, status=status)
    return read_rows(done.stdout), done.stderr


def batch_line(url, params, **body):
    body |= params
    body["vllm_xargs"] = body.pop("extra_args")
    return {"custom_id": url, "method": "POST", "url": url, "body": body}


@pytest.mark.parametrize(
    "prompt",
    ["It is", ASKED, f"{ASKED}<think>Hm.</think>", f"<|im_start|>system\nUse <think> first.<|im_end|>\n{ASKED}"],
)
def test_a_raw_prompts_constraint_applies_from_the_first_token(real, saying, prompt):
    [output] = real.generate(prompt, saying("Paris", structured_outputs=CITIES, n=2, temperature=1))
    assert {sample.text for sample in output.outputs} <= {"Rome", "Oslo"}


def test_a_raw_prompt_that_leaves_the_thinking_open_is_constrained_after_it(real, saying, shell):
    schema = {"json": {"enum": [{"wet": True}]}}
    said = [("Hm.</think>Paris", CITIES), ("Hm.</think>Yes", schema), ("Hm.", CITIES)]
    rows = [{"prompt": f"{ASKED}<think>", "sampling_params": saying(w, structured_outputs=c)} for w, c in said]
    (city, wet, unfinished), _ = run(shell, real, rows, status=3)
    assert (city["reasoning"], city["error"]) == ("Hm.", None) and city["text"] in CITIES["choice"]
    assert (wet["reasoning"], json.loads(wet["text"])) == ("Hm.", {"wet": True})
    assert "cut off inside its reasoning" in unfinished["error"]["message"]


@pytest.mark.parametrize(
    ("words", "stop", "answer"),
    [
        ("In the north.</think>Oslo is the place", " the", "Oslo is"),
        ("One.\n\nTwo.</think>\n\nOslo\n\nQ: Why?", "\n\n", "Oslo"),
        ("One.\nTwo.</think>\nOslo\nMore", "\n", "Oslo"),
    ],
)
def test_a_stop_string_applies_to_a_chats_answer(real, saying, words, stop, answer):
    [output] = real.chat(CHAT, saying(words, stop=stop, n=2, temperature=1), **THINKS)
    for sample in output.outputs:
        assert (sample.reasoning, sample.content.strip()) == (words.partition("</think>")[0], answer)
        assert (sample.finish_reason, sample.stop_reason) == ("stop", stop)


@pytest.mark.parametrize(
    ("prompt", "words", "stop", "text"),
    [
        (ASKED, "<think>In the north.</think>Oslo is the place", " the", "<think>In the north.</think>Oslo is"),
        (f"{ASKED}<think>", "In the north.</think>Oslo is the place", " the", "In the north.</think>Oslo is"),
        (f"{ASKED}<think>", "Hm.</think> the place", " the", "Hm.</think>"),
        (f"{ASKED}<think>", "In the north.</think>Oslo", "</think>", "In the north."),
        ("It is", " in the north", " the", " in"),
        ("It is", "\nOslo", "\n", ""),
    ],
)
def test_a_stop_string_passes_over_a_raw_prompts_thinking_only(real, saying, prompt, words, stop, text):
    [sample] = real.generate(prompt, saying(words, stop=stop))[0].outputs
    assert (sample.text, sample.finish_reason, sample.stop_reason) == (text, "stop", stop)


def test_a_chat_that_does_not_think_stops_at_once(real, saying):
    [output] = real.chat(CHAT, saying("Oslo is the place", stop=" the"))
    assert output.outputs[0].text == "Oslo is"


def test_a_row_that_has_only_thinking_is_cut_off(real, saying, shell):
    rows = [{"messages": CHAT, "sampling_params": saying(words)} | THINKS for words in ("Hm.", "Hm.</think>Oslo")]
    (thought, answered), said = run(shell, real, rows)
    assert (thought["reasoning"], thought["text"], thought["finish_reason"]) == ("Hm.", None, "length")
    assert answered["finish_reason"] == "stop" and "1 cut off" in said
    (thought, answered), _ = run(shell, real, rows, "--fail-on", "length", status=3)
    assert (thought["error"]["code"], answered["error"]) == ("length", None)


def test_openai_bodies_follow_the_same_rules(real, saying, shell):
    stopped = saying("In the north.</think>Oslo is the place", stop=" the")
    lines = [
        batch_line("/v1/completions", saying("Paris", structured_outputs=CITIES), prompt="It is"),
        batch_line("/v1/chat/completions", stopped, messages=CHAT, **THINKS),
    ]
    rows, _ = run(shell, real, lines)
    [completion], [chat] = (row["response"]["body"]["choices"] for row in rows)
    assert completion["text"] in CITIES["choice"]
    assert (chat["message"]["reasoning"], chat["message"]["content"]) == ("In the north.", "Oslo is")
