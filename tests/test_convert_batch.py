"""The example that converts other providers' batch files."""

import json

import pytest

from tests.support import ROOT, read_rows, write_rows

SCRIPT = ROOT / "examples" / "convert_batch.py"
CHAT = [("user", "Is tin soft?"), ("assistant", "Fairly."), ("user", "And lead?")]
BODY = {
    "messages": [{"role": role, "content": text} for role, text in [("system", "No jokes."), *CHAT]],
    "max_tokens": 9,
    "top_p": 0.5,
    "stop": ["."],
}


def test_each_providers_chat_becomes_the_same_line(shell):
    anthropic = {
        "messages": [{"role": role, "content": text} for role, text in CHAT],
        "system": [{"type": "text", "text": "No jokes.", "cache_control": {"type": "ephemeral"}}],
        "max_tokens": 9,
        "top_p": 0.5,
        "stop_sequences": ["."],
    }
    gemini = {
        "contents": [{"role": role.replace("assistant", "model"), "parts": [{"text": text}]} for role, text in CHAT],
        "system_instruction": {"parts": [{"text": "No jokes."}]},
        "generationConfig": {"maxOutputTokens": 9, "topP": 0.5, "stopSequences": ["."]},
    }
    converse = {
        "messages": [{"role": role, "content": [{"text": text}]} for role, text in CHAT],
        "system": [{"text": "No jokes."}],
        "inferenceConfig": {"maxTokens": 9, "topP": 0.5, "stopSequences": ["."]},
    }
    theirs = [
        {"custom_id": "a", "params": anthropic | {"model": "theirs"}},
        {"key": "g", "request": gemini},
        {"recordId": "b", "modelInput": anthropic | {"anthropic_version": "1"}},
        {"modelInput": converse},
    ]
    write_rows(shell.folder / "in.jsonl", theirs)
    done = shell.python(SCRIPT, "in.jsonl")
    found = [(line["custom_id"], line["body"]) for line in read_rows(done.stdout)]
    assert found == [(name, BODY) for name in ("a", "g", "b", "line-4")] and not done.stderr


def test_what_is_left_out_is_named_by_its_line(shell):
    content = [{"type": "image", "source": {}}, {"type": "text", "text": "What is it?"}]
    line = {"custom_id": "a", "params": {"messages": [{"role": "user", "content": content}], "thinking": {}}}
    (shell.folder / "in.jsonl").write_text(f'\ufeff{json.dumps(line)}\r\n\r\n{{"cut\r\n[]\r\n')
    done = shell.python(SCRIPT, "in.jsonl", status=3)
    assert read_rows(done.stdout)[0]["body"] == {"messages": [{"role": "user", "content": "What is it?"}]}
    first, *others = done.stderr.splitlines()
    assert first == "line 1: left out a part of the kind image, thinking"
    assert [each.partition(", ")[0] for each in others] == [f"line {n}: left out the whole line" for n in (3, 4)]


@pytest.mark.parametrize("indent", [None, 2])
def test_an_anthropic_batch_as_one_object_keeps_its_documents_and_its_schema_and_joins_turns(shell, indent):
    schema = {"type": "object", "properties": {"isSoft": {"type": "boolean"}}, "additionalProperties": False}
    documents = [
        {"type": "document", "title": "Tin", "source": {"type": "text", "media_type": "text/plain", "data": "Soft."}},
        {"type": "document", "source": {"type": "content", "content": [{"type": "text", "text": "Grey."}]}},
    ]
    params = {
        "messages": [{"role": "user", "content": documents}, {"role": "user", "content": "Is it soft?"}],
        "output_config": {"format": {"type": "json_schema", "schema": schema}},
        "cache_control": {"type": "ephemeral"},
        "metadata": {"user_id": "someone"},
    }
    requests = [{"custom_id": "a", "params": params}, {"custom_id": "b", "params": {}}]
    (shell.folder / "in.json").write_text(json.dumps({"requests": requests}, indent=indent))
    done = shell.python(SCRIPT, "in.json", status=3)
    (line,) = read_rows(done.stdout)
    assert line["body"] == {
        "messages": [{"role": "user", "content": "Tin\n\nSoft.\n\nGrey.\n\nIs it soft?"}],
        "response_format": {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema, "strict": True}},
    }
    assert done.stderr.startswith("request 2: left out the whole request") and done.stderr.count("\n") == 1
