"""A function that runs from a folder to a folder."""

import asyncio
import sys

import pytest

import promptmill
from promptmill import JobError
from tests.support import read_rows, wait_until, write_rows


async def echo(llm, row):
    return {"text": (await llm.chat(row["prompt"])).text}


@pytest.fixture
def map_files(corpus, pool):
    return lambda function, **options: pool.map(
        function, corpus.source, output=f"{corpus.out}/", shard_files=(0, 1), **options
    )


@pytest.fixture
def with_ids(corpus):
    """The words for a function over files that are alike, down to their ids."""
    for name in corpus.prompts:
        write_rows(corpus.source / name, [{"id": 7, "prompt": "the same"}])
    (corpus.shell.folder / "by_id.py").write_text(
        "async def f(llm, row):\n    return (await llm.chat('A story')).text\n"
    )
    yield ["--fn", "by_id.py:f", "--id", "id"]
    sys.modules.pop("by_id", None)


def test_rows_of_different_files_get_different_samples_although_they_have_one_id(corpus, with_ids, sent):
    corpus.run(*with_ids, "--seed", 1)
    assert len({*sent.take_seeds()}) == 4


@pytest.mark.parametrize("trial", [["--sample", 4], ["--limit", 4], ["--dry-run"]], ids=str)
def test_an_id_must_be_unique_only_within_its_file_also_in_a_trial(corpus, with_ids, sent, trial):
    corpus.run(*with_ids, *trial)
    corpus.run(*with_ids)
    assert len(sent.take()) == 4
    write_rows(corpus.source / "a.jsonl", [{"id": 7, "prompt": "the same"}] * 2)
    assert "ids must differ" in corpus.run(*with_ids, *trial, status=2, output="other/")


def test_what_a_function_returns_because_the_run_has_stopped_is_not_published(corpus, map_files):
    async def catches_everything(llm, row):
        try:
            return {"said": (await llm.chat(row["prompt"], model="absent")).text}
        except BaseException:
            return {"said": None}

    with pytest.raises(JobError, match="absent"):
        map_files(catches_everything)
    assert corpus.versions() == {}


def test_the_trace_has_the_index_that_the_output_has(corpus, map_files):
    map_files(echo, trace=corpus.shell.folder / "trace.jsonl")
    traced = {line["answers"][0]["text"]: line["index"] for line in read_rows(corpus.shell.folder / "trace.jsonl")}
    assert traced["c-1 c-1 c-1"] == corpus.column("index")["c.jsonl"][1] == 1


def test_show_passes_over_the_journal_of_a_trial_that_stopped_before_the_tasks_ran(corpus, pool, map_files):
    async def stops(llm, row):
        if row["prompt"].startswith("a-1"):
            await asyncio.to_thread(wait_until, (corpus.state / "finished-rows.json").exists)
            raise KeyboardInterrupt
        return 1

    with pytest.raises(KeyboardInterrupt):
        pool.map(stops, corpus.source, output=f"{corpus.out}/", limit=2)
    map_files(echo)
    shown = promptmill.show(corpus.out)
    assert (shown.status, shown.done, len(list(shown))) == ("finished", 12, 12)
