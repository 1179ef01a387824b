"""A column that goes from Arrow to Parquet keeps its type and its values."""

import io
import json
from decimal import Decimal

import datasets
import pandas
import polars
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from promptmill.data.write import parquet as parquet_writer
from promptmill.data.write.reading_back import read_output
from tests.support import read_rows

INT32, INT64 = st.integers(-(2**31), 2**31 - 1), st.integers(-(2**62), 2**62)
WORDS = st.text(max_size=20)
# Each type, with its values. Times are given as counts, which reach far beyond Python's years.
LEAVES = {
    pa.null(): st.none(),
    pa.bool_(): st.booleans(),
    pa.int8(): st.integers(-128, 127),
    pa.int64(): INT64,
    pa.uint64(): st.integers(0, 2**64 - 1),
    pa.float16(): st.floats(width=16, allow_nan=False),
    pa.float32(): st.floats(width=32, allow_nan=False),
    pa.string(): WORDS,
    pa.large_string(): WORDS,
    pa.string_view(): WORDS,
    pa.binary(): st.binary(max_size=5),
    pa.binary(3): st.binary(min_size=3, max_size=3),
    pa.date32(): INT32,
    pa.time32("ms"): st.integers(0, 86_399_999),
    pa.time64("ns"): st.integers(0, 86_399 * 10**9),
    pa.duration("s"): INT64,
    pa.duration("ns"): INT64,
    pa.timestamp("ms"): INT64,
    pa.timestamp("ns"): INT64,
    pa.timestamp("us", "Europe/Oslo"): INT64,
    pa.decimal128(20, 4): st.integers(-(10**19), 10**19).map(lambda digits: Decimal(digits).scaleb(-4)),
    pa.dictionary(pa.int32(), pa.string()): WORDS,
}


def nested(inner):
    def as_list(pair):
        return pa.list_(pair[0]), st.lists(st.none() | pair[1], max_size=2)

    def as_map(pair):
        entries = st.dictionaries(INT32, st.none() | pair[1], max_size=2)
        return pa.map_(pa.int32(), pair[0]), entries.map(lambda each: list(each.items()))

    def as_struct(fields):
        values = {name: st.none() | values for name, (_, values) in fields.items()}
        return pa.struct({name: kind for name, (kind, _) in fields.items()}), st.fixed_dictionaries(values)

    fields = st.dictionaries(st.sampled_from("abc"), inner, min_size=1)
    return inner.map(as_list) | inner.map(as_map) | fields.map(as_struct)


@st.composite
def tables(draw):
    rows = draw(st.integers(1, 5))
    columns = {"prompt": pa.array([f"row {number}" for number in range(rows)])}
    kinds = st.recursive(st.sampled_from(list(LEAVES.items())), nested, max_leaves=3)
    for number, (kind, values) in enumerate(draw(st.lists(kinds, min_size=3, max_size=6))):
        columns[f"c{number}"] = pa.array(draw(st.lists(st.none() | values, min_size=rows, max_size=rows)), kind)
    return pa.table(columns)


def through_parquet(table):
    """As Arrow itself stores it. Parquet numbers a dictionary's values anew, for one."""
    file = io.BytesIO()
    pq.write_table(table, file)
    return pq.read_table(file)


async def adds_a_column(llm, row):
    return row | {"added": 1}


@settings(max_examples=15, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck))
@given(table=tables(), fn=st.sampled_from([adds_a_column, "{prompt}"]), is_file=st.booleans())
def test_a_table_of_any_types_comes_back_the_same(pool, tmp_path_factory, table, fn, is_file):
    folder = tmp_path_factory.mktemp("types")
    pq.write_table(table, folder / "in.parquet")
    result = pool.map(fn, folder / "in.parquet" if is_file else table, output=folder / "out.parquet")
    assert not result.failed
    for written in (pq.read_table(folder / "out.parquet"), result.to_arrow()):
        assert written.column_names[1 : 1 + table.num_columns] == table.column_names
        assert written.select(table.column_names).equals(through_parquet(table))


def numbered(first, count):
    numbers = range(first, first + count)
    return pa.table(
        {
            "prompt": [str(number) for number in numbers],
            "blob": [b"\xff%d" % number for number in numbers],
            "took": pa.array(numbers, pa.duration("ns")),
            "small": pa.array(numbers, pa.int16()),
            "kind": pa.array([f"kind {number % 3}" for number in numbers]).dictionary_encode(),
        }
    )


def test_cells_stay_with_their_rows_where_rows_are_dropped_repeated_and_sharded(pool, tmp_path, monkeypatch):
    async def some_twice(llm, row):
        for _ in range(int(row["prompt"]) % 3):
            yield {"small": "mine"}

    monkeypatch.setattr(parquet_writer, "_ROW_GROUP_ROWS", 50)
    for name, first in (("a", 0), ("b", 200)):
        pq.write_table(numbered(first, 200), tmp_path / f"{name}.parquet")
    pool.map(some_twice, [tmp_path / "a.parquet", tmp_path / "b.parquet"], output=f"{tmp_path}/out/", shard=(1, 2))
    written = pq.read_table(tmp_path / "out")
    expected = numbered(0, 400).take([number for number in range(1, 400, 2) for _ in range(number % 3)])
    assert written.select(["blob", "took", "kind"]).to_pylist() == expected.select([1, 2, 4]).to_pylist()
    assert set(written["small"].to_pylist()) == {"mine"}


