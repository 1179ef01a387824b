"""Several tasks that fill one folder."""

import random
import shutil
import sys

import pyarrow.dataset
import pytest

import promptmill
from promptmill import UsageError
from promptmill.data.stamps import Stamp
from promptmill.protocol.bodies import read_body
from promptmill.run.folders import open_files
from promptmill.run.folders.publishing import Publisher
from promptmill.run.one_request import OneRequest
from promptmill.run.share import FilePair, divide
from tests.run.folders.corpus import prompts_of
from tests.s3 import objects_in, s3_server
from tests.support import read_rows, write_rows

SHARES = [["--shard-files", f"{task}/3"] for task in range(3)]
FUNCTION = """
async def twice(llm, row):
    for copy in range(0 if row["prompt"].startswith("b") else 2):
        yield {"said": (await llm.chat(row["prompt"])).text + SUFFIX}
SUFFIX = "%s"
"""


def test_the_shares_have_every_file_once_and_about_as_many_bytes():
    chance = random.Random(0)
    files = [FilePair(str(n), Stamp(int(chance.lognormvariate(10, 1)), ""), str(n), "") for n in range(500)]
    shares = [divide(files, task, 7).own for task in range(7)]
    assert sorted(file for share in shares for file in share) == sorted(files)
    sizes = [sum(file.stamp.size_bytes for file in share) for share in shares]
    assert max(sizes) < 1.01 * min(sizes)
    assert [len(divide(files[:2], task, 3).own) for task in range(3)] == [1, 1, 0]


def test_rows_have_the_same_seeds_however_the_files_are_divided_and_index_counts_within_each(corpus, monkeypatch):
    def note_seed(task, search):
        request = to_send(task, search)
        seeds[-1][search.row.where] = read_body(request.body).seed
        return request

    seeds, to_send = [], OneRequest._to_send
    monkeypatch.setattr(OneRequest, "_to_send", note_seed)
    for name in ("a.jsonl", "b.jsonl"):
        corpus.write(name, ["the same"] * 3)
    for output, ways in {"whole/": [["--limit", 99]], "alone/": [[]], "out/": SHARES}.items():
        seeds.append({})
        for words in ways:
            corpus.run("--seed", 1, *words, output=output)
    assert seeds[0] == seeds[1] == seeds[2] and len({*seeds[0].values()}) == 11
    assert corpus.column("index") == {name: list(range(len(each))) for name, each in corpus.prompts.items()}


def test_the_number_of_tasks_may_change_and_no_row_runs_twice(corpus):
    assert 0 < corpus.run("--shard-files", "0/3").tokens < 36
    shown = promptmill.show(corpus.out)
    assert (shown.status, shown.done) == ("unfinished", 5) and "has 1 of 4 files" in shown.summary
    assert sum(said.tokens for said in corpus.run_tasks(2)) == 36 - 15
    assert corpus.column("text") == corpus.prompts and promptmill.show(corpus.out).status == "finished"
    for output in corpus.out.glob("*.jsonl"):
        output.unlink()
    assert [said.tokens for said in corpus.run_tasks(5)] == [0] * 5
    assert corpus.run().tokens == 0 and corpus.column("index")["b.jsonl"] == [0, 1]


def test_of_two_tasks_with_one_share_the_second_leaves_what_the_first_has_published(corpus, monkeypatch):
    real, first = Publisher.publish, {}

    def publish_late(*arguments):
        if not first:
            words = ["run", "in", "-o", "out/", "--broker", corpus.address, "--shard-files", "0/3", "--state", "other"]
            corpus.shell.run(*words)
            first.update(corpus.versions())
        return real(*arguments)

    monkeypatch.setattr(Publisher, "publish", publish_late)
    assert "5 rows done" in corpus.run("--shard-files", "0/3")
    assert corpus.versions() == first and corpus.column("text") == {"a.jsonl": corpus.prompts["a.jsonl"]}


def test_a_task_that_dies_just_after_it_has_published_a_file_does_not_make_it_again(corpus):
    corpus.run_tasks(2)
    corpus.lose_the_state()
    shutil.rmtree(corpus.out / ".promptmill" / "finished")
    assert [said.tokens for said in corpus.run_tasks(2)] == [0, 0]


