"""A folder of compressed files, to a folder of another format."""

import json

import datasets
import pandas
import polars
import pyarrow as pa
import pyarrow.parquet as pq

from promptmill.data.compression import zstd_module
from tests.support import read_rows

CORPUS = {
    "a": [{"prompt": "one", "score": 1, "meta": None}],
    "b": [{"prompt": "two", "score": 0.5, "meta": {"tags": ["x"]}}],
    "c": [{"prompt": "three", "late": True}],
}


def packed(rows):
    return zstd_module().compress("".join(json.dumps(row) + "\n" for row in rows).encode())


def save(folder, corpus):
    (folder / "in").mkdir(exist_ok=True)
    for name, rows in corpus.items():
        (folder / "in" / f"{name}.jsonl.zst").write_bytes(packed(rows))


def test_json_lines_become_parquet_files_that_load_as_one_data_set(pool, shell, tmp_path_factory):
    command, out = (
        ["run", "in", "-o", "out/", "--output-format", "parquet", "--broker", pool.address],
        shell.folder / "out",
    )
    save(shell.folder, {"a": CORPUS["a"]})
    shell.call(*command)
    save(shell.folder, CORPUS)
    shell.call(*command)

    rows = pq.read_table(out).to_pylist()
    assert [row["text"] for row in rows] == ["one", "two", "three"]
    assert [row["input"] for row in rows] == [
        {"prompt": "one", "score": 1.0, "meta": None, "late": None},
        {"prompt": "two", "score": 0.5, "meta": {"tags": ["x"]}, "late": None},
        {"prompt": "three", "score": None, "meta": None, "late": True},
    ]
    cache = str(tmp_path_factory.mktemp("cache"))
    assert datasets.Dataset.from_parquet(f"{out}/*.parquet", cache_dir=cache).to_list() == rows
    assert polars.read_parquet(f"{out}/*.parquet").to_dicts() == rows and len(pandas.read_parquet(out)) == 3

    before = [path.read_bytes() for path in sorted(out.glob("*.parquet"))]
    assert "has changed" not in shell.call(*command).stderr
    assert [path.read_bytes() for path in sorted(out.glob("*.parquet"))] == before


def test_a_functions_columns_are_the_same_in_every_file(pool, tmp_path):
    async def measured(llm, row):
        return {"found": {"one": [], "two": [2]}[row["prompt"]]}

    save(tmp_path, CORPUS)
    assert len(pool.map(measured, tmp_path / "in", output=f"{tmp_path}/out/", output_format="parquet").failed) == 1
    table = pq.read_table(tmp_path / "out")
    assert (table["found"].type, table["found"].to_pylist()) == (pa.list_(pa.int64()), [[], [2], None])


def test_another_format_pays_for_no_answer_again(pool, shell):
    save(shell.folder, CORPUS)
    command = ["run", "in", "--cache", "cache", "--seed", 1, "--broker", pool.address]
    shell.call(*command, "-o", "same/")
    assert read_rows(pa.input_stream(shell.folder / "same/b.jsonl.zst").read().decode())[0]["text"] == "two"
    assert "3 answers were reused" in shell.call(*command, "-o", "other/", "--output-format", "csv.gz").stderr
    assert list(pandas.read_csv(shell.folder / "other/b.csv.gz")["text"]) == ["two"]
    assert "for an output folder" in shell.call(*command, "-o", "x.csv", "--output-format", "csv", status=2).stderr


def test_the_other_files_finish_beside_a_damaged_one_which_runs_once_it_is_mended(pool, shell):
    save(shell.folder, CORPUS)
    (shell.folder / "in/b.jsonl.zst").write_bytes(packed(CORPUS["b"])[:-9])
    command = ["run", "in", "-o", "out.jsonl", "--broker", pool.address]
    assert "in/b.jsonl.zst: cannot be read, as it is damaged or cut short" in shell.call(*command, status=3).stderr
    first, failed, last = read_rows(shell.folder / "out.jsonl")
    assert (first["text"], failed["source"], last["text"]) == ("one", "in/b.jsonl.zst", "three")

    save(shell.folder, CORPUS)
    assert "2 answers were reused" in shell.call(*command, "--update").stderr
    assert [row["text"] for row in read_rows(shell.folder / "out.jsonl")] == ["one", "two", "three"]
