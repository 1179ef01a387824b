import gzip
import io
import subprocess
import sys
import tracemalloc

import pytest

from promptmill.data import Input, PromptOptions, ReadOptions
from promptmill.errors import UsageError


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    files = {
        "b.jsonl": '"c"\nnull\n',
        "a.csv": "prompt\na\nb\n",
        "out.jsonl": '"result"\n',
        "README.md": "words",
        "LICENSE.txt": "words",
        ".cache/x.json": '"hidden"',
    }
    for name, content in files.items():
        path = tmp_path / "data" / name
        path.parent.mkdir(exist_ok=True)
        path.write_text(content)


@pytest.mark.parametrize("paths", [["data"], ["data/[abo]*"], ["data/b.jsonl", "data/a.csv", "./data/a.csv"]])
def test_several_files_are_read_in_sorted_order_under_one_index(folder, paths):
    rows = list(Input(paths, ReadOptions(), PromptOptions(), output="data/out.jsonl"))
    assert [(row.index, row.input.get("prompt")) for row in rows] == [(0, "a"), (1, "b"), (2, "c"), (3, None)]
    assert rows[3].error.startswith("data/b.jsonl: line 2: ")


@pytest.mark.parametrize("path", ["gone.jsonl", "data/*.parquet", "nosuch://a/b"])
def test_a_missing_input_is_refused_by_name(folder, path):
    with pytest.raises(UsageError) as refusal:
        Input([path], ReadOptions(), PromptOptions())
    assert path in str(refusal.value)


def test_a_later_file_that_lacks_a_templates_column_is_refused_at_the_start(tmp_path):
    (tmp_path / "a.csv").write_text("x,y\n1,2\n")
    (tmp_path / "b.csv").write_text("x,z\n1,2\n")
    with pytest.raises(UsageError, match=r"b\.csv.*\{y\}"):
        Input([str(tmp_path)], ReadOptions(), PromptOptions(template="{x}{y}"))


def test_shards_split_the_limited_rows_and_keep_their_indices():
    def indices(**options):
        return [row.index for row in Input.of_prompts("abcdefg", ReadOptions(**options), PromptOptions())]

    assert [indices(limit=5, shard=(shard, 2)) for shard in (0, 1)] == [[0, 2, 4], [1, 3]]
    assert indices(limit=0) == []


def test_only_the_kept_columns_reach_the_output(open_input):
    rows = open_input("a.csv", "id,prompt\n007,a\n", keep_columns=["id"])
    assert rows.columns == ["id"]
    assert [(row.input, row.prompt) for row in rows] == [({"id": "007"}, {"prompt": "a"})]
    with pytest.raises(UsageError, match="--keep-columns"):
        open_input("a.csv", "id,prompt\n007,a\n", keep_columns=["name"])


def test_standard_input_loses_no_row_to_the_look_at_its_head(monkeypatch):
    table = "id,prompt\n" + "".join(f"{number},row {number}\n" for number in range(30_000))
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(gzip.compress(table.encode()))))
    rows = Input(["-"], ReadOptions(), PromptOptions())
    assert [row.prompt["prompt"] for row in rows] == [f"row {number}" for number in range(30_000)]


def test_an_empty_file_has_no_rows_and_says_so(open_input):
    for name in ("a.jsonl", "a.csv", "a.txt"):
        rows = open_input(name, "")
        assert list(rows) == [] and rows.notes == ["the input has no rows"]


@pytest.mark.parametrize(("name", "line"), [("a.jsonl", '{"prompt": "%s"}\n'), ("a.csv", '"%s"\n')])
def test_a_file_is_never_held_in_memory(open_input, name, line):
    rows = open_input(name, line % "prompt" + line % ("word " * 200) * 20_000)
    tracemalloc.start()
    count = sum(1 for _ in rows)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert count >= 20_000 and peak_bytes < 8_000_000


def test_importing_the_package_loads_no_heavy_library():
    code = "import sys, promptmill.data; print({'charset_normalizer', 'pyarrow', 'fsspec'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_the_first_rows_of_many_files_are_not_all_held_at_once(tmp_path):
    for number in range(80):
        (tmp_path / f"{number:02}.jsonl").write_text(f'{{"prompt": "{"a" * 5000}"}}\n' * 100)
    tracemalloc.start()
    source = Input([str(tmp_path)], ReadOptions(), PromptOptions())
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak_bytes < 20 * 500_000 and sum(1 for _ in source) == 8000
