import csv
import datetime
import decimal
import gzip
import io
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from promptmill.data.read import text
from promptmill.errors import UsageError

PROMPTS = ["Un café, s'il vous plaît", "Grüße; bitte"]
A, B = PROMPTS
LINES = "".join(json.dumps({"prompt": prompt}, ensure_ascii=False) + "\n" for prompt in PROMPTS)
TABLE = f'id,prompt\n007,"{A}"\n008,{B}\n'
ROWS = [{"prompt": prompt} for prompt in PROMPTS]

seeded = settings(
    max_examples=60, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)


def parquet_bytes(table):
    pq.write_table(table, stream := io.BytesIO())
    return stream.getvalue()


SAVED_AS = {
    "a byte-order mark": lambda content: content.encode("utf-8-sig"),
    "UTF-16": lambda content: content.encode("utf-16"),
    "UTF-16 with no mark": lambda content: content.encode("utf-16-le"),
    "CRLF": lambda content: content.replace("\n", "\r\n"),
    "CR": lambda content: content.replace("\n", "\r"),
    "blank lines": lambda content: "\n" + content.replace("\n", "\n\n"),
    "no final newline": str.rstrip,
    "gzip": lambda content: gzip.compress(content.encode()),
}
CLEAN = {"a.jsonl": LINES, "a.json": json.dumps(ROWS, indent=2), "a.csv": TABLE, "a.txt": f"{A}\n{B}\n"}


@pytest.mark.parametrize("way", SAVED_AS)
@pytest.mark.parametrize("name", CLEAN)
@pytest.mark.parametrize("has_extension", [True, False])
def test_a_file_as_people_save_it_reads_as_the_clean_one(results, name, way, has_extension):
    assert results(name if has_extension else "data", SAVED_AS[way](CLEAN[name])) == PROMPTS


@pytest.mark.parametrize(
    "content",
    [
        LINES,
        json.dumps(ROWS),
        json.dumps(PROMPTS),
        json.dumps({"data": ROWS, "version": 1}),
        json.dumps({"prompt": {"0": A, "1": B}}),
        json.dumps({"0": ROWS[0], "1": ROWS[1]}),
        json.dumps({"columns": ["prompt"], "index": [0, 1], "data": [[A], [B]]}),
        "\n".join(json.dumps(row, indent=2) for row in ROWS),
        "\n".join(map(json.dumps, PROMPTS)),
        "".join(map(json.dumps, ROWS)),
        "".join(f"\ufeff{json.dumps(row)}\n" for row in ROWS),
        f"[\n{json.dumps(ROWS[0])},\n{json.dumps(ROWS[1])}\n]",
        f"[{json.dumps(ROWS[0])},\n{json.dumps(ROWS[1])}]",
    ],
)
def test_json_is_read_in_each_of_its_forms(results, content):
    assert results("a.json", content) == PROMPTS


@pytest.mark.parametrize(
    "content",
    [json.dumps(ROWS), json.dumps(PROMPTS, indent=2), json.dumps(ROWS[0], indent=2), json.dumps({"data": ROWS})],
)
def test_a_document_that_is_named_as_json_lines_is_refused_with_the_option_that_reads_it(results, content):
    with pytest.raises(UsageError, match="one JSON document, and not JSON Lines; give --format json"):
        results("a.jsonl", content)
    assert results("a.jsonl", content, format="json")[0] == A


@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "a.csv"])
def test_a_markdown_fence_around_data_is_refused(results, name):
    with pytest.raises(UsageError, match="Markdown fence"):
        results(name, f"```\n{CLEAN[name]}\n```\n")


@pytest.mark.parametrize(
    "bad", ["null", "[1]", '{"prompt": "cut', "{", "words", "[" * 100_000, '{"a": ' + "9" * 5000 + "}"], ids=len
)
@pytest.mark.parametrize("position", [0, 1, 2])
def test_a_bad_json_line_fails_alone_with_its_number(results, bad, position):
    lines = LINES.splitlines()
    lines.insert(position, bad)
    found = results("a.jsonl", "\n".join(lines))
    assert found.pop(position).startswith(f"line {position + 1}: ")
    assert found == PROMPTS


def test_bad_lines_at_the_start_do_not_make_json_lines_a_document(results):
    assert results("a.jsonl", '{"prompt": "cu\n{"prom\n' + LINES)[2:] == PROMPTS


def test_one_bad_byte_in_json_fails_its_row_and_garbles_no_other(results):
    found = results("a.jsonl", b'{"prompt": "\xe9"}\n' + LINES.encode())
    assert "line 1" in found[0] and "--encoding" in found[0]
    assert found[1:] == PROMPTS


def test_deep_nesting_fails_its_row(results):
    found = results("a.jsonl", LINES + '{"prompt": "a", "x": ' + "[" * 200 + "]" * 200 + "}\n")
    assert "nested more than 64" in found[2]


