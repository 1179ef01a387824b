"""A row makes the same request whichever kind of table it has been in, and by every way in."""

import io
import json
from unittest import mock

import datasets
import pandas
import polars
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from PIL import Image

from promptmill import UsageError
from promptmill.client.jobs import encoding
from promptmill.protocol.bodies import unpack
from tests.support import SIM, read_rows, write_rows
from tests.worker.engines.images import png


def some_of(**fields):
    """Objects that have at least one of these keys. Arrow keeps neither an empty one nor each one's own order."""
    return st.fixed_dictionaries({}, optional=fields).filter(bool)


def tool(properties):
    return {"type": "function", "function": {"name": "f", "parameters": {"type": "object", "properties": properties}}}


def call(arguments):
    calls = [{"type": "function", "function": {"name": "f", "arguments": arguments}}]
    return [{"role": "assistant", "content": "", "tool_calls": calls}, {"role": "tool", "content": "Wet."}]


FIELD = some_of(type=st.just("number"), minimum=st.sampled_from([1, 0.5]), maxLength=st.just(9), default=st.just("x"))
ROW = st.fixed_dictionaries(
    {
        "messages": st.builds(
            lambda user, rest: [{"role": "user", "content": "Rain?"} | user, *rest],
            st.fixed_dictionaries({}, optional={"name": st.just("Ann")}),
            st.just([]) | some_of(city=st.just("Oslo"), days=st.just(3)).map(call),
        ),
        "tools": st.lists(some_of(city=FIELD, days=FIELD).map(tool), min_size=1, max_size=2),
        "chat_template_kwargs": some_of(enable_thinking=st.booleans(), effort=st.just(2)),
        "sampling_params": some_of(
            max_tokens=st.integers(1, 9),
            temperature=st.just(0.5),
            stop=st.just(["e"]),
            stop_token_ids=st.just([7]),
            logit_bias=some_of(**{"5": st.just(-5.0), "6": st.just(1.5)}),
        ),
    }
)


def spelt(value):
    """As JSON, in which 4.0 is not 4."""
    return json.dumps(value, sort_keys=True, default=repr)


def requests_of(work):
    """What is sent while `work` runs, by what makes the answer."""
    sent, make_row = [], encoding.Row

    def noting(*fields):
        body = unpack(fields[2])
        assert "error" not in body
        sent.append(spelt([body.get("messages"), body.get("chat"), unpack(body["params"])]))
        return make_row(*fields)

    with mock.patch.object(encoding, "Row", noting):
        work()
    return set(sent)


async def passes_it_on(llm, row):
    options = {name: row[name] for name in ("tools", "chat_template_kwargs")}
    return (await llm.chat(row["messages"], **options, **row["sampling_params"])).text


@settings(max_examples=8, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck))
@given(rows=st.lists(ROW, min_size=2, max_size=4))
def test_a_row_makes_the_same_request_from_every_kind_of_table(pool, tmp_path_factory, rows):
    from promptmill.cli import exit_status_of

    folder = tmp_path_factory.mktemp("rows")
    lines, parquet = folder / "in.jsonl", folder / "in.parquet"
    write_rows(lines, rows)
    pq.write_table(pa.Table.from_pylist(rows), parquet)
    frame = pandas.read_parquet(parquet)
    frame.to_parquet(folder / "pandas.parquet")
    expected = {
        spelt(
            [row["messages"], {name: row[name] for name in ("tools", "chat_template_kwargs")}, row["sampling_params"]]
        )
        for row in rows
    }
    for table in (lines, parquet, frame, polars.read_parquet(parquet), datasets.Dataset(pq.read_table(parquet))):
        assert requests_of(lambda table=table: pool.map(passes_it_on, table)) == expected
    for file in (lines, parquet, folder / "pandas.parquet"):
        assert requests_of(lambda file=file: exit_status_of(["run", str(file), "--dry-run"])) == expected


PADDED = [
    {"messages": [{"role": "user", "content": "a b c", "name": "Ann"}], "tools": [tool({"city": {"maxLength": 9}})]},
    {"messages": [{"role": "user", "content": "d e f"}], "tools": [tool({"days": {"type": "integer"}})]},
]
PARAMS = [{"max_tokens": 2, "stop": ["e"], "logit_bias": {"5": -5.0}}, {"temperature": 0.5, "logit_bias": {"6": 1.5}}]


