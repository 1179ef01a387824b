"""A client's cache, its schemas, and `promptmill cache`."""

import json
import sqlite3
import time

import pytest
from pydantic import BaseModel

from promptmill import Client, Pool, StateError, UsageError, WaitTimeoutError
from promptmill.client.cache.answer_file import CacheEntry
from promptmill.client.cache.answer_folder import AnswerFolder
from tests.run.functions.rig import engines_answer
from tests.support import sentences, texts

CHAT = [{"role": "user", "content": "a b"}]


def test_a_new_client_replays_what_an_earlier_one_was_answered(tmp_path):
    def calls(client, prompts):
        lazily = sorted(client.as_completed(iter(["x", "y"])), key=lambda pair: pair[0])
        embedded = client.embed("a")[0].outputs.embedding
        return texts(client.generate(prompts)), client.chat(CHAT)[0].text, embedded, [each.text for _, each in lazily]

    with Pool("echo", engine="sim", workers=1, step_ms=1, cache=tmp_path / "cache") as pool:
        with engines_answer(pool, 104):
            first = calls(pool, sentences(100))
        with engines_answer(pool, 1), Client(pool.address, cache=tmp_path / "cache") as client:
            again = calls(client, ["new", *sentences(100)])
        assert again == (["new", *first[0]], *first[1:])
        # The same request again on one client is a new draw, and so is one that asks for that.
        with engines_answer(pool, 2), Client(pool.address, cache=tmp_path / "cache") as client:
            client.chat(CHAT), client.chat(CHAT), client.chat(CHAT, cache=False)


def test_a_bad_prompt_fails_alone_and_a_timeout_holds_while_no_worker_is_there(shell, pool, tmp_path):
    with Client(pool.address, cache=tmp_path) as client:
        assert [bool(output.error) for output in client.generate(["a", 5.0, ""])] == [False, True, True]
        with pytest.raises(UsageError, match="give True or False"):
            client.generate("a", cache=str(tmp_path))
    _, address = shell.start_listening("broker", "--state", "state")
    with Client(address, cache=tmp_path) as client, pytest.raises(WaitTimeoutError):
        client.generate("a", timeout=0.3)


def test_writers_at_the_same_time_have_a_file_each_and_later_ones_take_those_over(tmp_path):
    for turn in range(3):
        folders = [AnswerFolder(tmp_path) for _ in range(2)]
        for number, folder in enumerate(folders):
            folder.add([CacheEntry(bytes([turn, number]), "fingerprint", 0, b"answer")])
        assert len(folders[0].find([bytes([each, number]) for each in range(3) for number in range(2)])) == 2 * turn + 2
        for folder in folders:
            folder.close()
    assert len(list(tmp_path.glob("*.db"))) == 2


def test_a_file_of_a_later_format_is_refused(tmp_path):
    sqlite3.connect(tmp_path / "answers-later.db").execute("pragma user_version = 2").connection.close()
    with pytest.raises(StateError, match="upgrade promptmill"):
        AnswerFolder(tmp_path).find([b"key"])


def test_the_command_shows_the_size_and_prunes_the_oldest(shell, monkeypatch):
    def cache(*words):
        return json.loads(shell.run("cache", "cache", "--json", *words).stdout)

    folder, now = AnswerFolder(shell.folder / "cache"), time.time()
    for days in range(100, 0, -1):
        monkeypatch.setattr(time, "time", lambda days=days: now - days * 86_400 + 3600)
        folder.add([CacheEntry(bytes([days]), "fingerprint", 0, bytes(20_000))])
    monkeypatch.undo()
    assert shell.call("cache", "cache").stdout.startswith("100 answers in 2.")
    assert (cache("--older-than", "90d")["removed"], cache()["answers"]) == (10, 90)
    pruned = cache("--max-size", "1M")
    assert 0.9 * 2**20 < pruned["bytes"] <= 2**20
    assert [kept.key[0] for kept in folder.find([bytes([days]) for days in range(101)])] == [
        *range(pruned["answers"], 0, -1)
    ]
    assert cache("--max-size", "0B")["answers"] == 0
    assert "no size" in shell.call("cache", "cache", "--max-size", "big", status=2).stderr
    assert "no folder" in shell.call("cache", "missing", status=2).stderr


class Rating(BaseModel):
    stars: int


def test_generate_and_chat_take_a_schema(pool):
    good, wrong, cut = pool.generate(['{"stars": 4}', '{"stars": "many"}', "a b c"], {"max_tokens": 2}, schema=Rating)
    assert (good.parsed, wrong.error.code, cut.error.code) == (Rating(stars=4), "invalid_json", "length")
    [output] = pool.chat([{"role": "user", "content": "[1, 2]"}], schema={"type": "array"})
    assert (output.parsed, output.text) == ([1, 2], "[1, 2]")