def test_a_long_line_fails_alone_and_a_long_document_is_refused(results, monkeypatch):
    monkeypatch.setattr(text, "MAX_CHARS", 100)
    assert results("a.txt", f"a\n{'x' * 500}\nb") == ["a", "line 2: the line is longer than 100 characters", "b"]
    for indent in (None, 2):
        with pytest.raises(UsageError, match="JSON Lines has no such limit"):
            results("a.json", json.dumps(ROWS * 9, indent=indent))


def test_unicode_line_separators_end_no_line(results):
    prompt = "a\u2028b\x85c\x0cd"
    assert results("a.txt", prompt) == results("a.csv", f"prompt\n{prompt}") == [prompt]
    assert results("a.jsonl", json.dumps({"prompt": prompt}, ensure_ascii=False)) == [prompt]


@pytest.mark.parametrize(
    "content",
    [
        f'id;prompt\n007;{A}\n008;"{B}"\n',
        f"id\tprompt\n007\t{A}\n008\t{B}\n",
        f"sep=|\nid|prompt\n007|{A}\n008|{B}\n",
        TABLE.encode("cp1252"),
        "Questions for Monday\n\n" + TABLE,
        "Prompt\n" + TABLE,
        "Questions,\n,\n" + TABLE + ",\n",
        "Exported,today\n\n" + TABLE,
        "#TYPE System.Management.Automation.PSCustomObject\n" + TABLE,
        TABLE.replace("prompt", "Prompt "),
        f'id, prompt\n007, "{A}"\n008, {B}\n',
        TABLE.replace("\n", ",,\n"),
        f'id,prompt\n007,"{A}"\n\ufeffid,prompt\n008,{B}\n',
    ],
)
def test_a_table_from_a_spreadsheet_keeps_its_prompts_and_its_ids(open_input, content):
    rows = list(open_input("a.csv", content))
    assert [row.prompt for row in rows] == ROWS
    assert [row.input["id"] for row in rows] == ["007", "008"]


def test_an_encoding_other_than_utf8_is_announced_and_can_be_named(open_input, results):
    assert "--encoding" in open_input("a.csv", TABLE.encode("cp1252")).notes[-1]
    assert results("a.txt", "привет".encode("cp1251"), encoding="cp1251") == ["привет"]


def test_a_bad_byte_among_utf8_fails_its_row_and_garbles_no_other(results):
    found = results("a.csv", b"text\n" + b"plain words\n" * 50 + b"caf\xc3\xa9 au lait\nbad \xe9 byte\n")
    assert found[-2] == "caf\xe9 au lait" and found[-1].startswith("line 53: some bytes")


def test_a_bad_byte_after_the_head_fails_its_row(results):
    found = results("a.csv", b"id,prompt\n" + b"1,plain words\n" * 20_000 + b'2,"caf\xe9"\n3,end\n')
    assert found[-2].startswith("line 20002: some bytes") and found[-1] == "end"


def test_a_huge_cell_of_many_lines_is_one_row_and_later_lines_keep_their_numbers(open_input):
    cell = "some, words\n" * 12_500
    first, second = open_input("a.csv", f'id,prompt\n1,"{cell}"\n2,next\n')
    assert (first.prompt["prompt"], first.line, second.line) == (cell, 2, 12_503)


def test_commas_in_a_table_of_one_column_are_text(results):
    assert results("a.csv", 'prompt\nyes, or no\n"a, b"\nplain\n') == ["yes, or no", "a, b", "plain"]


def test_the_index_that_pandas_saves_is_not_a_prompt(results):
    assert results("a.csv", ",review\n0,good\n1,bad\n") == ["good", "bad"]


def test_a_value_that_looks_like_a_column_name_is_not_taken_for_the_header(results):
    with pytest.raises(UsageError, match="'id', 'kind', 'body'"):
        results("a.csv", "id,kind,body\n1,image,x\n2,text,y\n3,text,z\n")


def test_rows_with_too_many_or_too_few_cells_or_an_open_quote_fail_alone(results):
    found = results("a.csv", 'id,prompt\n1,a\n2,b,c\n3\n4,"open\n5,d\n6,"e"\n7,"end\n8,f\n')
    assert [item[:6] for item in found] == ["a", "line 3", "line 4", "line 5", "d", "e", "line 8", "f"]


def test_a_tsv_cell_may_start_with_a_quotation(results):
    assert results("a.tsv", 'id\tprompt\n1\t"Hi" she said\n2\tb\n') == ['"Hi" she said', "b"]


def test_prompts_that_resemble_other_formats_stay_text(results):
    prompts = ["[INST] Read this long text, question it [/INST]", "Hello, world", '"Quoted"']
    assert results("a.txt", "\n".join(prompts)) == prompts


