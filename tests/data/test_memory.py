"""What is held at once follows the rows' bytes, however large they are and however many columns they have."""

import tracemalloc

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from promptmill.data import Input, Layout, PromptOptions, ReadOptions, open_output
from promptmill.data.read import head
from promptmill.data.write import parquet as parquet_writer
from tests.support import write_rows

MIB = 2**20


def write(path, inputs, **options):
    with open_output(str(path), Layout(), **options) as output:
        for cells in inputs:
            output.write({"input": cells})


def peak_bytes(work):
    """Of Python's objects, which every row becomes."""
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.fixture
def row_groups(monkeypatch):
    """The bytes in memory of each row group that is written."""
    sizes, write_table = [], pq.ParquetWriter.write_table

    def measured(writer, table, *rest, **options):
        sizes.append(table.get_total_buffer_size())
        write_table(writer, table, *rest, **options)

    monkeypatch.setattr(pq.ParquetWriter, "write_table", measured)
    return sizes


@pytest.mark.parametrize("name", ["a.parquet", "a.jsonl", "a.csv"])
def test_large_rows_are_read_a_few_at_a_time(tmp_path, monkeypatch, name):
    monkeypatch.setattr(head, "HEAD_CHARS", MIB)
    prompts, path = [f"{number} " + "x" * (MIB // 2) for number in range(60)], tmp_path / name
    if name == "a.parquet":
        pq.write_table(pa.table({"prompt": prompts}), path)
    elif name == "a.jsonl":
        write_rows(path, prompts)
    else:
        path.write_text("\n".join(["prompt", *prompts]))

    def read():
        rows = Input([str(path)], ReadOptions(encoding="utf-8"), PromptOptions())
        assert all(row.prompt == {"prompt": prompt} for row, prompt in zip(rows, prompts, strict=True))

    assert peak_bytes(read) < 12 * MIB


def test_large_rows_are_carried_over_from_a_parquet_output_a_few_at_a_time(tmp_path, monkeypatch):
    monkeypatch.setattr(parquet_writer, "_ROW_GROUP_BYTES", MIB)
    write(tmp_path / "o.parquet", ({"prompt": f"{number} " + "x" * (MIB // 2)} for number in range(60)))
    assert peak_bytes(lambda: write(tmp_path / "o.parquet", [{"prompt": "more"}], keep_rows=60)) < 12 * MIB
    assert pq.read_metadata(tmp_path / "o.parquet").num_rows == 61


@pytest.mark.slow
def test_rows_with_many_different_columns_make_few_and_small_row_groups(tmp_path, row_groups):
    inputs = [{f"c{number % 3000}": number if number % 2 else str(number)} for number in range(20_000)]
    write(tmp_path / "o.parquet", inputs)
    assert len(row_groups) == 2 and max(row_groups) < 80 * MIB
    found = pq.read_table(tmp_path / "o.parquet", columns=["input.c2998", "input.c2999"]).to_pydict()
    assert found == {name: [cells.get(name) for cells in inputs] for name in ("c2998", "c2999")}


def test_the_empty_cells_of_rows_that_are_carried_over_make_no_more_row_groups(tmp_path, monkeypatch, row_groups):
    monkeypatch.setattr(parquet_writer, "_ROW_GROUP_BYTES", MIB // 4)
    write(tmp_path / "o.parquet", [{f"c{number}": number} for number in range(300)])
    write(tmp_path / "o.parquet", [{"c0": 1}], keep_rows=300)
    assert len(row_groups) == 2


def test_a_wide_table_has_the_types_and_values_of_a_narrow_one(tmp_path):
    inputs = [
        {"text": "a", "whole": 2**60, "real": 1, "flag": True, "list": [{"a": 1}], "object": {"a": [1], "b": "x"}},
        {"text": "a", "real": -0.5, "list": [{"b": "x"}, None], "object": {"c": {}}, "never": None, "mixed": 1},
        {"mixed": "one"},
        None,
    ]
    write(tmp_path / "narrow.parquet", inputs)
    write(tmp_path / "wide.parquet", inputs, columns=[f"c{number}" for number in range(300)])
    narrow, wide = (pq.read_table(tmp_path / name) for name in ("narrow.parquet", "wide.parquet"))
    assert wide["input"].is_null().to_pylist() == [False, False, False, True]
    assert wide.flatten().select(narrow.flatten().column_names).equals(narrow.flatten())
