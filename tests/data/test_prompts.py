import base64
import io
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from promptmill.data import PromptOptions, ReadOptions
from promptmill.data.prompts.template import Template
from promptmill.errors import UsageError
from promptmill.run.request_spec import RequestSpec

CHAT = [{"role": "user", "content": "hi"}]
PNG = b"\x89PNG\r\n\x1a\npixels"
PNG_URL = f"data:image/png;base64,{base64.b64encode(PNG).decode()}"


def lines(*rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def parquet(*rows):
    pq.write_table(pa.Table.from_pylist(list(rows)), stream := io.BytesIO())
    return stream.getvalue()


def test_each_row_may_be_text_a_chat_or_token_ids(results):
    found = results("a.jsonl", lines("a", {"messages": CHAT}, {"prompt_token_ids": [1]}, {"prompt": CHAT}))
    assert found == ["a", {"messages": CHAT}, {"prompt_token_ids": [1]}, {"messages": CHAT}]


def test_a_chat_far_below_the_texts_is_still_a_chat(results):
    assert results("a.jsonl", lines(*["a"] * 200, {"messages": CHAT}))[-1] == {"messages": CHAT}


@pytest.mark.parametrize("row", [{"review": "a"}, {"Question": "a", "answer": "b"}, {"prompt": "a", "text": "b"}])
def test_the_prompt_column_is_found_where_it_is_clear(results, row):
    assert results("a.jsonl", lines(row)) == ["a"]


@pytest.mark.parametrize(
    "row", [{"a": "x", "b": "y"}, {"question": "x", "input": "y"}, {"prompt": "x", "messages": CHAT}]
)
def test_an_unclear_prompt_column_is_refused_with_the_columns_and_the_option(results, row):
    first, second = row
    with pytest.raises(UsageError, match=f"'{first}', '{second}'.*--column"):
        results("a.jsonl", lines(row))
    assert results("a.jsonl", lines(row), column=first) == ["x"]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"prompt": ""}, "the prompt is empty"),
        ({"prompt": None, "text": "not this"}, "the prompt is empty"),
        ({"messages": []}, "the prompt is empty"),
        ({"other": "a"}, "the row has no column 'prompt'"),
        ({"prompt": 5}, "column 'prompt' is not text"),
        ({"messages": "hi"}, "messages must be a list"),
        ({"prompt_token_ids": [1.5]}, "prompt_token_ids must be a list of whole numbers"),
        ({"prompt": "a", "messages": CHAT}, "each of 'prompt', 'messages' could be the prompt"),
        ({"prompt": "a", "sampling_params": 3}, "sampling_params must be a JSON object"),
    ],
)
def test_a_row_without_a_usable_prompt_fails_and_keeps_its_input(open_input, row, message):
    good, bad = open_input("a.jsonl", lines("a", row))
    assert good.error is None and bad.prompt is None and bad.input == row
    assert bad.error.startswith(f"line 2: {message}")


def test_a_system_prompt_makes_a_chat_and_yields_to_a_rows_own(open_input):
    own = [{"role": "system", "content": "mine"}, *CHAT]
    rows = open_input("a.jsonl", lines("hi", {"messages": own}), system="job's")
    assert [row.prompt["messages"] for row in rows] == [[{"role": "system", "content": "job's"}, *CHAT], own]
    assert not rows.has_raw_text
    assert open_input("a.jsonl", lines("hi")).has_raw_text


def test_a_rows_own_tools_win_over_the_jobs(results):
    rows = lines("hi", {"prompt": "hi", "tools": [{"name": "own"}], "chat_template_kwargs": {"think": False}})
    assert results("a.jsonl", rows, tools=[{"name": "job"}]) == [
        {"messages": CHAT, "tools": [{"name": "job"}]},
        {"messages": CHAT, "tools": [{"name": "own"}], "chat_template_kwargs": {"think": False}},
    ]


def test_lists_in_csv_cells_are_read_as_json_or_as_pandas_writes_them(results):
    assert results("a.csv", f'id,messages\n1,"{CHAT!r}"\n') == [{"messages": CHAT}]


def test_the_nulls_that_parquet_adds_to_messages_are_dropped(results):
    named = [{**CHAT[0], "name": "n"}]
    found = results("a.parquet", parquet({"messages": CHAT}, {"messages": named}))
    assert found == [{"messages": CHAT}, {"messages": named}]


def test_a_rows_parameters_win_over_the_command_line_and_lose_to_overrides(open_input):
    row = {"prompt": "a", "max_tokens": "5", "sampling_params": {"seed": 2, "top_p": 0.5}}
    rows = open_input("a.jsonl", lines(row, "b"))
    request = RequestSpec(params={"max_tokens": 9, "seed": 1}, overrides={"top_p": 1})
    assert [request.params_of(row) for row in rows] == [
        {"max_tokens": 5, "seed": 2, "top_p": 1},
        {"max_tokens": 9, "seed": 1, "top_p": 1},
    ]


def test_a_pooling_task_takes_parameters_from_columns_too(open_input):
    [row] = open_input("a.jsonl", lines({"prompt": "a", "dimensions": 8}), task="embed", param_columns=["dimensions"])
    assert RequestSpec(task="embed").params_of(row) == {"dimensions": 8}