@pytest.mark.parametrize("columns_of", [pa.Table.to_pandas, polars.from_arrow, pa.Table.to_pydict, lambda table: table])
def test_a_tables_columns_go_into_generate_and_submit_as_they_are(pool, columns_of):
    def calls(messages, tools, params):
        prompts = [{"messages": chat, "tools": its_tools} for chat, its_tools in zip(messages, tools, strict=True)]
        assert [output.text for output in pool.generate(prompts, params)] == ["a b", "d e f"]
        assert [output.text for output in pool.submit(prompts, params).results()] == ["a b", "d e f"]

    table = columns_of(pa.Table.from_pylist([row | {"params": own} for row, own in zip(PADDED, PARAMS, strict=True)]))
    plain = [row["messages"] for row in PADDED], [row["tools"] for row in PADDED], PARAMS
    assert requests_of(lambda: calls(table["messages"], table["tools"], table["params"])) == requests_of(
        lambda: calls(*plain)
    )


def test_nulls_that_are_meant_stay(pool):
    messages = [{"role": "assistant", "content": None, "tool_calls": []}, {"role": "user", "content": "a"}]
    tools, params = [tool({"city": {"default": None, "minimum": 1.0}})], {"max_tokens": None, "seed": None}
    assert requests_of(lambda: pool.chat(messages, params, tools=tools)) == {
        spelt([messages, {"tools": tools}, params])
    }


def test_templates_and_batch_lines_from_parquet_lack_other_rows_keys(pool, shell):
    items = [{"item": {"a": 1}}, {"item": {"b": 2.0}}]
    assert [row["text"] for row in pool.map("{item}", pa.Table.from_pylist(items))] == ['{"a": 1}', '{"b": 2.0}']
    lines = [{"custom_id": str(number), "body": body} for number, body in enumerate(PADDED)]
    pq.write_table(pa.Table.from_pylist(lines), shell.folder / "in.parquet")
    assert "null" not in "".join(shell.call("run", "in.parquet", "--dry-run").stdout)


def test_an_image_column_of_datasets_is_sent_as_its_parquet_file_is(pool, tmp_path):
    images = [Image.open(io.BytesIO(png(colour))) for colour in ("red", "blue")]
    rows = datasets.Dataset.from_dict({"q": ["Which?"] * 2, "image": images}).select([1, 0])
    rows.to_parquet(tmp_path / "saved.parquet")
    saved, *others = (
        requests_of(lambda each=each: pool.map("{q}", each, image_column="image"))
        for each in (tmp_path / "saved.parquet", rows, rows.to_iterable_dataset(), list(rows))
    )
    assert others[0] == saved and [len(each) for each in (saved, *others)] == [2] * 4
    assert pool.map("{q}", rows, image_column="image").to_arrow()["image"].to_pylist() == (
        pq.read_table(tmp_path / "saved.parquet")["image"].to_pylist()
    )
    with pytest.raises(UsageError, match="Give image_column 'image' to send them, or no_images"):
        pool.map("{q}", rows)
    assert not pool.map("{q}", rows, no_images=True).failed


@pytest.mark.parametrize(
    ("row", "advice"),
    [
        ({"prompt": "What is this?", "images": ["a.png"]}, "--image-column 'images' to send them, or --no-images"),
        ({"prompt": "What is this?", "Image URL": "https://example.com/7"}, "--image-column 'Image URL'"),
        ({"messages": [{"role": "user", "content": [{"type": "image"}]}], "scan": "a.png"}, "--image-column"),
        ({"question": [[{"role": "user", "content": "Rain?"}]]}, "--messages-column 'question[0]'"),
        ({"input": {"messages": [{"role": "user", "content": "Rain?"}]}}, "--messages-column 'input.messages'"),
        ({"request": {"contents": [{"role": "user", "parts": [{"text": "Rain?"}]}]}}, "convert_batch.py"),
        ({"request": {"contents": []}, "labels": {}}, "convert_batch.py"),
    ],
)
def test_a_file_that_would_go_wrong_stops_before_the_model_loads(shell, row, advice):
    write_rows(shell.folder / "in.jsonl", [row] * 2)
    assert advice in shell.call("run", "in.jsonl", *SIM, status=2).stderr


