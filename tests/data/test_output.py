import csv
import json
import math
import sys
from pathlib import Path

import pandas as pd
import pyarrow.parquet as pq
import pytest

from promptmill.data import (
    Appender,
    Input,
    Layout,
    PromptOptions,
    ReadOptions,
    check_output,
    open_output,
    output_names,
)
from promptmill.errors import PromptmillError, UsageError

NAMES = ["o.jsonl", "o.jsonl.gz", "o.csv", "o.tsv.gz", "o.parquet"]
ERROR = {"code": "invalid_request", "message": "line 2: the prompt is empty"}
GOOD = {"index": 0, "input": {"id": "007", "prompt": "a"}, "text": "=1+1", "finish_reason": "stop"}
FAILED = {"index": 1, "input": {"prompt": ""}, "error": ERROR}


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(path, records, layout=None, **options):
    with open_output(path, layout or Layout(), **options) as output:
        for record in records:
            output.write(record)
    return output.rows


@pytest.mark.parametrize(
    ("last", "read"), [(5e-324, 5e-324), (-1.5e300, -1.5e300), (math.nan, None), (math.inf, 1e308), ("a,b", "a,b")]
)
def test_a_long_list_of_numbers_is_read_back_exactly(last, read):
    numbers = [(-1.7) ** power for power in range(-40, 40)]
    write("o.jsonl", [GOOD | {"input": {"\u2028": "é,\ud800"}, "embedding": [*numbers, last]}], Layout(embedding=True))
    [row] = map(json.loads, Path("o.jsonl").read_text().splitlines())
    assert (row["input"], row["embedding"]) == ({"\u2028": "é,\ud800"}, [*numbers, read])


def test_a_list_of_floats_widens_its_parquet_column_as_any_other_list_does():
    rows = [{"a": [0.5, 1.5], "b": [0.5, 1.5], "c": [0.5]}, {"a": [2], "b": ["x"], "c": [1.5, True]}]
    write("o.parquet", [GOOD | {"input": row} for row in rows])
    assert pq.read_table("o.parquet")["input"].to_pylist() == [
        {"a": [0.5, 1.5], "b": ["0.5", "1.5"], "c": ["0.5"]},
        {"a": [2.0], "b": ["x"], "c": ["1.5", "true"]},
    ]


def test_failed_and_good_rows_have_the_same_keys_in_the_same_order():
    write("o.jsonl", [GOOD, FAILED])
    good, failed = map(json.loads, Path("o.jsonl").read_text().splitlines())
    keys = ["index", "input", "text", "finish_reason", "prompt_tokens", "output_tokens", "error"]
    assert list(good) == list(failed) == keys
    assert (good["error"], failed["error"], failed["text"]) == (None, ERROR, None)


def test_json_is_strict_and_each_row_is_one_line():
    text = "a\u2028b\x85\ud800é"
    write("o.jsonl", [{"text": text, "logprobs": [math.nan, -math.inf]}], Layout(logprobs=True))
    (line,) = Path("o.jsonl").read_text().splitlines()
    record = json.loads(line, parse_constant=pytest.fail)
    assert (record["text"], record["logprobs"]) == (text, [None, -1e308])


def test_a_csv_cell_stays_text_and_a_late_column_is_kept():
    late = {"input": {"late": "-5", "odd": "\ud800"}, "text": "@x\nb"}
    write("o.csv", [GOOD, FAILED, late], columns=["id", "prompt"])
    with Path("o.csv").open(newline="") as file:
        good, failed, last = csv.DictReader(file)
    assert (good["input.id"], good["text"], good["input.late"]) == ("007", "'=1+1", "")
    assert failed["error.message"] == ERROR["message"]
    assert (last["input.late"], last["input.odd"], last["text"]) == ("-5", "\\ud800", "'@x\nb")


def test_parquet_has_one_schema_whenever_the_first_failure_comes():
    write("good.parquet", [GOOD])
    write("late.parquet", [GOOD] * 10_000 + [FAILED])
    assert pq.read_schema("good.parquet") == pq.read_schema("late.parquet")
    assert pq.read_table("late.parquet")["error"][-1].as_py() == ERROR


@pytest.mark.parametrize(
    ("values", "stored"),
    [
        ([1, None, 2.5], [1.0, None, 2.5]),
        ([1, "007"], ["1", "007"]),
        ([2**60 + 1, 1], [2**60 + 1, 1]),
        ([2**60 + 1, 0.5], [str(2**60 + 1), "0.5"]),
        ([2**70, True], [str(2**70), "true"]),
        ([[], ["a"]], [[], ["a"]]),
        ([{"a": 1}, {"b": []}], [{"a": 1, "b": None}, {"a": None, "b": []}]),
        ([{}, None], ["{}", None]),
        ([{"a": 1}, [1]], ['{"a": 1}', "[1]"]),
        (["\ud800"], ["\\ud800"]),
    ],
)
def test_a_parquet_column_gets_a_type_that_holds_every_row(values, stored):
    write("o.parquet", [{"input": {"x": value}} for value in values])
    assert [cells["x"] for cells in pq.read_table("o.parquet")["input"].to_pylist()] == stored