def test_a_column_named_like_a_parameter_is_data_until_it_is_asked_for(open_input):
    table = "prompt,temperature,max_tokens,stop\na,0.5,64.0,7\nb,,,\n"
    rows = open_input("a.csv", table)
    assert any("--param-columns temperature" in note for note in rows.notes)
    assert json.dumps([row.params for row in rows]) == '[{"max_tokens": 64}, {}]'
    first, _ = open_input("a.csv", table, param_columns=["temperature", "stop"])
    assert first.params == {"max_tokens": 64, "temperature": 0.5, "stop": "7"}


def test_scoring_reads_a_query_and_a_document(results):
    found = results("a.csv", "query,document\nq,d\nq,\n", task="score")
    assert found == [{"query": "q", "document": "d"}, "line 3: the document is empty"]


def test_an_image_is_found_beside_the_input_and_a_file_that_is_no_image_is_not_sent(results, tmp_path):
    (tmp_path / "cat.png").write_bytes(PNG)
    table = "prompt,photo\nhi,cat.png\nhi,\nhi,gone.png\nhi,a.csv\n"
    good, without, missing, other = results("a.csv", table, image_column="photo")
    image = {"type": "image_url", "image_url": {"url": PNG_URL}}
    assert good["messages"][0]["content"] == [image, {"type": "text", "text": "hi"}]
    assert without == {"messages": CHAT}
    assert missing.startswith("line 4: cannot read the image gone.png") and "is not PNG" in other


def test_an_image_stored_in_parquet_is_sent_and_not_copied_to_the_output(open_input):
    (row,) = open_input("a.parquet", parquet({"ask": "hi", "image": {"bytes": PNG}}), image_column="image")
    assert row.prompt["messages"][0]["content"][0]["image_url"]["url"] == PNG_URL
    assert row.input == {"ask": "hi"}


def test_batch_lines_pass_through_and_a_repeated_id_is_reported(open_input):
    line = {"custom_id": "a", "method": "POST", "url": "/v1/embeddings", "body": {"input": "x"}}
    batch = open_input("a.jsonl", lines(line, line, {**line, "custom_id": "b", "body": 1}))
    first, second, bad = batch
    assert batch.is_openai_batch
    assert first.prompt == second.prompt == {"url": "/v1/embeddings", "body": {"input": "x"}}
    assert bad.input == {"custom_id": "b"} and bad.error.startswith("line 3: ")
    assert "on line 1 and again on line 2" in batch.notes[-1]


def test_a_template_reaches_into_lists_and_objects(results):
    row = {"turns": ["a", "b"], "input": {"q": "c"}, "n": 3, "a.b": "d"}
    assert results("a.jsonl", lines(row), template="{turns[0]}{turns[-1]}{input.q}{n}{a.b}") == ["abc3d"]


def test_other_braces_stay_as_typed(results):
    rest = r' \boxed{} \begin{equation} {"question": 1} {{x}} {'
    assert results("a.jsonl", lines({"question": "{question}"}), template="{question}" + rest) == ["{question}" + rest]


@pytest.mark.parametrize("typed", ["Text", " text ", "txet", "texts", "tex", "text!r", "Text[0]"])
def test_a_near_miss_of_a_column_is_refused(results, typed):
    with pytest.raises(UsageError, match=r"did you mean \{text\}"):
        results("a.jsonl", lines({"id": 1, "text": "a"}), template=f"{{id}} {{{typed}}}")


@pytest.mark.parametrize("template", ["no columns", "{nothing}", "{meta.absent}"])
def test_a_template_that_fits_no_row_is_refused(results, template):
    with pytest.raises(UsageError, match="template"):
        results("a.jsonl", lines({"meta": {"a": 1}}), template=template)


def test_a_row_that_does_not_fit_the_template_fails_alone(results):
    rows = lines(*[{"a": "x"}] * 100, {"a": None}, {"a": "x", "late": "y"})
    *_, good, null, late = results("a.jsonl", rows, template="{a} {late}")
    assert good == "x {late}" and "no value for the template's {a}" in null and "'late'" in late


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(st.lists(st.text('{}\\ \n"0%$', max_size=6), min_size=2, max_size=5), st.text("{}cel\\1", max_size=9))
def test_a_template_changes_its_fields_and_nothing_else(pieces, value):
    assert Template("{cell}".join(pieces), ["cell"]).render({"cell": value}) == value.join(pieces)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (ReadOptions, {"shard": (2, 2)}),
        (ReadOptions, {"encoding": "rot13"}),
        (ReadOptions, {"delimiter": "ab"}),
        (ReadOptions, {"limit": -1}),
        (ReadOptions, {"format": "xml"}),
        (PromptOptions, {"task": "sing"}),
        (PromptOptions, {"column": "a", "template": "{a}"}),
        (PromptOptions, {"system": "a", "chat": False}),
    ],
)
def test_impossible_options_are_refused_by_name(kind, options):
    with pytest.raises(UsageError, match=f"--{next(iter(options))}"):
        kind(**options)
