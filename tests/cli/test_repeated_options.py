"""An option that is given twice with two values."""

import shlex

import pytest

from tests import support
from tests.support import read_rows


@pytest.fixture
def call(shell, monkeypatch):
    monkeypatch.setattr(support, "with_last_values", list)
    return lambda line, status: shell.call(*shlex.split(line), status=status)


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("run a.csv --template 'A {x}' --template='B {x}'", "--template is given twice, as 'A {x}' and as 'B {x}'"),
        ("run a.csv -o b.csv --output c.csv", "-o is given twice, as 'b.csv' and as 'c.csv'"),
        ("run a.csv --max-tokens 5 --max_tokens 6", "--max-tokens is given twice"),
        ("run a.csv --param top_k=1 --param top_k=2", "--param top_k is given twice, as '1' and as '2'"),
        ("run a.csv --chat --raw", "--chat is given twice, as '--chat' and as '--raw'"),
        ("submit a.csv --name a --name b", "--name is given twice"),
        ("control pause --mode wait --mode keep", "--mode is given twice"),
    ],
)
def test_two_values_are_refused_by_name(call, line, said):
    assert said in call(line, 2).stderr


def test_the_same_value_twice_and_repeatable_options_are_fine(call, pool):
    same = "--temperature 1 --temperature 1.0 --param top_k=5 --param min_p=0.1 --stop x --stop y"
    done = call(f"run --prompt a --prompt=--seed --seed 1 {same} --broker {pool.address}", 0)
    assert [row["text"] for row in read_rows(done.stdout)] == ["a", "--seed"] and "twice" not in done.stderr


def test_of_an_engines_options_the_last_counts_as_in_vllm_and_the_user_is_told(call):
    said = call("run --prompt a --engine sim --model a --model b --step-ms 1 --step_ms=0 --dry-run", 0).stderr
    assert "--model is given twice, as 'a' and as 'b'; the last one counts" in said
    assert "--step-ms is given twice, as '1' and as '0'" in said
