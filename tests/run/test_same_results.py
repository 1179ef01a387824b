"""The same rows give the same results through `run`, `run --fn`, `map` and `submit`."""

import json
from itertools import count

import pytest

from promptmill import Pool
from tests.support import EXACT, MODEL, read_rows, write_rows

# The function makes a template's request, and returns a template's columns.
FUNCTION = """
import pydantic

class Rating(pydantic.BaseModel):
    stars: int

    @pydantic.field_validator("stars")
    @classmethod
    def is_known(cls, stars):
        assert stars != 0, "nobody gives none"
        return 1 // (stars - 9) and stars

async def ask(llm, row):
    output = await llm.generate(row["say"])
    counts = {"prompt_tokens": output.num_prompt_tokens, "output_tokens": sum(len(s.token_ids) for s in output.outputs)}
    return {"text": output.text, "finish_reason": output.outputs[0].finish_reason, **counts}
"""
OF_AN_ANSWER = ("text", "finish_reason", "prompt_tokens", "output_tokens")
CASES = {
    "plain": (["one two three", "Größe", "one two three"], {}),
    "cut off": (["one two three", "one"], {"max_tokens": 2}),
    "failing on length": (["one two three", "one"], {"max_tokens": 2, "fail_on": "length"}),
    "samples": (["one two"], {"n": 3, "seed": 5, "temperature": 0.7}),
    "a stop string": (["one two three"], {"stop": " three"}),
    "truncated": (["one two three"], {"truncate_prompt_tokens": 2}),
    "bad rows": (["fine", "", "word " * 30_000, "\ud800"], {}),
}
names = count()


def flags(options):
    pairs = ((name.replace("_", "-"), value) for name, value in options.items())
    return [word for name, value in pairs for word in ("-n" if name == "n" else f"--{name}", value)]


class Ways:
    """Each way gives flat rows."""

    def __init__(self, shell, pool):
        self.shell, self.pool, self.inputs = shell, pool, ["in.jsonl"]
        (shell.folder / "same.py").write_text(FUNCTION)

    def command(self, *words, status):
        return self.shell.call(*words, "--broker", self.pool.address, status=status).stdout

    def run(self, options, status=0):
        rows = read_rows(self.command("run", *self.inputs, "--template", "{say}", *flags(options), status=status))
        return [row.pop("input") | row for row in rows]

    def run_flat(self, options, status=0):
        words = ["run", *self.inputs, "--template", "{say}", "--flat"]
        return read_rows(self.command(*words, *flags(options), status=status))

    def submit(self, options, status=0):
        name = f"same-{next(names)}"
        self.command("submit", *self.inputs, "--template", "{say}", *flags(options), "--name", name, status=0)
        return [row.pop("input") | row for row in read_rows(self.command("results", name, status=status))]

    def map(self, options, status=0):
        return list(self.pool.map("{say}", [self.shell.folder / name for name in self.inputs], **options))

    def map_row_by_row(self, options, status=0):
        return self.map(options | {"concurrency": 2})

    def function(self, options, status=0):
        return read_rows(self.command("run", *self.inputs, "--fn", "same.py:ask", *flags(options), status=status))


@pytest.fixture
def ways(shell, pool):
    return Ways(shell, pool)


def code(row):
    return row["error"] and row["error"]["code"]


@pytest.mark.parametrize("case", CASES)
def test_every_way_gives_the_same_rows_and_the_same_exit_status(ways, case):
    texts, options = CASES[case]
    write_rows(ways.shell.folder / "in.jsonl", [{"id": "007", "say": text} for text in texts])
    status = 3 if case in ("failing on length", "bad rows") else 0
    expected = ways.run(options, status)
    assert [row["say"] for row in expected] == texts
    for way in (ways.run_flat, ways.submit, ways.map, ways.map_row_by_row):
        assert way(options, status) == expected, way.__name__
    # A call that fails raises in the function, so its row has the code but not the text.
    for row, its in zip(expected, ways.function(options, status), strict=True):
        assert (its["index"], its["id"], code(its)) == (row["index"], row["id"], code(row))
        assert code(row) or [its[key] for key in OF_AN_ANSWER] == [row[key] for key in OF_AN_ANSWER]


