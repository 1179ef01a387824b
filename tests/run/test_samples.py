"""Samples that should differ do, and those that should not are reused.

The simulated engine only echoes, so a sample is told by its seed, or by whether it had to be asked for.
"""

import asyncio
import random

import pytest

from promptmill import LLM, Client, Pool
from tests.support import write_rows

POEM = {"prompt": "a poem"}
FUNCTION = "async def ask(llm, row):\n    return (await llm.generate(row['prompt'])).text\n"


async def ask(llm, row):
    return (await llm.generate(row["prompt"])).text


either_kind = pytest.mark.parametrize("fn", ["{prompt}", ask], ids=["template", "function"])
either_command = pytest.mark.parametrize("kind", [[], ["--fn", "ask.py:ask"]], ids=["plain", "function"])


@pytest.fixture
def run(shell, pool, sent):
    """Runs the command, and gives the seeds of the requests that it made."""
    (shell.folder / "ask.py").write_text(FUNCTION)

    def run(*words):
        shell.call("run", *words, "--broker", pool.address)
        return sent.take_seeds()

    return run


@either_command
def test_equal_rows_in_different_shards_get_the_seeds_of_the_whole_input(shell, run, kind):
    write_rows(shell.folder / "in.jsonl", [POEM] * 6)
    whole = run("in.jsonl", *kind, "--seed", 1)
    shards = [seed for shard in ("0/2", "1/2") for seed in run("in.jsonl", *kind, "--seed", 1, "--shard", shard)]
    assert sorted(shards) == whole and len(set(whole)) == 6


@either_command
def test_shards_that_share_a_cache_do_not_take_each_others_samples(shell, run, kind):
    write_rows(shell.folder / "in.jsonl", [POEM] * 6)
    made = [len(run("in.jsonl", *kind, "--cache", "cache", *more)) for more in (["--shard=0/2"], ["--shard=1/2"], [])]
    assert made == [3, 3, 0]


@either_command
def test_from_a_folder_to_a_folder_a_files_samples_do_not_depend_on_the_other_files(shell, run, kind):
    for folder, names in {"all": "abc", "first": "a", "rest": "bc"}.items():
        (shell.folder / folder).mkdir()
        for name in names:
            write_rows(shell.folder / folder / f"{name}.jsonl", [POEM] * 2)
    whole, first, rest = (run(name, "-o", f"{name}-out/", *kind, "--seed", 1) for name in ("all", "first", "rest"))
    assert sorted(first + rest) == whole and len(set(whole)) == 6


@either_command
def test_a_seed_depends_on_neither_n_nor_max_tokens_nor_on_how_answers_are_kept(shell, run, kind):
    write_rows(shell.folder / "in.jsonl", [POEM, POEM, {"prompt": "a song"}])
    command = ["in.jsonl", *kind, "--seed", 1]
    seeds = run(*command)
    for more in (["-n", 3], ["--max-tokens", 1], ["--cache", "cache"], ["-o", "out.jsonl", "--update"]):
        assert run(*command, *more) == seeds, more
    assert not set(run(*command, "--temperature", 0.5)) & set(seeds)


@either_kind
def test_1_and_1_point_0_are_the_same_temperature(pool, tmp_path, fn):
    reused = [pool.map(fn, [POEM], output=tmp_path / "out.jsonl", temperature=each).reused for each in (1, 1.0, 0.9)]
    assert reused == [0, 1, 0]


def test_a_batch_lines_numbers_and_keys_may_be_written_in_any_way(shell, run):
    def made(body):
        line = {"custom_id": "a", "method": "POST", "url": "/v1/completions", "body": body}
        write_rows(shell.folder / "in.jsonl", [line])
        return len(run("in.jsonl", "--cache", "cache"))

    assert [made({"prompt": "a", "temperature": 1}), made({"temperature": 1.0, "prompt": "a"})] == [1, 0]


@either_kind
def test_each_map_without_an_output_draws_anew_and_a_new_client_replays_them(pool, tmp_path, fn):
    def made_in_each(rounds):
        with Client(pool.address, cache=tmp_path) as client:
            return [2 - client.map(fn, [POEM, POEM]).reused for _ in range(rounds)]

    assert made_in_each(2) == [2, 2]
    assert made_in_each(3) == [0, 0, 2]


@either_kind
def test_under_a_clients_seed_each_map_has_new_seeds_in_an_order_that_repeats(pool, sent, fn):
    def rounds(**options):
        with Client(pool.address, seed=1) as client:
            return [client.map(fn, [POEM], **options) and sent.take_seeds()[0] for _ in range(3)]

    first = rounds()
    assert len(set(first)) == 3 and rounds() == first
    assert len(set(rounds(seed=2))) == 1, "a map that is given a seed of its own is meant to repeat"


def test_map_draws_anew_under_the_default_seed_of_llm(sent):
    llm = LLM("echo", engine="sim", step_ms=0)
    with llm.pool as pool:
        seeds = {pool.map(ask, [POEM]) and sent.take_seeds()[0] for _ in range(3)}
    assert len(seeds) == 3


def test_what_has_one_right_result_is_reused_by_every_map(pool, tmp_path):
    async def certain(llm, row):
        await llm.generate("a", temperature=0), await llm.embed("a"), await llm.choose("a", ["a", "b"])
        return await llm.step(random_number)

    with Client(pool.address, cache=tmp_path) as client:
        first, second = (client.map(certain, [POEM]) for _ in range(2))
        assert (first.reused, second.reused) == (0, 3) and list(first) == list(second)
        assert [client.map("{prompt}", [POEM], temperature=0).reused for _ in range(2)] == [0, 1]


async def random_number():
    return random.random()


@pytest.mark.parametrize("seed", [None, 1])
def test_concurrent_branches_keep_their_samples_whichever_arrives_first(tmp_path, seed):
    def answers_by_branch(first):
        async def branches(llm, row):
            has_asked = asyncio.Event()

            async def branch(name):
                if name != first:
                    await has_asked.wait()
                output = await llm.generate("an idea " * 100, max_tokens=1)
                has_asked.set()
                # This tells the two answers apart, since only the later one found its prompt in the engine's cache.
                return output.num_cached_tokens > 0

            return await asyncio.gather(branch("left"), branch("right"))

        return next(iter(pool.map(branches, [POEM], output=tmp_path / "out.jsonl", seed=seed)))["result"]

    with Pool("echo", engine="sim", workers=1, step_ms=0) as pool:
        assert answers_by_branch("right") == answers_by_branch("left") == [True, False]


def test_an_answer_that_may_not_be_reused_only_resumes_a_run_that_was_cut_short(pool, tmp_path):
    url = {"type": "image_url", "image_url": {"url": "http://127.0.0.1:1/latest.png"}}  # Nothing is fetched.

    async def volatile(llm, row):
        assert row["prompt"] != "bad"
        await llm.chat("a", cache=False)
        await llm.chat([{"role": "user", "content": [{"type": "text", "text": "a"}, url]}])
        if is_cut_short:
            raise KeyboardInterrupt
        return 1

    def reused():
        return pool.map(volatile, ["good", "bad"], output=tmp_path / "out.jsonl").reused

    is_cut_short = True
    with pytest.raises(KeyboardInterrupt):
        reused()
    is_cut_short = False
    assert [reused(), reused()] == [2, 0], "a run with a failed row has ended too"