@pytest.mark.parametrize("shard", [(0, 1), (0, 2), (1, 2)])
def test_cells_stay_with_their_rows_after_a_damaged_file(pool, tmp_path, shard):
    paths = [tmp_path / f"{name}.parquet" for name in "abcde"]
    for path in paths:
        path.write_bytes(b"PAR1 and no more")
    pq.write_table(numbered(1, 2), paths[1])
    pq.write_table(numbered(4, 3), paths[3])
    pool.map("{prompt}", paths, output=tmp_path / "out.parquet", shard=shard)
    blobs = [None if index in (0, 3, 7) else b"\xff%d" % index for index in range(8)]
    assert pq.read_table(tmp_path / "out.parquet")["blob"].to_pylist() == blobs[shard[0] :: shard[1]]


@pytest.mark.parametrize("flags", [[], ["--flat"]])
def test_a_run_keeps_them_too_when_it_is_continued(pool, shell, flags):
    for count in (2, 4):
        pq.write_table(numbered(1, count), shell.folder / "in.parquet")
        shell.call("run", "in.parquet", "-o", "out.parquet", "--broker", pool.address, *flags)
        written = pq.read_table(shell.folder / "out.parquet")
        inputs = written if flags else pa.Table.from_struct_array(written["input"])
        assert inputs.select(numbered(1, count).column_names).equals(through_parquet(numbered(1, count)))


@pytest.mark.parametrize("make", [polars.from_arrow, datasets.Dataset, pa.Table.to_reader, pa.Table.to_pandas])
def test_each_kind_of_table_keeps_them(pool, make):
    table = numbered(0, 300).drop_columns("kind").append_column("words", pa.array([["a long word" * 3]] * 300))
    written = pool.map("{prompt}", make(table)).to_arrow()
    assert written.select(table.column_names).cast(table.schema).equals(table)
    assert (written["took"].type, written["small"].type) == (pa.duration("ns"), pa.int16())


def test_a_column_that_parquet_cannot_hold_is_written_as_its_values(pool):
    table = pa.table({"prompt": ["a"], "nothing": pa.array([{}], pa.struct([]))})
    assert pool.map("{prompt}", table).to_arrow()["nothing"].to_pylist() == ["{}"]


def test_a_far_date_inside_a_cell_becomes_text_and_leaves_the_other_rows_alone(pool, shell):
    meta = pa.array([{"at": 0}, {"at": 1_900_000_000_000_000}], pa.struct([("at", pa.timestamp("ms"))]))
    pq.write_table(pa.table({"prompt": ["a", "b"], "meta": meta}), shell.folder / "in.parquet")
    near, far = read_rows(shell.call("run", "in.parquet", "--broker", pool.address).stdout)
    assert (near["input"]["meta"], far["text"]) == ({"at": "1970-01-01 00:00:00"}, "b")
    assert isinstance(far["input"]["meta"]["at"], str)
    shell.call("run", "in.parquet", "-o", "out.parquet", "--broker", pool.address)
    _, read_back = read_output(str(shell.folder / "out.parquet"))
    assert read_back["input"] == far["input"]


FRAMES = {
    "sorted": lambda frame: frame.sort_values("q"),
    "consecutive ids": lambda frame: frame.set_axis(pandas.RangeIndex(101, 104, name="id")),
    "other ids": lambda frame: frame.assign(id=[7, 3, 9]).set_index("id"),
    "unnamed": lambda frame: frame.set_axis(["doc-7", "doc-9", "doc-1"]),
    "repeated": lambda frame: frame.set_axis([5, 5, 2]),
    "two levels": lambda frame: frame.assign(a=[2, 1, 1], b=list("xyz")).set_index(["a", "b"]),
}


@pytest.mark.parametrize("kind", FRAMES)
def test_answers_that_are_assigned_back_land_on_their_own_rows(pool, kind):
    frame = FRAMES[kind](pandas.DataFrame({"q": ["c", "a", "b"]}))
    result = pool.map("{q}", frame)
    for each in (result, pool.map("{text}", result), pool.map("{prompt}", frame["q"])):
        assert list(frame.assign(text=each.to_pandas()["text"])["text"]) == list(frame["q"])
    if "ids" in kind:
        assert list(result.to_pandas().merge(frame, on="id")["id"]) == list(frame.index)
    if kind == "unnamed":
        assert "doc-7" in json.dumps(next(iter(result)))


def test_a_dropped_row_leaves_its_label_out_and_a_missing_cell_fails_alone(pool):
    async def not_a(llm, row):
        return None if row["q"] == "a" else row["q"]

    frame = pandas.DataFrame({"q": ["c", "a", "b"]}, index=[9, 8, 7])
    assert pool.map(not_a, frame).to_pandas()["result"].to_dict() == {9: "c", 7: "b"}
    missing, fine = pool.map("Q: {x}", [{"x": pandas.NA}, {"x": "ok"}])
    assert "has no value" in missing["error"]["message"] and fine["text"] == "Q: ok"


def test_keys_that_vary_by_row_are_written_only_where_they_are(pool, tmp_path):
    async def own_key(llm, row):
        return {row["prompt"]: 1}

    result = pool.map(own_key, [f"k{number}" for number in range(40)], output=tmp_path / "out.jsonl")
    expected = [{"index": number, "prompt": f"k{number}", f"k{number}": 1, "error": None} for number in range(40)]
    assert read_rows(tmp_path / "out.jsonl") == list(result) == expected
    assert result.to_arrow().column_names == ["index", "prompt", *(f"k{number}" for number in range(40)), "error"]