def test_every_way_names_the_file_that_a_row_came_from(ways):
    ways.inputs = [ways.shell.folder / name for name in ("a.jsonl", "b.jsonl")]
    for path in ways.inputs:
        write_rows(path, [{"say": path.stem}])
    for way in (ways.run, ways.run_flat, ways.submit, ways.map, ways.map_row_by_row):
        assert [row["source"] for row in way({})] == [str(path) for path in ways.inputs], way.__name__


def test_a_classs_validators_run_with_and_without_a_function(ways):
    write_rows(ways.shell.folder / "in.jsonl", [{"say": json.dumps({"stars": stars})} for stars in (3, 0, 9)])
    options = {"json_schema": f"{ways.shell.folder}/same.py:Rating"}
    for way in (ways.run, ways.run_flat, ways.map, ways.map_row_by_row):
        assert [code(row) for row in way(options, 3)] == [None, "invalid_json", "function_error"], way.__name__
    assert [code(row) for row in ways.function(options, 3)] == [None, "check_failed", "function_error"]


@pytest.fixture
def seeds_of(sent):
    """Runs something, and gives each prompt that it sent with its seed."""

    def seeds_of(way, **options):
        way(options)
        return sorted((body.prompt, body.seed) for body in sent.take())

    return seeds_of


def test_a_rows_seed_follows_from_its_request_and_the_equal_ones_before_it_whichever_way_it_runs(ways, seeds_of):
    def write(*texts):
        write_rows(ways.shell.folder / "in.jsonl", [{"say": text} for text in texts])

    write("same", "same", "other", "same")
    seeds = seeds_of(ways.run, seed=1)
    assert len({seed for _, seed in seeds + seeds_of(ways.run, seed=2**70)}) == 8
    for way in (ways.submit, ways.map, ways.map_row_by_row, ways.function):
        assert seeds_of(way, seed=1) == seeds, way.__name__
    assert seeds_of(ways.run, seed=1, cache="cache") == seeds
    assert sorted(seeds_of(ways.run, seed=1, shard="0/2") + seeds_of(ways.run, seed=1, shard="1/2")) == seeds
    write("other", "same", "same", "same")
    assert seeds_of(ways.run, seed=1) == seeds


def test_a_seeded_functions_row_has_a_templates_seed_whatever_its_other_columns_hold(ways, seeds_of):
    rows = [{"id": f"row-{number}", "kind": "shared", "say": f"text {number}"} for number in range(3)]
    write_rows(ways.shell.folder / "in.jsonl", rows)
    assert seeds_of(ways.function, seed=1) == seeds_of(ways.run, seed=1)


@pytest.mark.vllm
@pytest.mark.slow
@pytest.mark.timeout(900)
def test_every_way_draws_the_same_samples_from_a_real_model(shell):
    write_rows(shell.folder / "in.jsonl", [{"say": text} for text in ("Once upon", "My cat", "Once upon")])
    options = {"seed": 7, "temperature": 1.5, "max_tokens": 8}
    with Pool(MODEL, workers=1, kv_cache_memory_bytes=2**28, **EXACT) as pool:
        ways = Ways(shell, pool)
        samples = [row["text"] for row in ways.run(options)]
        assert len(set(samples)) == 3
        for way in (ways.submit, ways.map, ways.map_row_by_row, ways.function):
            assert [row["text"] for row in way(options)] == samples, way.__name__
        # The first of several samples, and the start of a longer one, are that same sample.
        longer = ways.run(options | {"n": 2, "max_tokens": 12})
        assert all(row["text"].startswith(text.rstrip("\ufffd")) for row, text in zip(longer, samples, strict=True))
