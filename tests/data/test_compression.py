"""Files that are packed with gzip or zstd, whole or damaged."""

import gzip
import io
import json
import random

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from promptmill import UsageError
from promptmill.data import Input, Layout, PromptOptions, ReadOptions, open_output, output_names
from promptmill.data.compression import zstd_module
from promptmill.data.read.damage import DamagedFileError

zstd = zstd_module()

LINES = b'{"prompt": "a"}\n{"prompt": "b"}\n'


def with_long_window(content):
    packer = zstd.ZstdCompressor(options={zstd.CompressionParameter.window_log: 31})
    return packer.compress(content) + packer.flush()


def parquet_of(prompts):
    file = io.BytesIO()
    pq.write_table(pa.table({"prompt": prompts}), file, row_group_size=500)
    return file.getvalue()


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("in.jsonl.zst", zstd.compress(LINES)),
        ("IN.JSON.ZSTD", zstd.compress(LINES)),
        ("unnamed", zstd.compress(LINES)),
        ("in.csv.zst", zstd.compress(b"id,prompt\n1,a\n2,b\n")),
        ("in.parquet.zst", zstd.compress(parquet_of(["a", "b"]))),
        ("joined.jsonl.zst", zstd.compress(LINES[:20]) + zstd.compress(LINES[20:])),
        ("pzstd.jsonl.zst", b"\x50\x2a\x4d\x18\x04\0\0\0skip" + zstd.compress(LINES)),
        ("long.jsonl.zst", with_long_window(LINES)),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_zstd_is_read(results, name, content):
    assert results(name, content) == ["a", "b"]


@pytest.mark.parametrize("name", ["out.jsonl", "out.csv"])
def test_zstd_is_written_and_continued(tmp_path, name):
    for path in (tmp_path / name, tmp_path / f"{name}.zst"):
        for index in range(2):
            with open_output(str(path), Layout(), keep_rows=index) as output:
                output.write({"index": index, "text": "é"})
    unpacked = pa.input_stream(tmp_path / f"{name}.zst").read()
    assert unpacked == (tmp_path / name).read_bytes() and unpacked.count("é".encode()) == 2


def test_a_folders_files_keep_their_format_or_get_the_one_that_is_asked_for():
    files = ["in/a.jsonl.zst", "in/x/b.json.gz", "in/part.00001", "in/c.parquet"]
    assert [*output_names("o/", files).values()] == ["o/a.jsonl.zst", "o/x/b.jsonl", "o/part.jsonl", "o/c.parquet"]
    as_parquet = ["o/a.parquet", "o/x/b.parquet", "o/part.00001.parquet", "o/c.parquet"]
    assert [*output_names("o/", files, "parquet").values()] == as_parquet
    with pytest.raises(UsageError, match=r"would both be written to o/a\.parquet"):
        output_names("o/", ["a.jsonl", "a.csv"], "parquet")


PROMPTS = [random.Random(number).randbytes(200).hex() for number in range(3000)]
LONG = "".join(json.dumps({"prompt": prompt}) + "\n" for prompt in PROMPTS).encode()


def halved(content):
    return content[: len(content) // 2]


def with_a_hole(content):
    return halved(content) + bytes(len(content) // 4) + content[len(content) // 2 + len(content) // 4 :]


DAMAGED = {
    "b.cut.jsonl.zst": lambda: halved(zstd.compress(LONG)),
    "b.cut.jsonl.gz": lambda: halved(gzip.compress(LONG)),
    "b.short.jsonl.zst": lambda: halved(zstd.compress(LINES)),
    "b.empty.jsonl.zst": lambda: b"",
    "b.trailing.jsonl.zst": lambda: zstd.compress(LONG) + b"something else",
    "b.zeros.jsonl": lambda: bytes(4096),
    "b.page.jsonl.gz": lambda: b"<!DOCTYPE html><p>Not found",
    "b.cut.json": lambda: halved(json.dumps(PROMPTS[:9], indent=1).encode()),
    "b.cut.parquet": lambda: halved(parquet_of(PROMPTS)),
    "b.hole.parquet": lambda: with_a_hole(parquet_of(PROMPTS)),
    "b.cut.xlsx": lambda: b"PK\x03\x04" + bytes(100),
}


@pytest.mark.parametrize("name", DAMAGED)
def test_a_damaged_file_fails_alone_and_by_name(tmp_path, name):
    paths = {tmp_path / "a.jsonl": LINES, tmp_path / name: DAMAGED[name](), tmp_path / "c.jsonl": LINES}
    for path, content in paths.items():
        path.write_bytes(content)
    source = Input([str(path) for path in paths], ReadOptions(), PromptOptions())
    rows = list(source)
    assert [row.prompt["prompt"] for row in rows[:2] + rows[-2:]] == ["a", "b", "a", "b"]
    assert [row.prompt["prompt"] for row in rows[2:-3] if row.prompt][:500] == PROMPTS[: len(rows) - 5][:500]
    assert rows[-3].error.startswith(str(tmp_path / name)) and rows[-3].source == str(tmp_path / name)
    assert list(source) == rows
    assert sum(name in note and "fails alone" in note for note in source.notes) == 1

    with pytest.raises(DamagedFileError, match=name):
        list(Input([str(tmp_path / name)], ReadOptions(), PromptOptions()))


def test_a_missing_file_is_no_damage(tmp_path):
    (tmp_path / "a.jsonl").write_bytes(LINES)
    with pytest.raises(UsageError, match=r"typo\.jsonl: cannot be read: no such file"):
        Input([str(tmp_path / "a.jsonl"), str(tmp_path / "typo.jsonl")], ReadOptions(), PromptOptions())
