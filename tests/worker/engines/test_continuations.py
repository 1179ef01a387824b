"""Where choices begin, with a tokenizer whose tokens span the boundary in the ways that real ones do."""

import re

import pytest

from promptmill import RequestError
from promptmill.worker.engines.vllm.requests.continuations import split_choices

TOKENS = ["unhappy", "un", "kind", "happy", ":\n", ":", "\n", " yes", " no", "yes", "no", " ", "A", "1", "2", " end"]


def encode(texts):
    pattern = "|".join(sorted(TOKENS, key=len, reverse=True))
    return [[TOKENS.index(token) for token in re.findall(pattern, text)] for text in texts]


@pytest.mark.parametrize(
    ("text", "choices", "context", "expected"),
    [
        ("A: ", ["yes", "no"], "A|:", [" yes", " no"]),
        ("A: ", ["1", "2"], "A|:| ", ["1", "2"]),
        ("A: ", ["1", "no"], "A|:", [" |1", " no"]),
        ("A:\n", ["yes", "no"], "A|:\n", ["yes", "no"]),
        ("A:un", ["happy end", "kind end"], "A|:", ["unhappy| end", "un|kind| end"]),
    ],
)
def test_every_choice_is_scored_whole_and_after_the_same_tokens(text, choices, context, expected):
    def shown(tokens):
        return "|".join(TOKENS[token] for token in tokens)

    pairs = split_choices(encode, text, choices)
    assert [(shown(pair.context), shown(pair.tokens)) for pair in pairs] == [(context, each) for each in expected]


def test_a_choice_that_leaves_no_context_is_refused():
    with pytest.raises(RequestError, match="give a longer prompt"):
        split_choices(encode, "un", ["happy", "kind"])
