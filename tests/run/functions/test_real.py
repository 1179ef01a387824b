"""A pipeline of three steps on real vLLM: killed, resumed, edited, and given one more row.

The manual's examples with a schema need real vLLM too, and share this engine.
"""

import signal

import pandas
import pytest

from promptmill import Client, Pool
from tests.manual.pages import runs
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


@runs("run.md#schemas", "module", "command")
def test_the_manuals_command_parses_its_answer(shell, real, module, command):
    (shell.folder / "review.py").write_text(module.code)
    (shell.folder / "reviews.csv").write_text("review\nI love it.\n")
    (words,) = command.replace("--model Qwen/Qwen3-8B", f"--broker {real.address}").commands
    shell.run(*words[1:])
    (row,) = read_rows(shell.folder / "moods.jsonl")
    assert row["parsed"] in ({"mood": "happy"}, {"mood": "unhappy"})


@runs("python.md#typed-answers", "example")
def test_the_manuals_call_parses_its_answer(real, example, capsys):
    exec(example.code, {"pool": real})
    assert capsys.readouterr().out in ("red\n", "green\n", "blue\n")


@runs("recipes.md#extract-to-a-typed-table", "example")
def test_the_recipe_for_extraction_fills_typed_columns(shell, real, example):
    example = example.replace('Pool("Qwen/Qwen2.5-7B-Instruct")', f'Client("{real.address}")')
    shell.python("-c", example.replace("import Pool", "import Client").code)
    table = pandas.read_parquet(shell.folder / "reviews.parquet")
    assert table["error"].isna().all()
    assert set(table["mood"]) <= {"pleased", "displeased"}
    assert (table["stars"].dtype, table["would_buy_again"].dtype) == ("int64", "bool")
