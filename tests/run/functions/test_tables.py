"""Tables in, and flat, typed rows out."""

import csv
import datetime
import json
from decimal import Decimal

import datasets
import numpy
import pandas
import polars
import pyarrow
import pyarrow.parquet
import pytest
from pydantic import BaseModel, Field

from promptmill import UsageError
from tests.run.functions.rig import codes, column, echo, questions
from tests.support import read_rows, write_rows

COLUMNS = {"question": ["a b", "c", "d e"], "n": [1, None, 3]}
ROWS = [dict(zip(COLUMNS, values, strict=True)) for values in zip(*COLUMNS.values(), strict=True)]
TABLES = {
    "dicts": lambda: ROWS,
    "generator": lambda: iter(ROWS),
    "columns": lambda: COLUMNS,
    "pandas": lambda: pandas.DataFrame(COLUMNS, index=[7, 3, 9]),
    "polars": lambda: polars.DataFrame(COLUMNS),
    "arrow": lambda: pyarrow.table(COLUMNS),
    "arrow stream": lambda: pyarrow.table(COLUMNS).to_reader(2),
    "datasets": lambda: datasets.Dataset.from_list(ROWS[::-1]).select([2, 1, 0]),
    "streamed datasets": lambda: datasets.Dataset.from_list(ROWS).to_iterable_dataset(),
}


@pytest.mark.parametrize("kind", TABLES)
def test_each_kind_of_table_gives_the_same_rows(pool, kind):
    assert list(pool.map(echo, TABLES[kind]())) == [
        {"index": index, **row, "answer": row["question"], "error": None} for index, row in enumerate(ROWS)
    ]
    assert column(pool.map("say {question}", TABLES[kind]()), "text") == ["say a b", "say c", "say d e"]


@pytest.mark.parametrize("kind", [list, pandas.Series, polars.Series, pyarrow.array, numpy.array])
def test_strings_are_rows_with_a_prompt(pool, kind):
    assert column(pool.map("{prompt} !", kind(["a", "b"])), "text") == ["a !", "b !"]


@pytest.mark.parametrize(
    ("given", "words"),
    [
        (5, "give a path, a table"),
        ({"question": "one row"}, "columns of one length"),
        ([1, 2], "a row is a dict or a string"),
        (pandas.DataFrame({"n": [1, 2]}, index=[1, "a"]), "list of dicts"),
        (datasets.DatasetDict(train=datasets.Dataset.from_list(ROWS)), "give one of 'train'"),
        ("missing.jsonl", "missing.jsonl"),
    ],
    ids=range(6),
)
def test_what_is_no_table_is_refused(pool, given, words):
    with pytest.raises(UsageError, match=words):
        pool.map(echo, given)


def test_an_empty_input_gives_an_empty_output(pool, tmp_path):
    assert len(pool.map(echo, [], output=tmp_path / "out.parquet")) == len(pool.map("{a}", [])) == 0
    assert pyarrow.parquet.read_table(tmp_path / "out.parquet").column_names == ["index", "error"]


def test_what_a_lazy_input_raises_reaches_the_caller(pool):
    def rows():
        yield from questions(200)
        raise LookupError("mine")

    with pytest.raises(LookupError, match="mine"):
        pool.map(echo, rows())


@pytest.mark.parametrize("fn", [echo, "{question}"], ids=["function", "template"])
def test_parquet_keeps_the_types_of_the_input(pool, tmp_path, fn):
    moment = datetime.datetime(2024, 1, 2, 3, 4, 5)
    table = pyarrow.table(
        {
            "question": ["a", "b"],
            "small": pyarrow.array([1, None], "int8"),
            "ratio": pyarrow.array([0.1, 2], "float32"),
            "vector": pyarrow.array([[0.1], None], pyarrow.list_(pyarrow.float32())),
            "nothing": pyarrow.array([None, None], "int32"),
            "when": pyarrow.array([moment, None], pyarrow.timestamp("ns", "Europe/Paris")),
            "day": [moment.date(), None],
            "price": [Decimal("1.50"), None],
            "turns": [[{"role": "user", "weight": 1}], []],
        }
    )
    pyarrow.parquet.write_table(table, tmp_path / "in.parquet")
    pool.map(fn, tmp_path / "in.parquet", output=tmp_path / "out.parquet")
    written = pyarrow.parquet.read_table(tmp_path / "out.parquet")
    assert written.select(table.column_names).equals(pyarrow.parquet.read_table(tmp_path / "in.parquet"))


