"""Files whose rows could be garbled, merged or dropped without a word."""

import io

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from promptmill.data import read_small_file
from promptmill.data.read import head
from promptmill.data.read.parquet import open_parquet, small_batches
from promptmill.data.storage import HEAD_BYTES
from promptmill.errors import UsageError

GOOD_LINES = ["Une île près du château", "Schöne Größe für Bären"]
STRAY_BYTE = f"id,prompt\n1,{GOOD_LINES[0]}\n".encode() + b"2,Don\x92t go\n" + f"3,{GOOD_LINES[1]}\n".encode()
OPEN, CLOSE = '"Wait, said the guard', 'and so we did"'
JOINABLE = f"id\tprompt\n1\t{OPEN}\n2\tCount the sheep\n3\t{CLOSE}\n"


def parquet(**columns):
    pq.write_table(pa.table(columns), stream := io.BytesIO())
    return stream.getvalue()


@pytest.mark.parametrize("name", ["a.csv", "a.txt"])
def test_one_stray_byte_fails_its_row_and_garbles_no_other(results, name):
    first, bad, last = results(name, STRAY_BYTE)
    assert [first, last] == GOOD_LINES
    assert bad.startswith("line 3: ") and "--encoding" in bad


@pytest.mark.parametrize("encoding", ["cp1251", "gbk"])
def test_an_encoding_that_is_not_recognised_fails_its_rows_until_it_is_named(results, encoding):
    prompt = {"cp1251": "Сколько лет этому дереву", "gbk": "这棵树有多少年了。请用一句话回答这个问题。"}[encoding]
    content = f"prompt\n{prompt}\n".encode(encoding)
    with pytest.raises(UsageError, match="--encoding"):
        results("a.csv", content)
    assert results("a.csv", content, encoding=encoding) == [prompt]


@pytest.mark.parametrize("prompt", ["It costs 9 €", 'Fix <meta charset="windows-1252"> à la main'])
def test_utf8_that_would_also_decode_another_way_stays_utf8(results, tmp_path, prompt):
    assert results("a.csv", f"prompt\n{prompt}\n") == [prompt]
    (tmp_path / "template.txt").write_text(prompt)
    assert read_small_file(tmp_path / "template.txt") == prompt


