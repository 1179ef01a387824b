"""What is kept holds no prompt, and a reused answer has its prompt all the same."""

import copy
import shutil

import pytest

from promptmill import Client, Pool
from promptmill.protocol.bodies import pack
from tests.support import EXACT, MODEL, ROOT, SIM, write_rows

SECRET = "PATIENT-1234"
# The simulated engine repeats only the last turn.
CHAT = [{"role": "system", "content": f"the file of {SECRET}"}, {"role": "user", "content": "label it"}]


def everything_in(*folders):
    return b"".join(path.read_bytes() for folder in folders for path in folder.rglob("*") if path.is_file())


def prompt_of(output):
    return output.prompt, output.prompt_token_ids


async def label(llm, row):
    return (await llm.chat(row["messages"])).text


def test_no_way_of_asking_leaves_the_prompt_or_its_tokens_on_the_disk(shell, pool):
    cache = shell.folder / "cache"
    write_rows(shell.folder / "in.jsonl", [{"messages": CHAT}])
    shell.call("run", "in.jsonl", "-o", "run.jsonl", "--cache", cache, "--broker", pool.address)
    with Client(pool.address, cache=cache) as client:
        client.chat(CHAT, {"max_tokens": 5}), client.embed(f"the file of {SECRET}")
        client.map(label, [{"messages": CHAT}], output=shell.folder / "map.jsonl", keep_columns=[])
    kept = everything_in(cache, *shell.folder.glob("*.state"))
    assert b"label it" in kept and SECRET.encode() not in kept
    assert b"".join(map(pack, pool.tokenize(f"of {SECRET}"))) not in kept


def check_that_prompts_are_rebuilt(pool, folder):
    async def show(llm, row):
        chat, text = await llm.chat(CHAT), await llm.generate(row["prompt"])
        return [prompt_of(chat), prompt_of(copy.copy(text))]

    def prompts():
        with Client(pool.address, cache=folder) as client:
            called = [*client.chat(CHAT, {"max_tokens": 2}), *client.generate("a b c", {"max_tokens": 2})]
            mapped = client.map(show, ["one row", "another"], max_tokens=2)
        return [*map(prompt_of, called)], [row["result"] for row in mapped], mapped.reused

    first, second = prompts(), prompts()
    assert SECRET in first[0][0][0] and first[0][0][1]
    assert second == (*first[:2], 4)


def test_a_reused_answer_has_the_prompt_that_it_had_at_first(pool, tmp_path):
    check_that_prompts_are_rebuilt(pool, tmp_path)


@pytest.mark.vllm
@pytest.mark.slow
@pytest.mark.timeout(900)
def test_a_real_engine_rebuilds_the_same_prompt(tmp_path):
    with Pool(MODEL, workers=1, kv_cache_memory_bytes=2**28, **EXACT) as pool:
        check_that_prompts_are_rebuilt(pool, tmp_path)
    assert SECRET.encode() not in everything_in(tmp_path)


def test_the_prompts_that_release_0_2_kept_go_when_its_state_is_migrated(shell):
    shutil.copytree(ROOT / "tests/promises/format2", shell.folder, dirs_exist_ok=True)
    state = shell.folder / "mapped.jsonl.state"
    assert b"prompt_token_ids" in everything_in(state)
    # The engine would crash on any answer that was lost on the way.
    command = ["run", "in.jsonl", "-o", "mapped.jsonl", *SIM, "--fn", "pipeline.py:steps", "--seed", 1]
    shell.call(*command, "--crash-on", "Say")
    assert b"prompt_token_ids" not in everything_in(state)
