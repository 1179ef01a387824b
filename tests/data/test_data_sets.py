"""Data sets and batch files in the shapes that others publish them in."""

import json

import pandas
import pyarrow as pa
import pytest

from promptmill.errors import UsageError

ASK, ANSWER = {"role": "user", "content": "Is tin soft?"}, {"role": "assistant", "content": "Fairly."}
SHARED = [{"from": "human", "value": "Is tin soft?"}, {"from": "gpt", "value": "Fairly."}]


def lines(*rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def parquet(**columns):
    return pa.table(columns).to_pandas(types_mapper=pandas.ArrowDtype).to_parquet()


def saved_as(name, rows):
    if name.endswith(".csv"):
        return pandas.DataFrame(rows).to_csv(index=False)
    return pandas.DataFrame(rows).to_parquet() if name.endswith(".parquet") else json.dumps(rows, indent=1)


EACH_FORMAT = pytest.mark.parametrize("name", ["a.json", "a.csv", "a.parquet"])


@EACH_FORMAT
def test_sharegpt_is_a_chat(results, name):
    content = saved_as(name, [{"id": "x", "conversations": SHARED}])
    assert results(name, content) == [{"messages": [ASK, ANSWER]}]
    assert results(name, content, drop_last_answer=True) == [{"messages": [ASK]}]


def test_sharegpts_calls_are_paired_with_their_results(results):
    call = {"from": "function_call", "value": '{"name": "melt", "arguments": {"metal": "tin"}}'}
    [prompt] = results("a.jsonl", lines({"messages": [SHARED[0], call, {"from": "observation", "value": "232"}]}))
    [made], result = prompt["messages"][1]["tool_calls"], prompt["messages"][2]
    assert made["function"] == {"name": "melt", "arguments": '{"metal": "tin"}'}
    assert result == {"role": "tool", "content": "232", "tool_call_id": made["id"]}


@EACH_FORMAT
def test_sharegpts_bare_functions_become_tools(results, name):
    melt = {"name": "melt", "description": "Melts a metal."}
    tool = {"type": "function", "function": melt}
    rows = [{"conversations": SHARED[:1], "tools": json.dumps([each])} for each in (melt, tool)]
    assert results(name, saved_as(name, rows)) == [{"messages": [ASK], "tools": [tool]}] * 2


@pytest.mark.parametrize(
    ("turn", "cause"),
    [
        ({"from": "narrator", "value": "x"}, "turn 2 is from 'narrator'"),
        ({"from": "gpt"}, "turn 2 needs a value"),
        ({"from": "function_call", "value": "melt it"}, "turn 2 is a function_call"),
    ],
)
def test_a_bad_sharegpt_turn_fails_only_its_row(results, turn, cause):
    bad, good = results("a.jsonl", lines(*({"id": 1, "conversations": [SHARED[0], t]} for t in (turn, SHARED[1]))))
    assert bad.startswith(f"line 1: {cause}") and good == {"messages": [ASK, ANSWER]}


def test_a_column_that_was_the_prompt_stays_so_beside_conversations(results):
    assert results("a.jsonl", lines({"text": "a", "conversations": SHARED})) == ["a"]
    assert results("a.csv", "conversation\nAnn: hello\n") == ["Ann: hello"]


@EACH_FORMAT
def test_alpacas_input_follows_its_instruction_after_a_blank_line(results, name):
    rows = [{"instruction": "Spell it.", "input": given, "output": "o", "text": "t"} for given in ("tin", "", None)]
    assert results(name, saved_as(name, rows)) == ["Spell it.\n\ntin", "Spell it.", "Spell it."]
    assert results(name, saved_as(name, rows), column="instruction") == ["Spell it."] * 3


def test_an_input_far_down_an_alpaca_file_is_not_lost(results):
    row = {"instruction": "Double it.", "output": "o"}
    assert results("a.jsonl", lines(*[row] * 150, row | {"input": 4}))[-2:] == ["Double it.", "Double it.\n\n4"]


def test_alpacas_history_makes_a_chat(results):
    rows = [{"instruction": "Why?", "input": "", "history": h} for h in ([["Is tin soft?", "Fairly."]], [], ["x"])]
    chat, text, bad = results("a.jsonl", lines(*rows))
    assert chat == {"messages": [ASK, ANSWER, {"role": "user", "content": "Why?"}]}
    assert text == "Why?" and "must be a list of pairs" in bad


def json_array(*values):
    return pa.array([json.dumps(value) for value in values], pa.json_())


@pytest.mark.parametrize(
    "column",
    [
        pa.array([[json.dumps(ASK), json.dumps(ANSWER)]]),
        json_array([ASK, ANSWER]),
        pa.ListArray.from_arrays([0, 2], json_array(ASK, ANSWER)),
        pa.ListArray.from_arrays(
            [0, 2],
            pa.StructArray.from_arrays(
                [pa.array(["user", "assistant"]), json_array("Is tin soft?", "Fairly.")], ["role", "content"]
            ),
        ),
    ],
)
def test_messages_that_parquet_holds_as_json_are_a_chat(results, column):
    tool = {"type": "function", "function": {"name": "melt"}}
    content = parquet(messages=column, tools=[[json.dumps(tool)]])
    assert results("a.parquet", content) == [{"messages": [ASK, ANSWER], "tools": [tool]}]


@pytest.mark.parametrize(
    ("line", "url"),
    [
        ({"method": "POST", "url": "/chat/completions", "body": {"messages": [ASK]}}, "/v1/chat/completions"),
        ({"method": "POST", "url": "/embeddings", "body": {"input": "a"}}, "/v1/embeddings"),
        ({"body": {"messages": [ASK]}}, "/v1/chat/completions"),
        ({"method": None, "url": None, "body": {"prompt": "a"}}, "/v1/completions"),
        ({"body": {"input": ["a", "b"]}}, "/v1/embeddings"),
        ({"body": {"input": [ASK]}}, "/v1/responses"),
        ({"body": {"input": "a", "max_output_tokens": 9}}, "/v1/responses"),
        ({"body": {"query": "a", "documents": ["b"]}}, "/v1/rerank"),
    ],
)
def test_a_batch_lines_route_may_lack_its_version_or_follow_from_the_body(results, line, url):
    assert results("a.jsonl", lines({"custom_id": "x"} | line)) == [{"url": url, "body": line["body"]}]


def test_mistrals_own_names_are_translated_and_a_body_with_no_route_fails_alone(results):
    messages = [ASK, ANSWER | {"prefix": True}]
    bodies = [{"messages": messages, "random_seed": 5, "tool_choice": "any"}, {"document": "a"}]
    good, bad = results("a.jsonl", lines(*({"custom_id": "x", "body": body} for body in bodies)))
    going_on = {"continue_final_message": True, "add_generation_prompt": False}
    assert good["body"] == {"messages": messages, "seed": 5, "tool_choice": "required", **going_on}
    assert bad.startswith("line 2: a batch line needs a url")


@EACH_FORMAT
def test_the_column_options_reach_into_a_row(results, name):
    rows = [{"Item": {"asks": asks, "rule": "Be kind.", "chat": [ASK]}} for asks in (["one", "two"], [])]
    content = saved_as(name, rows)
    found, missing = results(name, content, column="item.asks[-1]")
    assert found == "two" and missing.endswith("the row has no value at Item.asks[-1]")
    chat = results(name, content, messages_column="Item.chat", system_column="Item.rule")[0]
    assert chat == {"messages": [{"role": "system", "content": "Be kind."}, ASK]}
    with pytest.raises(UsageError, match=r"--column Item\.akss is in none of the first rows"):
        results(name, content, column="Item.akss")


def test_a_column_with_the_very_name_wins_over_a_path(results):
    assert results("a.jsonl", lines({"a": {"b": "inner"}, "A.b": "own"}), column="a.b") == ["own"]


def test_an_image_may_be_inside_a_column(results):
    row = {"prompt": "a", "media": [{"at": "data:image/png;base64,AA"}]}
    [prompt] = results("a.jsonl", lines(row), image_column="media[0].at")
    assert prompt["messages"][0]["content"][0]["image_url"] == {"url": "data:image/png;base64,AA"}


@pytest.mark.parametrize(
    "cell",
    [["it's", "b"], '["it\'s", "b"]', "[\"it's\", 'b']", [{"content": "it's"}, {"role": "user", "content": "b"}]],
)
def test_turns_are_read_however_their_list_was_saved(open_input, cell):
    [row] = open_input("a.jsonl", lines({"asks": cell}), turns_column="asks")
    assert (row.prompt, row.later_turns) == ({"messages": [{"role": "user", "content": "it's"}]}, ["b"])


@pytest.mark.parametrize(
    ("cell", "cause"),
    [
        ([], "the row has no turns"),
        ("a", "column 'asks' must be a list"),
        (["a", " "], "turn 2 is empty"),
        (["a", 5], "turn 2 is not text"),
        ([ASK, ANSWER], "turn 2 is not the user's"),
        (SHARED, "turn 2 is not the user's"),
    ],
)
def test_bad_turns_fail_only_their_row(open_input, cell, cause):
    bad, good = open_input("a.jsonl", lines({"asks": cell}, {"asks": ["a"]}), turns_column="asks")
    assert bad.error.startswith(f"line 1: {cause}") and good.error is None


@pytest.mark.parametrize(
    ("row", "options", "advice"),
    [
        ({"id": 1, "turns": ["a"]}, {}, "give --turns-column turns"),
        ({"recordId": "x", "modelInput": {}}, {}, "convert_batch.py"),
        ({"asks": ["a"]}, {"turns_column": "asks", "chat": False}, "leave out --raw"),
        ({"asks": ["a"]}, {"turns_column": "asks", "task": "embed"}, "leave out --task"),
        ({"asks": ["a"]}, {"turns_column": "asks", "column": "asks"}, "give only one"),
    ],
)
def test_a_refusal_names_the_way_on(open_input, row, options, advice):
    with pytest.raises(UsageError, match=advice):
        open_input("a.jsonl", lines(row), **options)


def test_alpacas_history_is_sent_also_where_the_file_has_no_input(results):
    row = {"instruction": "And lead?", "output": "Softer.", "history": [[ASK["content"], ANSWER["content"]]]}
    assert results("a.jsonl", lines(row)) == [{"messages": [ASK, ANSWER, {"role": "user", "content": "And lead?"}]}]


@pytest.mark.parametrize("arguments", [None, "", {}])
def test_sharegpts_call_without_arguments_has_an_empty_object(results, arguments):
    call = {"from": "function_call", "value": json.dumps({"name": "now", "arguments": arguments})}
    [prompt] = results("a.jsonl", lines({"conversations": [SHARED[0], call]}))
    assert prompt["messages"][1]["tool_calls"][0]["function"]["arguments"] == "{}"
