"""URLs, against an S3 server and a web server on loopback."""

import gzip
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import fsspec
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from promptmill.data import Input, Layout, PromptOptions, ReadOptions, check_output, open_output, output_signature
from promptmill.errors import UsageError
from tests.s3 import s3_server


@pytest.fixture(scope="module")
def s3():
    with s3_server():
        yield fsspec.filesystem("s3")


@pytest.fixture
def web(tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    server = ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path))
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield f"http://127.0.0.1:{server.server_port}"
    server.shutdown()
    server.server_close()


def prompts(url, **options):
    return [row.prompt["prompt"] for row in Input([url], ReadOptions(), PromptOptions(**options))]


def test_a_folder_and_a_glob_are_read_from_s3(s3):
    s3.pipe({"bucket/in/b.jsonl.gz": gzip.compress(b'"b"\n'), "bucket/in/a.csv": b"prompt\na\n"})
    s3.pipe("bucket/in/_meta.json", b'"hidden"')
    assert prompts("s3://bucket/in") == prompts("s3://bucket/in/") == ["a", "b"]
    assert prompts("s3://bucket/in/*.csv") == ["a"]


@pytest.mark.parametrize("name", ["o.jsonl.gz", "o.csv", "o.parquet"])
def test_results_appear_on_s3_at_the_end_and_can_be_continued(s3, name):
    url = f"s3://bucket/out/{name}"
    check_output(url, [])
    with open_output(url, Layout()) as output:
        output.write({"text": "a"})
        assert not output_signature(url)
    with open_output(url, Layout(), keep_rows=10) as output:
        output.write({"text": "b"})
    assert prompts(url, column="text") == ["a", "b"]
    assert s3.glob(f"{url}*") == [f"bucket/out/{name}"]


def test_a_missing_bucket_or_key_is_refused_at_the_start(s3):
    with pytest.raises(UsageError, match="cannot write s3://absent/o"):
        check_output("s3://absent/o.jsonl", [])
    with pytest.raises(UsageError, match="s3://bucket/absent"):
        prompts("s3://bucket/absent.jsonl")


def test_large_text_and_parquet_are_read_from_a_web_server_without_ranges(web, tmp_path):
    texts = [f"{number} " + "word " * 200 for number in range(7000)]
    (tmp_path / "a.csv").write_text("\n".join(["prompt", *texts]))
    pq.write_table(pa.table({"prompt": texts}), tmp_path / "a.parquet", compression="none")
    assert prompts(f"{web}/a.csv?download=true") == prompts(f"{web}/a.parquet") == texts


def test_a_missing_page_is_refused_and_a_web_address_is_no_output(web):
    with pytest.raises(UsageError, match="404"):
        prompts(f"{web}/absent.jsonl")
    with pytest.raises(UsageError, match="can only be read"):
        check_output(f"{web}/o.jsonl", [])
