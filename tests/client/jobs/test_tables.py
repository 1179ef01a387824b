"""A column is a list of prompts, and a table is not."""

import numpy
import pandas
import pyarrow
import pytest

from promptmill import UsageError
from tests.support import texts

PROMPTS = ["a b", "c d"]
COLUMNS = {"prompt": PROMPTS}


@pytest.mark.parametrize(
    "table",
    [
        pandas.DataFrame(COLUMNS),
        pyarrow.table(COLUMNS),
        pyarrow.record_batch(COLUMNS),
        COLUMNS,
        {"question": numpy.array(PROMPTS), "id": [1, 2]},
        {"prompt_token_ids": [[1], [2]]},
        pandas.DataFrame(COLUMNS).to_dict(),
    ],
)
def test_a_table_is_refused_with_what_to_pass(pool, table):
    calls = [pool.generate, pool.submit, pool.embed, lambda table: pool.score("query", table)]
    for call in calls:
        with pytest.raises(UsageError, match=r'holds columns. Give one of them, such as table\["prompt"\]'):
            call(table)


def test_a_frame_of_conversations_is_refused(pool):
    with pytest.raises(UsageError, match="conversations: this DataFrame holds columns"):
        pool.chat(pandas.DataFrame({"messages": [[{"role": "user", "content": "a"}]]}))


@pytest.mark.parametrize(
    "column",
    [
        pandas.Series(PROMPTS, index=[7, 3]),
        pandas.Series(PROMPTS, dtype="string[pyarrow]"),
        pyarrow.array(PROMPTS),
        pyarrow.chunked_array([PROMPTS[:1], PROMPTS[1:]], pyarrow.large_string()),
        numpy.array(PROMPTS),
        numpy.array(PROMPTS, dtype=object),
    ],
)
def test_a_column_is_a_list_of_prompts(pool, column):
    assert texts(pool.generate(column)) == texts(pool.submit(column).results()) == PROMPTS


def test_an_arrow_column_may_hold_conversations_and_nulls(pool):
    assert texts(pool.chat(pyarrow.array([[{"role": "user", "content": "a b"}]]))) == ["a b"]
    good, null = pool.generate(pyarrow.array(["a", None]))
    assert (texts([good]), null.error.code) == (["a"], "invalid_request")


def test_a_parameter_beside_the_prompts_is_told_its_place(pool):
    with pytest.raises(UsageError, match=r"max_tokens: .* Give it in `sampling_params`"):
        pool.generate(PROMPTS, max_tokens=3)
