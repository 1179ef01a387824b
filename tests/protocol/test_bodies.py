import contextlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from promptmill.errors import RequestError
from promptmill.protocol import limits
from promptmill.protocol.bodies import Body, error_body, pack, read_body, unpack
from tests.protocol.strategies import seeded, values

GOOD = {"prompt": "Hello", "messages": [{"role": "user", "content": "Hello"}], "params": pack({}), "seed": 1}


def read_or_refuse(packed):
    with contextlib.suppress(RequestError):
        body = read_body(packed)
        assert body.prompt or body.messages or body.prompt_token_ids


def nested(levels):
    """Messages that are this many containers deep."""
    content = "text"
    for _ in range(levels - 2):
        content = [content]
    return pack({"messages": [{"content": content}], "params": b""})


@seeded(50)
@given(st.text(min_size=1), st.binary())
def test_a_prompt_is_read_as_it_was_packed(prompt, params):
    assert read_body(pack({"prompt": prompt, "params": params})) == Body(prompt=prompt, params=params)


@seeded(300)
@given(st.binary() | values.map(pack))
def test_any_bytes_give_a_body_or_a_request_error(packed):
    read_or_refuse(packed)


@seeded(300)
@given(st.sampled_from([*Body.model_fields, "unknown", b"bytes", 7, None]), values)
def test_a_field_of_any_type_gives_a_body_or_a_request_error(name, value):
    read_or_refuse(pack({**GOOD, name: value}))


@seeded(300)
@given(st.integers(0, len(pack(GOOD))), st.integers(0, 3), st.binary(max_size=3))
def test_a_mutated_body_gives_a_body_or_a_request_error(position, removed, inserted):
    packed = pack(GOOD)
    read_or_refuse(packed[:position] + inserted + packed[position + removed :])


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({}, "needs a prompt"),
        ({"prompt": ""}, "the prompt is empty"),
        ({"messages": []}, "the prompt is empty"),
        ({"prompt_token_ids": [1, -1]}, r"prompt_token_ids\.1"),
        ({"prompt": b"bytes"}, "prompt: input should be a valid string"),
        ({"prompt": "Hello", "lora_path": "adapter"}, "lora_path"),
    ],
)
def test_a_bad_request_is_told_what_is_wrong(fields, reason):
    with pytest.raises(RequestError, match=reason):
        read_body(pack({"params": b"", **fields}))


def test_nesting_is_allowed_up_to_the_limit_and_no_further():
    read_body(nested(limits.NESTING))
    with pytest.raises(RequestError, match="nested more than"):
        read_body(nested(limits.NESTING + 1))


def test_an_error_can_quote_any_text():
    code, message = unpack(error_body("code", "\ud800" + "x" * 10**6))["error"]
    assert code == "code" and message.startswith("\\ud800x") and len(message) < 4096