def test_the_advice_works_and_a_name_alone_is_no_image(pool, shell):
    bare = {"name": "weather", "parameters": {"type": "object"}}
    row = {"question": [[{"role": "user", "content": "Rain?"}]], "function": [bare], "image": "ubuntu:24.04"}
    write_rows(shell.folder / "in.jsonl", [row])
    command = ["run", "in.jsonl", "--messages-column", "question[0]", "--broker", pool.address]
    assert "give --tools-column 'function'" in shell.call(*command).stderr
    assert requests_of(lambda: shell.call(*command, "--tools-column", "function")) == {
        spelt([row["question"][0], {"tools": [{"type": "function", "function": bare}]}, {}])
    }


def test_each_image_goes_in_its_parts_place(pool, shell):
    def chat(*parts):
        first, *rest = [{"type": "text", "text": part} if isinstance(part, str) else part for part in parts]
        return [{"role": "user", "content": [first]}, {"role": "user", "content": rest}]

    red, blue, place = "data:image/png;base64,cmVk", "data:image/png;base64,Ymx1ZQ==", {"type": "image"}
    sent = chat(
        *({"type": "image_url", "image_url": {"url": each}} if each != "or" else each for each in (red, "or", blue))
    )
    expected = {spelt([sent, None, {}])}
    with_own = chat(place | {"url": red}, "or", place | {"image": b"blue"})
    assert requests_of(lambda: pool.chat(with_own)) == expected

    rows = [{"messages": chat(place, "or", place), "images": [red, blue]}]
    pq.write_table(pa.Table.from_pylist(rows), shell.folder / "in.parquet")
    command = ["run", "in.parquet", "--broker", pool.address]
    assert requests_of(lambda: shell.call(*command, "--image-column", "images")) == expected
    assert read_rows(shell.call(*command, "--no-images").stdout)[0]["text"] == "or"

    write_rows(shell.folder / "in.jsonl", [rows[0] | {"images": [red]}])
    said = shell.call("run", "in.jsonl", "--image-column", "images", "--broker", pool.address, status=3).stdout
    assert "places for 2 of the row's images, and the row has 1" in said


@pytest.mark.parametrize("flag", ["--json-schema", "--tools"])
def test_another_order_of_fields_is_another_run(pool, shell, flag):
    def run(names, status):
        fields = {name: {"type": "string"} for name in names}
        given = [tool(fields)] if flag == "--tools" else {"type": "array", "items": {"properties": fields}}
        (shell.folder / "given.json").write_text(json.dumps(given))
        words = ["--prompt", "[]", flag, "given.json", "-o", "out.jsonl", "--broker", pool.address]
        return shell.call("run", *words, status=status).stderr

    run("ab", 0)
    assert "already finished" in run("ab", 0)
    assert "this is not the run" in run("ba", 2)


@pytest.mark.parametrize("error", ["KeyError: x", None, {"code": "E42", "message": "Mine."}])
@pytest.mark.parametrize("first", [0, 10])
def test_a_users_own_index_and_error_are_kept(pool, tmp_path, error, first):
    rows = [{"index": first, "prompt": "a", "error": error}, {"index": 11, "prompt": "b", "error": None}]
    write_rows(tmp_path / "in.jsonl", rows)
    found = [
        (row["input.index"], row["input.error"], row["text"]) for row in pool.map("{prompt}", tmp_path / "in.jsonl")
    ]
    assert found == [(first, error, "a"), (11, None, "b")]


@pytest.mark.parametrize("name", ["out.jsonl", "out.csv", "out.parquet"])
def test_our_own_index_and_error_are_not_repeated(pool, tmp_path, name):
    async def first_step(llm, row):
        return None if row["prompt"] == "dropped" else 1 / int(row["prompt"])

    result = pool.map(first_step, ["dropped", "1", "0"], output=tmp_path / name)
    for earlier in (result, tmp_path / name):
        fine, failed = pool.map("{prompt}", earlier)
        assert "input.index" not in fine and (fine["error"], failed["error"]["code"]) == (None, "function_error")
