"""Under random edits and interruptions, `map` gives what the function gives when it is run plainly."""

import asyncio
import random
from collections import Counter
from types import SimpleNamespace

import pytest

from tests.support import read_rows, write_rows

SOURCE = """
import asyncio, os, signal

WORDS, KILL_AFTER = {words!r}, {kill_after!r}
answers = 0

async def ask(llm, text, **params):
    global answers
    output = await llm.chat(text, **params)
    answers += 1
    if answers == KILL_AFTER:
        os.kill(os.getpid(), signal.SIGKILL)
    return output.text

async def function(llm, row):
    text = await ask(llm, f"{{WORDS[0]}} {{row['text']}}")
    if row["branches"] == 3:
        raise ValueError(text)
    branches = await asyncio.gather(*(ask(llm, f"{{WORDS[1]}} {{text}}") for _ in range(row["branches"])))
    for branch in branches:
        yield {{"last": await ask(llm, f"{{WORDS[2]}} {{branch}}", max_tokens=4) + WORDS[3]}}
"""


def plainly(source, rows):
    """The output rows, and each row's calls, from a model that says what the simulated engine would."""

    async def run(index, row, number):
        async def chat(text, max_tokens=None):
            calls[tuple(row.values()), number, text] += 1
            return SimpleNamespace(text=" ".join(text.split()[:max_tokens]))

        try:
            return [(index, value["last"]) async for value in names["function"](SimpleNamespace(chat=chat), row)]
        except ValueError:
            return [(index, None)]

    names, calls = {}, Counter()
    exec(source, names)
    results = [each for index, row in enumerate(rows) for each in asyncio.run(run(index, row, rows[:index].count(row)))]
    return results, calls


def edit(chance, rows, words):
    place = chance.randrange(len(rows))
    new_row = {"text": f"text {chance.randrange(12)}", "branches": chance.randrange(4)}
    match chance.choice(["insert", "copy", "remove", "mend", "shuffle", "prompt", "prompt"]):
        case "insert":
            rows.insert(place, new_row)
        case "copy":
            rows.insert(chance.randrange(len(rows)), rows[place])
        case "remove":
            del rows[place]
        case "mend":
            rows[place] = new_row
        case "shuffle":
            chance.shuffle(rows)
        case "prompt":
            words[chance.randrange(4)] = f"word{chance.randrange(3)}"


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 10))])
def test_the_output_is_the_plain_one_and_no_call_is_paid_for_twice(shell, pool, seed):
    chance, words = random.Random(seed), ["a", "b", "c", "d"]
    rows = [{"text": f"text {chance.randrange(12)}", "branches": chance.randrange(4)} for _ in range(25)]
    command = [
        "run",
        "in.jsonl",
        "-o",
        "out.jsonl",
        "--broker",
        pool.address,
        "--fn",
        "steps.py:function",
        "--trace",
        "trace",
    ]
    shell.env["PYTHONDONTWRITEBYTECODE"] = "1"  # An edit may keep the file's size and its second.
    paid = Counter()
    for _ in range(5):
        for _ in range(3):
            edit(chance, rows, words)
        write_rows(shell.folder / "in.jsonl", rows)
        expected, calls = plainly(SOURCE.format(words=words, kill_after=None), rows)
        made = 0
        for kill_after in [chance.randrange(1, calls.total())] * chance.randrange(2) + [None]:
            (shell.folder / "steps.py").write_text(SOURCE.format(words=words, kill_after=kill_after))
            shell.run(*command, status=-9 if kill_after else 3 * any(last is None for _, last in expected))
            made += sum(not line["reused"] for line in read_rows(shell.folder / "trace"))
        assert [(row["index"], row["last"]) for row in read_rows(shell.folder / "out.jsonl")] == expected
        assert made <= (calls - paid).total()
        paid |= calls
