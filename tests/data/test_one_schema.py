"""Parquet files whose writers knew nothing of each other end up with one schema."""

import io
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from promptmill.data import Flat, Layout, open_output
from promptmill.data.write.one_schema import OneSchema


def write(path, inputs, layout):
    with open_output(str(path), layout) as output:
        for index, cells in enumerate(inputs):
            output.write({"index": index, "input": cells})
    return str(path)


def loaded_together(folder, inputs_by_file, layout):
    paths = [write(folder / f"{number}.parquet", inputs, layout) for number, inputs in enumerate(inputs_by_file)]
    schema = OneSchema(paths)
    for path in schema.differing:
        schema.rewrite(path, stream := io.BytesIO())
        Path(path).write_bytes(stream.getvalue())
    assert len({pa.struct(pq.read_schema(path)) for path in paths}) == 1 and not OneSchema(paths).differing
    return pq.read_table(folder)


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        (1, 0.5, [1.0, 0.5]),
        (None, 7, [None, 7]),
        (7, "x", ["7", "x"]),
        (2**60 + 1, 0.5, [str(2**60 + 1), "0.5"]),
        ([], [1], [[], [1]]),
        ({}, {"a": 1}, [{"a": None}, {"a": 1}]),
        ([{"a": 1}], [{"b": True}], [[{"a": 1, "b": None}], [{"a": None, "b": True}]]),
        ({"a": [1]}, "x", ['{"a": [1]}', "x"]),
    ],
)
def test_a_column_gets_the_type_that_holds_every_files_cells(tmp_path, first, second, expected):
    table = loaded_together(tmp_path, [[{"cell": first}], [{"cell": second, "more": 1}], []], Layout())
    assert table["input"].to_pylist() == [{"cell": expected[0], "more": None}, {"cell": expected[1], "more": 1}]


def test_rows_with_no_cells_and_very_many_columns_fit_in_too(tmp_path):
    wide = {f"c{number}": number for number in range(300)}
    table = loaded_together(tmp_path, [[{}], [wide], [{"c0": 0.5}]], Layout())
    nothing, full, half = table["input"].to_pylist()
    assert (nothing, full, half) == (None, wide, dict.fromkeys(wide) | {"c0": 0.5})


def test_files_that_agree_are_left_alone(tmp_path):
    paths = [write(tmp_path / name, [{"id": cell}], Layout()) for name, cell in (("a.pq", "x"), ("b.pq", None))]
    assert not OneSchema(paths).differing


NAMES = st.sampled_from("abc")
LEAVES = st.none() | st.booleans() | st.integers(0, 9) | st.sampled_from([2**60, 0.5, "x"])
CELLS = st.recursive(LEAVES, lambda inner: st.lists(inner, max_size=2) | st.dictionaries(NAMES, inner), max_leaves=4)


def filled_cells(table):
    return {name: [cell is not None for cell in table[name].to_pylist()] for name in table.column_names}


@settings(max_examples=40, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck))
@given(files=st.lists(st.lists(st.dictionaries(NAMES, CELLS), max_size=2), min_size=2, max_size=3))
def test_the_schema_is_that_of_one_file_with_all_the_rows(tmp_path_factory, files):
    layout = Layout(flat=Flat(is_returned=True))
    together = loaded_together(tmp_path_factory.mktemp("apart"), files, layout)
    rows = [cells for inputs in files for cells in inputs]
    one = pq.read_table(write(tmp_path_factory.mktemp("one") / "all.parquet", rows, layout))
    assert together.schema.equals(one.schema) and filled_cells(together) == filled_cells(one)