def test_tasks_with_a_function_must_have_the_same_one(corpus):
    def edit(code):
        (corpus.shell.folder / "twice.py").write_text(code)
        sys.modules.pop("twice", None)

    words = ["--fn", "twice.py:twice"]
    edit(FUNCTION % "!")
    corpus.run_tasks(2, *words)
    assert corpus.column("said")["d.jsonl"] == ["d-0 d-0 d-0!"] * 2 and corpus.column("said")["b.jsonl"] == []
    assert corpus.column("index")["c.jsonl"] == [0, 0, 1, 1, 2, 2, 3, 3]
    before = corpus.versions()
    assert "20 rows done, 0 failed, 2 dropped" in corpus.run(*words) and corpus.versions() == before

    edit(FUNCTION % "!!")
    assert "the function has changed" in corpus.run("--shard-files", "0/2", *words, status=2)
    assert [said.tokens for said in corpus.run_tasks(3, *words, "--update")] == [0] * 3
    assert corpus.column("said")["d.jsonl"] == ["d-0 d-0 d-0!!"] * 2

    edit("async def twice(llm, row):\n    pass\n")
    assert "Is a `return` missing?" in corpus.run(*words, status=2)
    assert corpus.column("said")["d.jsonl"] == ["d-0 d-0 d-0!!"] * 2


@pytest.mark.parametrize("limit", ["_MOST_ROWS", "_MOST_FILES"])
def test_the_next_file_waits_for_room_and_then_runs(corpus, pool, monkeypatch, limit):
    async def echo(llm, row):
        return {"text": (await llm.chat(row["prompt"])).text}

    monkeypatch.setattr(open_files, limit, 1)
    corpus.run()
    pool.map(echo, corpus.source, output=f"{corpus.shell.folder}/mapped/", shard_files=(0, 1))
    assert corpus.column("text") == corpus.column("text", "mapped") == corpus.prompts


def test_map_takes_a_share_and_returns_its_rows(corpus, pool):
    async def shout(llm, row):
        return {"said": (await llm.chat(row["prompt"])).text.upper()}

    for _ in range(2):
        results = [pool.map(shout, corpus.source, output=f"{corpus.out}/", shard_files=(n, 2)) for n in range(2)]
        assert sum(map(len, results)) == 12 and not results[0].failed
        assert next(iter(results[0])) == {"index": 0, "prompt": "a-0 a-0 a-0", "said": "A-0 A-0 A-0", "error": None}
        assert results[1].to_pandas().columns.tolist() == ["index", "prompt", "said", "error"]
    with pytest.raises(UsageError, match="shard_files takes whole files"):
        pool.map(shout, [{"prompt": "a"}], output=f"{corpus.out}/", shard_files=(0, 2))


def test_the_last_task_gives_the_parquet_files_one_schema(corpus):
    write_rows(corpus.source / "d.jsonl", [{"prompt": "d", "score": 0.5}])
    corpus.run_tasks(2, "--output-format", "parquet", "--flat")
    assert pyarrow.dataset.dataset(corpus.out).to_table()["score"].to_pylist() == [None] * 11 + [0.5]
    before = corpus.versions()
    assert corpus.run("--output-format", "parquet", "--flat").tokens == 0 and corpus.versions() == before


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["--shard-files", "2/2"], "I from 0 to N-1"),
        (["--shard-files", "half"], "is not I/N"),
        (["--shard-files", "0/2", "-o", "out.jsonl"], "needs an output folder"),
        (["--shard-files", "0/2", "--shard", "0/2"], "cannot have --shard"),
        (["--shard-files", "0/2", "absent.jsonl"], "absent.jsonl"),
    ],
)
def test_a_share_that_makes_no_sense_is_refused(corpus, words, cause):
    output = [] if "-o" in words else ["-o", "out/"]
    assert cause in corpus.shell.call("run", "in", *output, "--broker", corpus.address, *words, status=2).stderr


def test_tasks_fill_a_folder_in_an_object_store_and_notice_changes_there(shell, pool):
    def put(name, prompts):
        s3.put_object(Bucket="bucket", Key=name, Body="".join(f'"{each}"\n' for each in prompts))

    def run(task, *words, status=0):
        shutil.rmtree(shell.folder / "out.state", ignore_errors=True)
        places = ["s3://bucket/in/", "-o", "s3://bucket/out/", "--broker", pool.address]
        return shell.call("run", *places, "--shard-files", task, *words, status=status).stderr

    prompts = {f"{name}[1].jsonl": prompts_of(name, 3) for name in "abc"}
    with s3_server() as s3:
        for name, each in prompts.items():
            put(f"in/{name}", each)
        run("0/2")
        assert "has 2 of 3 files" in promptmill.show("s3://bucket/out/").summary
        assert "2 of them before this run" in run("0/1")
        written = objects_in(s3, "out")
        assert {name: [row["text"] for row in read_rows(each.decode())] for name, each in written.items()} == prompts
        put("in/b[1].jsonl", prompts_of("B", 3))
        assert "in/b[1].jsonl has changed" in run("0/1", status=2)
        s3.put_object(Bucket="bucket", Key="out/a[1].jsonl", Body=written["a[1].jsonl"].replace(b"a-0", b"A-0"))
        assert "out/a[1].jsonl has changed" in run("0/1", "--update", status=2)
        run("0/1", "--update", "--overwrite")
        assert objects_in(s3, "out")["a[1].jsonl"] == written["a[1].jsonl"]