@pytest.mark.parametrize(("encoding", "unit_bytes", "last"), [("utf-8", 1, "é"), ("utf-16-le", 2, "😀")])
def test_a_character_across_the_end_of_the_head_does_not_change_the_encoding(results, encoding, unit_bytes, last):
    start = ("Name a river in Spain\n" * 10_000)[: HEAD_BYTES // unit_bytes - 1]
    assert results("a.txt", f"{start}{last}\n".encode(encoding))[-1].endswith(last)


def test_the_quotes_of_a_tsv_that_quotes_nothing_are_text(open_input):
    rows = open_input("a.tsv", JOINABLE + '4\tA 3" nail\n5\t"Halt"\n')
    assert [row.prompt["prompt"] for row in rows] == [OPEN, "Count the sheep", CLOSE, 'A 3" nail', '"Halt"']
    assert "--quoting csv" in rows.notes[-1]


def test_a_tsv_that_reads_both_ways_is_refused_until_the_option_settles_it(results):
    with pytest.raises(UsageError, match=r"line 2: .*--quoting none.*--quoting csv"):
        results("a.tsv", JOINABLE)
    assert results("a.tsv", JOINABLE, quoting="none") == [OPEN, "Count the sheep", CLOSE]
    assert results("a.tsv", JOINABLE, quoting="csv") == [f"{OPEN[1:]}\n2\tCount the sheep\n3\t{CLOSE[:-1]}"]


def test_a_tsv_of_one_column_with_bare_quotes_merges_no_rows(results):
    prompts = [OPEN, CLOSE, 'A 3" nail']
    with pytest.raises(UsageError, match="--quoting none"):
        results("a.tsv", "\n".join(["prompt", *prompts]))
    assert results("a.tsv", "\n".join(["prompt", *prompts]), quoting="none") == prompts


def test_far_down_such_a_quote_fails_its_row_and_swallows_no_other(results):
    header, _, rest = JOINABLE.partition("\n")
    bad, *after = results("a.tsv", f"{header}\n" + "0\tplain\n" * 300 + rest)[300:]
    assert bad.startswith("line 302: ") and "--quoting none" in bad
    assert after == ["Count the sheep", CLOSE]


@pytest.mark.parametrize("columns", [["prompt"], ["id", "prompt"], ["prompt", "id"], ["id", "prompt", "topic"]])
@pytest.mark.parametrize(
    "cell", ["two\nlines", 'she said "go"\n\nand left', "def f():\n\tx = 1\n\treturn x", '"Halt"', "a\tb"]
)
def test_a_tsv_from_pandas_keeps_its_quoted_cells(results, columns, cell):
    frame = pd.DataFrame({"id": [1, 2], "prompt": [cell, "next"], "topic": "t"})[columns]
    assert results("a.tsv", frame.to_csv(sep="\t", index=False)) == [cell, "next"]


def test_cells_copied_from_excel_have_quotes_only_around_several_lines(results):
    assert results("a.tsv", 'id\tprompt\n1\t"two\nlines"\n2\tA 3" nail\n') == ["two\nlines", 'A 3" nail']


def test_quotes_can_be_text_under_any_delimiter(results):
    assert results("a.csv", JOINABLE.replace("\t", "|"), quoting="none") == [OPEN, "Count the sheep", CLOSE]


@pytest.mark.parametrize("others", [{}, {"id": [1, None, 3]}])
@pytest.mark.parametrize("options", [{}, {"template": "{prompt}"}])
def test_a_parquet_row_of_nulls_fails_in_its_place(open_input, others, options):
    rows = list(open_input("a.parquet", parquet(prompt=["x", None, "y"], **others), **options))
    assert [(row.index, row.prompt) for row in rows] == [(0, {"prompt": "x"}), (1, None), (2, {"prompt": "y"})]
    assert rows[1].error.startswith("row 2: ")


def test_nulls_at_the_top_of_a_parquet_file_do_not_refuse_a_template(results):
    assert results("a.parquet", parquet(word=[None] * 150 + ["x"]), template="Say {word}")[150] == "Say x"


@pytest.mark.parametrize("name", ["a.csv", "a.tsv"])
def test_the_empty_cell_of_a_lone_column_fails_in_its_place(results, name):
    content = pd.DataFrame({"prompt": ["x", None, "y"]}).to_csv(index=False)
    assert results(name, content + "\n\n") == ["x", "line 3: the prompt is empty", "y"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"])
def test_each_usual_encoding_is_recognised(results, encoding):
    assert results("a.txt", "\n".join(GOOD_LINES).encode(encoding)) == GOOD_LINES


def test_large_parquet_rows_come_singly_even_if_they_repeat_and_small_ones_come_together():
    def batch_rows(values):
        return [batch.num_rows for batch in small_batches(open_parquet(io.BytesIO(parquet(prompt=values))))]

    assert batch_rows(["x" * 2**20] * 10) == [1] * 10
    assert max(batch_rows(["x"] * 1000)) == 64


@pytest.mark.parametrize(("name", "line"), [("a.jsonl", '{"prompt": "%s"}\n'), ("a.csv", "%s\n")])
def test_the_look_at_a_files_first_rows_ends_early_if_they_are_large(open_input, monkeypatch, name, line):
    monkeypatch.setattr(head, "HEAD_CHARS", 1000)
    taken, take_head = [], head.take_head
    for module in ("source", "csv"):
        monkeypatch.setattr(
            f"promptmill.data.read.{module}.take_head", lambda *given: taken.append(take_head(*given)) or taken[-1]
        )
    assert len(list(open_input(name, line % "prompt" + line % ("x" * 600) * 300))) >= 300
    assert {len(items) for items in taken} <= {2, 3}