def test_rows_with_no_input_columns_can_be_kept_in_parquet_when_columns_come():
    write("o.parquet", [{"input": {}, "error": ERROR}])
    assert write("o.parquet", [GOOD], keep_rows=1) == 2


def test_pandas_loads_every_format_with_its_failed_rows():
    loaders = {"o.jsonl": lambda name: pd.read_json(name, lines=True), "o.csv": pd.read_csv}
    for name, load in {**loaders, "o.parquet": pd.read_parquet}.items():
        write(name, [GOOD, FAILED])
        assert load(name)["text"].isna().tolist() == [False, True]


@pytest.mark.parametrize("name", NAMES)
def test_one_runs_output_is_the_next_ones_input(name):
    write(name, [GOOD])
    (row,) = Input([name], ReadOptions(), PromptOptions(template="{input.id} {input.prompt} {text}"))
    assert row.prompt == {"prompt": "007 a =1+1"}


@pytest.mark.parametrize("name", NAMES)
def test_continuing_a_file_gives_the_same_bytes_as_writing_it_at_once(name):
    records = [{**GOOD, "text": "'=a\r\nb", "parsed": "x"}, FAILED, {**GOOD, "input": {"new": 1}}]
    write(f"whole-{name}", records, Layout(parsed=True))
    write(name, records[:2], Layout(parsed=True))
    assert write(name, records[2:], Layout(parsed=True), keep_rows=2) == 3
    assert Path(name).read_bytes() == Path(f"whole-{name}").read_bytes()


@pytest.mark.parametrize("name", NAMES)
def test_an_exception_leaves_the_old_file_and_nothing_else(name):
    Path(name).write_text("old")
    with pytest.raises(KeyboardInterrupt), open_output(name, Layout()) as output:
        output.write(GOOD)
        raise KeyboardInterrupt
    assert [(path.name, path.read_text()) for path in Path().iterdir()] == [(name, "old")]


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("count", [1, 2000])
def test_a_disk_that_takes_no_more_is_an_error_that_names_the_file(name, count):
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.raises(PromptmillError, match=f"cannot write {name}: .*too large"):
        resource.setrlimit(resource.RLIMIT_FSIZE, (20, limits[1]))
        try:
            write(name, [GOOD] * count)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert list(Path().iterdir()) == []


def test_a_pipe_gets_json_lines_and_a_terminal_gets_harmless_text(capsys, monkeypatch):
    record = {**GOOD, "text": "\x1b[2J\x9bgone\r"}
    write(None, [record])
    assert json.loads(capsys.readouterr().out)["text"] == record["text"]
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    write(None, [record, FAILED])
    shown = capsys.readouterr().out
    assert "prompt: a\noutput: \\x1b[2J\\x9bgone\\r\n" in shown and f"error: {ERROR['message']}" in shown


def test_appending_keeps_the_lines_that_agree_and_writes_a_torn_one_again():
    with Appender("o.jsonl", Layout()) as first:
        first.write(GOOD)
    with Path("o.jsonl").open("a") as file:
        file.write('{"index": 1, "inp')
    with Appender("o.jsonl", Layout()) as second:
        second.write(GOOD)
        second.write(FAILED)
        assert [json.loads(line)["index"] for line in Path("o.jsonl").read_text().splitlines()] == [0, 1]
    with pytest.raises(UsageError, match="--order finished"):
        Appender("o.parquet", Layout())


def test_a_folder_gets_a_file_for_each_input_and_no_two_share_one():
    names = output_names("out/", ["d/x/a.csv", "d/y/a.csv", "d/b.txt.gz", "d/c.parquet"])
    assert list(names.values()) == ["out/x/a.csv", "out/y/a.csv", "out/b.jsonl", "out/c.parquet"]
    with pytest.raises(UsageError, match="both"):
        output_names("out/", ["a.json", "a.jsonl"])


@pytest.mark.parametrize(
    ("path", "cause"),
    [
        ("./in.jsonl", "also an input"),
        ("link.jsonl", "also an input"),
        ("./", "also an input"),
        ("gone/o.jsonl", "does not exist"),
        ("in.jsonl/", "not a folder"),
        ("o.xlsx", "end it in"),
        ("o.parquet", r"promptmill\[parquet\]"),
    ],
)
def test_an_output_that_cannot_work_is_refused_at_the_start(path, cause, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow.parquet", None)
    Path("in.jsonl").touch()
    Path("link.jsonl").symlink_to("in.jsonl")
    check_output("new/", ["in.jsonl"])
    with pytest.raises(UsageError, match=cause):
        check_output(path, ["in.jsonl"])


def test_embeddings_go_to_parquet_as_float32():
    write("o.parquet", [{"embedding": [0.5, -0.25]}, FAILED], Layout(embedding=True))
    column = pq.read_table("o.parquet")["embedding"]
    assert (str(column.type.value_type), column.to_pylist()) == ("float", [[0.5, -0.25], None])
