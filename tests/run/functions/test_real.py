"""A pipeline of three steps on real vLLM: killed, resumed, edited, and given one more row."""

import signal

import pytest

from promptmill import Client, Pool
from tests.run.functions.rig import column
from tests.support import EXACT, MODEL, read_rows, wait_until, write_rows

pytestmark = [pytest.mark.vllm, pytest.mark.timeout(600)]

STEPS = """
from typing import Literal
from pydantic import BaseModel

class Verdict(BaseModel):
    mood: Literal["happy", "sad"]

async def three(llm, row):
    draft = await llm.chat(f"Write a line about {{row['topic']}}.", max_tokens=8)
    verdict = await llm.chat(f"What is the mood of this? {{draft.text}}", schema=Verdict, retries=4, max_tokens=40)
    title = await llm.chat(f"{last} {{draft.text}}", max_tokens=4)
    return {{"draft": draft.text, "mood": verdict.parsed.mood, "title": title.text}}
"""
TOPICS = [{"topic": topic} for topic in ["rain", "bread", "trains", "the moon", "cats", "rain", "snow", "tea"]]


@pytest.fixture(scope="module")
def real():
    with Pool(MODEL, workers=1, **EXACT) as pool:
        yield pool


@pytest.mark.slow
def test_it_pays_only_for_what_was_unfinished_edited_or_new(shell, real):
    def trace():
        return read_rows((shell.folder / "trace").read_text().rpartition("\n")[0])

    def made():
        return [line["messages"][0]["content"] for line in trace() if not line["reused"]]

    def run(*more):
        shell.run(*command, *more)
        return read_rows(shell.folder / "out.jsonl")

    write_rows(shell.folder / "in.jsonl", TOPICS)
    (shell.folder / "steps.py").write_text(STEPS.format(last="Give this a title:"))
    command = [
        "run",
        "in.jsonl",
        "-o",
        "out.jsonl",
        "--broker",
        real.address,
        "--fn",
        "steps.py:three",
        "--trace",
        "trace",
    ]
    command += ["--temperature", 1, "--seed", 3, "--concurrency", 4]
    running = shell.start(*command)
    wait_until(lambda: (shell.folder / "trace").exists() and len(trace()) >= 12, 300)
    running.stop(signal.SIGKILL)
    before = trace()
    first = run()
    assert made() and all(line | {"reused": True} in trace() for line in before)
    assert set(column(first, "mood")) <= {"happy", "sad"}
    assert first[0]["draft"] != first[5]["draft"], "equal rows get samples of their own"

    (shell.folder / "steps.py").write_text(STEPS.format(last="Name this poem:"))
    edited = run()
    assert len(made()) == len(TOPICS) and all(prompt.startswith("Name this poem:") for prompt in made())
    assert column(edited, "draft") == column(first, "draft")

    write_rows(shell.folder / "in.jsonl", [*TOPICS[:3], {"topic": "owls"}, *TOPICS[3:]])
    longer = run()
    assert {line["index"] for line in trace() if not line["reused"]} == {3}
    assert column(longer[:3] + longer[4:], "title") == column(edited, "title")
    assert run("--restart", "--concurrency", 9) == longer, "with a seed, nothing depends on timing"


def test_a_cache_replays_a_series_of_samples(real, tmp_path):
    def series():
        with Client(real.address, cache=tmp_path) as client:
            params = {"temperature": 1.5, "max_tokens": 8, "ignore_eos": True}
            return [client.generate("Once", params, cache=cache)[0].text for cache in (True, True, False)]

    first, second = series(), series()
    assert first[:2] == second[:2] and len({*first, *second}) == 4
