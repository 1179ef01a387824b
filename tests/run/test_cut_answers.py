"""Answers that are not whole fail their rows, which keep what they have."""

import json

import pytest

from promptmill import RequestError
from promptmill.protocol.bodies import Answer, Completion
from promptmill.worker.answer_checks import AnswerRules
from tests.support import read_rows, write_rows


def constrained(prompt, constraint, **params):
    return {"prompt": prompt, "sampling_params": {"structured_outputs": constraint, **params}}


def test_a_constrained_answer_that_is_cut_off_fails_and_keeps_its_text(pool, shell):
    cases = [
        (constrained("very good", {"choice": ["very good", "bad"]}, max_tokens=1), "length", "very"),
        (constrained("very good", {"choice": ["very good", "very"]}, max_tokens=1), "length", "very"),
        (constrained("very good", {"choice": ["very good"]}, stop=" g"), "length", "very"),
        (constrained("bad luck", {"choice": ["very good", "bad"]}, max_tokens=1), None, "bad"),
        (constrained("very", {"choice": ["very good", "very"]}), None, "very"),
        (constrained("1 2 3", {"regex": r"\d \d \d"}, max_tokens=2), "length", "1 2"),
        (constrained("1 2 3", {"regex": r"\d \d \d"}), None, "1 2 3"),
        (constrained("a b", {"grammar": 'root ::= "a b"'}, max_tokens=1), "length", "a"),
        (constrained("[1, 2]", {"json": {"type": "array"}}, max_tokens=1), "length", "[1,"),
        (constrained("no JSON", {"json": {"type": "array"}}), "invalid_json", "no JSON"),
        (constrained("Paris", {"choice": ["Rome", "Oslo"]}), "invalid_answer", "Paris"),
        (constrained("1 2 x", {"regex": r"\d \d \d"}), "invalid_answer", "1 2 x"),
        (constrained("1 2 3", {"regex": r"\d \d \d"}, stop=" 3"), "length", "1 2"),
        (constrained("1 2 3", {"regex": r"\d( \d)*"}, stop=" 3"), None, "1 2"),
        (constrained("a" * 60, {"regex": "(a+)+b"}), "invalid_answer", "a" * 60),
    ]
    write_rows(shell.folder / "in.jsonl", [row for row, *_ in cases])
    rows = read_rows(shell.call("run", "in.jsonl", "--broker", pool.address, status=3).stdout)
    assert [(row["error"] and row["error"]["code"], row["text"]) for row in rows] == [case[1:] for case in cases]


def test_a_failed_row_has_its_samples_in_a_file_and_raises_in_python(pool, shell):
    words = ["--prompt", "a b c", "-n", 3, "--max-tokens", 2, "--fail-on", "length", "--broker", pool.address]
    shell.call("submit", *words, "--name", "cut")
    [output] = pool.job("cut").results()
    with pytest.raises(RequestError, match="in sample 1 of 3, the answer was cut off by length, after 2 tokens"):
        output.outputs  # noqa: B018
    [row] = read_rows(shell.call("run", *words, status=3).stdout)
    assert (row["error"]["code"], row["text"], row["output_tokens"]) == ("length", "a b", 6)
    assert [sample["text"] for sample in row["completions"]] == ["a b"] * 3


def test_an_answer_that_calls_a_tool_need_not_be_json():
    rules = AnswerRules(fail_on_length=True, is_json=True, is_choice=False, constrained_params=None)
    sample = Completion(text="<call>", token_ids=[1], finish_reason="stop", content=None, reasoning="Hm.")
    with pytest.raises(RequestError, match="cut off inside its reasoning"):
        rules.check(Answer(outputs=[sample | {"finish_reason": "length"}]))
    call = {"type": "function", "function": {"name": "forecast", "arguments": json.dumps({})}}
    assert rules.check(Answer(outputs=[sample | {"tool_calls": [call]}])) is None