def test_columns_that_differ_from_row_to_row_give_one_schema(pool, tmp_path):
    day = datetime.date(2024, 1, 2)
    values = [
        {"a": 1, "s": {"x": 1}},
        {"b": [numpy.int32(1)], "a": 1.5, "day": day},
        {"s": {"y": "z"}, "raw": b"\xff", "b": None},
    ]

    async def give(llm, row):
        await llm.generate("a", ignore_eos=True, max_tokens=60 - 20 * row["n"])
        return values[row["n"]]

    rows, names = [{"n": 0}, {"n": 1}, {"n": 2}], ["index", "n", "a", "s", "b", "day", "raw", "error"]
    results = {name: pool.map(give, rows, output=tmp_path / f"out.{name}") for name in ("parquet", "jsonl", "csv")}
    table = pyarrow.parquet.read_table(tmp_path / "out.parquet")
    assert table.equals(results["csv"].to_arrow()) and table.column_names == names
    assert table.to_pydict() | {"index": 0, "n": 0, "error": 0} == {
        **dict.fromkeys(names, 0),
        "a": [1.0, 1.5, None],
        "s": [{"x": 1, "y": None}, None, {"x": None, "y": "z"}],
        "b": [None, [1], None],
        "day": [None, day, None],
        "raw": [None, None, b"\xff"],
    }
    lines = read_rows(tmp_path / "out.jsonl")
    assert [list(line) for line in lines] == [names] * 3 and (lines[1]["day"], lines[2]["raw"]) == (
        "2024-01-02",
        "/w==",
    )
    assert list(pandas.read_csv(tmp_path / "out.csv")) == [*names[:-1], "error.code", "error.message"]
    assert list(results["jsonl"].to_pandas()) == polars.DataFrame(results["jsonl"]).columns == names


def test_a_spreadsheet_runs_neither_a_returned_cell_nor_a_returned_name(pool, tmp_path):
    async def give(llm, row):
        return {"=name()": "=cell()"}

    pool.map(give, questions(1), output=tmp_path / "out.csv")
    [row] = csv.DictReader((tmp_path / "out.csv").read_text().splitlines())
    assert row["'=name()"] == "'=cell()"


class Review(BaseModel):
    stars: int = Field(le=5)
    text: str
    topics: list[str]


def test_a_template_gives_a_column_for_each_field_of_its_schema(pool):
    answers = [json.dumps({"stars": stars, "text": "t", "topics": ["x"]}) for stars in (4, 6)]
    rows = [{"text": answer, "stars": "old", "index": 9} for answer in [*answers, "no JSON"]]
    result = pool.map("{text}", rows, schema=Review)
    assert codes(result) == [None, "invalid_json", "invalid_json"]
    assert next(iter(result)) == {
        "index": 0,
        "input.text": answers[0],
        "input.stars": "old",
        "input.index": 9,
        "text": answers[0],
        "finish_reason": "stop",
        "prompt_tokens": 6,
        "output_tokens": 6,
        "stars": 4,
        "parsed.text": "t",
        "topics": ["x"],
        "error": None,
    }


def test_a_template_takes_the_options_of_run(pool):
    rows = [{"question": "a b c", "max_tokens": 1}, {"question": "d e f"}, {"other": 1}]
    result = pool.map(
        "{question}", rows, system="Hi", max_tokens=2, top_k=5, param_columns=["max_tokens"], keep_columns=[]
    )
    assert [(row["text"], row["prompt_tokens"]) for row in result] == [("a", 4), ("d e", 4), (None, None)]
    assert "row 3: the row has no value" in result.failed[0]["error"]["message"]
    assert list(result.failed[0]) == ["index", "text", "finish_reason", "prompt_tokens", "output_tokens", "error"]
    embedded = pool.map("{question}", rows, task="embed", limit=2).to_arrow()
    assert (len(embedded), embedded["embedding"].type.value_type) == (2, pyarrow.float32())


def test_several_files_go_to_a_folder(pool, tmp_path):
    for name, count in (("a", 2), ("b", 3)):
        write_rows(tmp_path / f"{name}.jsonl", questions(count))
    pool.map(echo, [tmp_path / "a.jsonl", tmp_path / "b.jsonl"], output=f"{tmp_path}/out/")
    assert [column(read_rows(path), "index") for path in sorted(tmp_path.glob("out/*.jsonl"))] == [[0, 1], [2, 3, 4]]


def test_a_cell_that_is_no_data_reaches_the_function_and_not_the_output(pool):
    async def look(llm, row):
        return type(row["thing"]).__name__

    assert list(pool.map(look, [{"thing": object()}])) == [
        {"index": 0, "thing": None, "result": "object", "error": None}
    ]


@pytest.mark.parametrize("fn", [echo, "{question} {zip}"], ids=["function", "template"])
def test_a_frame_may_have_a_column_of_mixed_types_as_a_spreadsheet_gives_it(pool, tmp_path, fn):
    cells = {"zip": [numpy.int64(123), "N1", numpy.nan, 2**70], "question": list("abcd")}
    frame = pandas.DataFrame(cells, index=[7, 3, 9, 7]).assign(small=numpy.int8(1))
    before = frame.copy()
    result = pool.map(fn, frame, output=tmp_path / "out.parquet")
    assert column(result, "zip") == [123, "N1", None, 2**70] and frame.equals(before)
    if isinstance(fn, str):
        assert column(result, "text") == ["a 123", "b N1", None, f"d {2**70}"]
    written = pyarrow.parquet.read_table(tmp_path / "out.parquet")
    assert written.column_names[:4] == ["index", "zip", "question", "small"] and written["small"].type == "int8"
    assert written["zip"].to_pylist() == ["123", "N1", None, str(2**70)]
    assert list(result.to_pandas().index) == [7, 3, 9, 7]


@pytest.mark.parametrize("kind", [list, pandas.Series, polars.Series, pyarrow.array])
def test_a_gap_in_a_column_is_called_missing(pool, kind):
    assert column(pool.map("{prompt}", kind(["a", None])), "error")[1]["message"] == "row 2: the value is missing"
