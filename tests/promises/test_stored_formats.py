"""What was stored in each format still opens, whole, and its unfinished work gets done.

The keys in these folders are samples, and guard nothing.
"""

import shutil
import sys
from pathlib import Path

import pytest

from promptmill import Client, Pool, SamplingParams
from promptmill.protocol import keys
from tests.gateway.rig import Api, said, serve
from tests.support import SIM, read_rows, texts

before_answers_were_kept = pytest.mark.parametrize("stored", ["format1"], indirect=True)
with_kept_answers = pytest.mark.parametrize("stored", ["format2", "format3"], indirect=True)
with_a_shared_folder = pytest.mark.parametrize("stored", ["format3"], indirect=True)
# Every prompt in the samples' kept answers has this word, so an answer that is asked for again fails.
NO_NEW_ANSWER = ("--crash-on", "Say")


@pytest.fixture(params=["format1", "format2", "format3"])
def stored(request, shell):
    shutil.copytree(Path(__file__).with_name(request.param), shell.folder, dirs_exist_ok=True)
    for key in (shell.folder / "keys").iterdir():
        key.chmod(0o600)
    return shell


def test_a_run_does_only_its_unfinished_row(stored):
    stored.call("run", "in.jsonl", "-o", "out.jsonl", *SIM, "--seed", 1, "--crash-on", "first", status=3)
    rows = read_rows(stored.folder / "out.jsonl")
    assert [(row["input"].get("id"), row["text"]) for row in rows] == [
        ("007", "first row"),
        ("x", None),
        (None, "second row"),
    ]


@pytest.mark.parametrize(
    ("output", "file"), [(["done.jsonl", "--order", "finished"], "done.jsonl"), (["done/"], "done/in.jsonl")]
)
def test_a_finished_run_is_continued(stored, output, file):
    stored.call("run", "in.jsonl", "-o", *output, *SIM, "--template", "Say {text}", "-n", 2, "--crash-on", "first")
    assert sorted(row["text"] for row in read_rows(stored.folder / file)) == ["Say", "Say first row", "Say second row"]


@before_answers_were_kept
def test_an_update_of_a_finished_run_without_kept_answers_changes_nothing(stored):
    before = (stored.folder / "done.jsonl").read_bytes()
    command = ["run", "in.jsonl", "-o", "done.jsonl", "--order", "finished", *SIM, "--template", "Say {text}", "-n", 2]
    assert "Give --restart" in stored.call(*command, "--update", status=2).stderr
    assert (stored.folder / "done.jsonl").read_bytes() == before
    stored.call(*command, "--crash-on", "first")


@with_kept_answers
def test_an_update_of_a_finished_run_reuses_its_answer(stored):
    command = ["run", "in.jsonl", "-o", "done.jsonl", "--order", "finished", *SIM, "--template", "Say {text}", "-n", 2]
    stored.call(*command, "--update", "--crash-on", "first")
    assert "Say first row" in [row["text"] for row in read_rows(stored.folder / "done.jsonl")]


@pytest.mark.parametrize(
    ("stored", "runs_steps"),
    [
        ("format2", True),  # 0.2.0 knew a step only by its own source, so its results cannot be trusted.
        ("format3", sys.version_info[:2] != (3, 11)),  # A step's result holds for the version of Python that made it.
    ],
    indirect=["stored"],
)
def test_a_pipeline_makes_no_call_again(stored, runs_steps):
    stored.call("run", "in.jsonl", "-o", "mapped.jsonl", *SIM, "--fn", "pipeline.py:steps", "--seed", 1, *NO_NEW_ANSWER)
    rows = read_rows(stored.folder / "mapped.jsonl")
    assert [row["loud"] for row in rows] == ["SAY FIRST ROW", "SAY", "SAY SECOND ROW"]
    assert (stored.folder / "a-step-ran").exists() == runs_steps


@with_a_shared_folder
@pytest.mark.parametrize("lost", ["parts", "parts.state"])
def test_a_shared_folder_needs_either_its_finished_file_or_the_state_that_made_it(stored, lost):
    shutil.rmtree(stored.folder / lost)
    command = ["run", "corpus", "-o", "parts/", *SIM, "--template", "Say {text}", "--crash-on", "file_a"]
    for task in ("0/2", "1/2"):
        stored.call(*command, "--shard-files", task)
    assert [row["text"] for name in "ab" for row in read_rows(stored.folder / f"parts/{name}.jsonl")] == [
        "Say file_a",
        "Say file_b",
    ]


@with_kept_answers
def test_a_cache_folder_answers_a_new_run_and_a_new_client(stored):
    labels = ["--template", "Say if it is good: {text}", "--choices", "Yes,No"]
    stored.call("run", "in.jsonl", "-o", "new.jsonl", *SIM, *labels, "--cache", "cache", *NO_NEW_ANSWER)
    old, new = (read_rows(stored.folder / name) for name in ("labels.jsonl", "new.jsonl"))
    assert [row["probs"] for row in new] == [row["probs"] for row in old]
    with Pool("echo", engine="sim", cache=stored.folder / "cache", crash_on="Say") as pool:
        assert texts(pool.generate("Say it in Python", SamplingParams(logprobs=1))) == ["Say it in Python"]


def test_a_pool_has_its_keys_its_state_and_its_jobs_of_every_kind(stored, request):
    served, key = serve(stored, "--state", "pool", "--key", "keys/broker.key"), stored.folder / "keys/ann.key"
    with Client(served.broker, key=key) as ann:
        half = ann.submit(["first a", "", "second b"], SamplingParams(logprobs=1), name="half", metadata=[1, 2, 3])
        first, failed, second = half.results(timeout=60)
        assert (texts([first, second]), failed.error.code) == (["first a", "second b"], "invalid_request")
        assert [(each.metadata, each.weight_version) for each in (first, second)] == [(1, "step-1"), (3, "step-1")]
        assert first.worker != second.worker and first.outputs[0].logprobs

        still_open = ann.open_job("open")
        assert (still_open.add("third c", key="monday"), still_open.add("more")) == ([0], [1])
        assert texts([still_open.result(0, timeout=60)]) == ["third c"]

    if "format1" not in request.node.name:  # The changelog has the step for a file that release 0.1 stored.
        stored.call("submit", "in.jsonl", "--name", "file", "--broker", served.broker, "--key", key)
    rows = read_rows(stored.run("results", "file", "--broker", served.broker, "--key", key, status=3).stdout)
    assert [row["text"] for row in rows] == ["first row", None, "second row"]
    api = Api(stored, served.running, keys.read(key, "client").token)
    [batch] = api.openai.batches.list().data
    assert [said(each) for each in api.lines(api.ended(batch).output_file_id)] == ["fourth d"]
    assert "media-urls" in stored.run("keys", "keys").stdout
