"""The manual's examples, with the simulated engine in place of the model, and loopback in place of other machines."""

import re
import textwrap

import pandas

from tests.data.workbooks import workbook
from tests.gateway.rig import ANY_PORT, line
from tests.support import read_rows, write_rows


def add_inputs(folder):
    """The files that the examples take for granted. The simulated engine answers each with "a b"."""
    write_rows(folder / "prompts.jsonl", ["a b"])
    write_rows(folder / "batch.jsonl", [line("a", "a b")])
    write_rows(folder / "interviews.jsonl", [{"turns": ["c", "a b"]}])
    (folder / "tickets.xlsx").write_bytes(workbook(March=[["question"], ["a b"]]))
    (folder / "reviews.csv").write_text("review\na b\n")
    pandas.DataFrame({"text": ["a b"]}).to_parquet(folder / "texts.parquet")
    for name, moods in (("moods.jsonl", ["good", "bad"]), ("moods-2.jsonl", ["good", "good"])):
        write_rows(folder / name, [{"index": index, "choice": mood} for index, mood in enumerate(moods)])
    (folder / "corpus").mkdir()
    write_rows(folder / "corpus" / "texts.jsonl", [{"text": "a b"}])
    (folder / "checkpoints" / "step-100").mkdir(parents=True)


def commands(block):
    """The block's commands for this machine, without the program's name."""
    return [here(words) for words in block.commands]


def here(words):
    """A broker takes any port, and writes its address to a file."""
    program, *words = words
    assert program == "promptmill"
    swaps = {"--bind": "tcp://127.0.0.1:*", "--broker": "file:address", "--http": ANY_PORT}
    swaps["--master-addr"] = "127.0.0.1"
    words = [swaps.get(before, word) for before, word in zip(["", *words], words, strict=False)]
    if words[0] in ("serve", "broker"):
        words += ["--bind", swaps["--bind"], "--address-file", "address"]
    if "--model" in words and "--engine" not in words:
        words += ["--engine", "sim", "--step-ms", "1"]
    return words


def run(shell, block):
    """Run a block that has one command."""
    (words,) = commands(block)
    return shell.call(*words)


def program(block):
    """The block's Python, with the simulated engine in each pool that it starts."""
    code = re.sub(r'\b(Pool|LLM|add_model)\("[^"]*"', r'\g<0>, engine="sim"', block.code)
    if re.search(r"^async with", code, re.MULTILINE):
        return f"import asyncio\nasync def main():\n{textwrap.indent(code, '    ')}\nasyncio.run(main())"
    return code


def answers(shell, name="answers.jsonl"):
    return [row["text"] for row in read_rows(shell.folder / name)]