@pytest.mark.parametrize(
    ("name", "content", "advice"),
    [
        ("a.csv", "What is the capital of Peru?\nName a colour\n", "--format text"),
        ("a.csv", "prompt,prompt\na,b\n", "two columns"),
        ("a.xlsx", b"PK\x03\x04rest", "save the sheet as CSV"),
        ("a.parquet", "version https://git-lfs.github.com/spec/v1", "git lfs pull"),
        ("a.parquet", b"PAR1\x15cut", "a.parquet: cannot be read"),
        ("a.jsonl", TABLE, "--format"),
        ("a.json", '[\n  {"prompt": "a"},\n  {"prompt": ', "line 3"),
        ("a.jsonl.gz", gzip.compress(LINES.encode())[:-12], "a.jsonl.gz: cannot be read"),
    ],
)
def test_a_file_that_cannot_be_read_safely_is_refused_with_the_cause(open_input, name, content, advice):
    with pytest.raises(UsageError, match=advice):
        open_input(name, content)


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_parquet_values_become_json_values_and_binary_columns_are_left_out(open_input, pack):
    columns = {
        "prompt": ["a"],
        "day": [datetime.date(2024, 1, 2)],
        "price": [decimal.Decimal("1.50")],
        "nested": [{"at": datetime.date(2024, 1, 3)}],
        "tags": pa.array([[("k", 1)]], pa.map_(pa.string(), pa.int8())),
        "blob": [{"bytes": b"\x00"}],
    }
    (row,) = open_input("a.parquet", pack(parquet_bytes(pa.table(columns))))
    assert row.where == "row 1"
    assert row.input == {
        "prompt": "a",
        "day": "2024-01-02",
        "price": "1.50",
        "nested": {"at": "2024-01-03"},
        "tags": {"k": 1},
    }


cells = st.text(st.sampled_from(list("ab ,;\t|\"'\n{}[]\\é\u2028\x85中=")), max_size=12)
tables = st.lists(st.fixed_dictionaries({"id": cells, "prompt": cells.map("p{}".format)}), min_size=1, max_size=6)


@seeded
@given(tables, st.sampled_from(",;\t|"), st.sampled_from(["utf-8-sig", "utf-16"]), st.booleans())
def test_any_table_that_the_csv_module_writes_is_read_back(open_input, rows, delimiter, encoding, quote_all):
    quoting = csv.QUOTE_ALL if quote_all else csv.QUOTE_MINIMAL
    writer = csv.DictWriter(stream := io.StringIO(), ["id", "prompt"], delimiter=delimiter, quoting=quoting)
    writer.writeheader()
    writer.writerows(rows)
    # Lines of one cell that each have a tab could also be rows, so such a file needs the option.
    quoting = "csv" if delimiter == "\t" and any("\t" in cell for row in rows for cell in row.values()) else None
    assert [row.input for row in open_input("a.csv", stream.getvalue().encode(encoding), quoting=quoting)] == rows


@seeded
@given(tables, st.sampled_from([None, 0, 2]), st.booleans(), st.booleans())
def test_any_rows_that_the_json_module_writes_are_read_back(open_input, rows, indent, as_array, escaped):
    values = [rows] if as_array else rows
    content = "\n".join(json.dumps(value, indent=indent, ensure_ascii=escaped) for value in values)
    assert [row.input for row in open_input("a.json", content)] == rows


@seeded
@given(st.binary(max_size=60), st.sampled_from(list(CLEAN)), st.integers(0, 60))
def test_damage_gives_rows_or_a_refusal_and_never_another_exception(open_input, damage, name, position):
    clean = CLEAN[name].encode()
    try:
        rows = list(open_input(name, clean[:position] + damage + clean[position:]))
    except UsageError as error:
        assert name in str(error) and "cannot be read" not in str(error)
    else:
        assert all((row.prompt is None) != (row.error is None) for row in rows)


def test_a_prompt_that_holds_a_column_name_does_not_become_the_header(results):
    assert results("a.csv", "prompt\nRead this, text\nFix, this\n") == ["Read this, text", "Fix, this"]
    assert results("a.csv", "review\ngood\ntext\nbad\n") == ["good", "text", "bad"]
    assert results("a.csv", "My list\nMonday\nprompt\na\n") == ["a"]


def test_an_unknown_sole_header_is_announced(open_input):
    assert "'Hello' is taken as a header" in open_input("a.csv", "Hello\nGoodbye\n").notes[-1]


def test_a_single_row_with_a_list_is_not_taken_for_a_list_of_rows(results):
    assert results("a.jsonl", '{"ask": "x", "items": ["a", "b"]}\n', column="ask") == ["x"]


def test_a_lone_columns_name_may_also_be_one_of_its_rows(open_input):
    rows = open_input("a.csv", "word\napple\nword\npear\n", column="word")
    assert [row.prompt["prompt"] for row in rows] == ["apple", "word", "pear"]
