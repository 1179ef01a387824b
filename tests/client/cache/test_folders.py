"""Which of several kept answers is found, and a folder that very many hosts have written to."""

import resource
from contextlib import closing

import pytest

from promptmill.client.cache import pruning
from promptmill.client.cache.answer_cache import AnswerCache
from promptmill.client.cache.answer_file import AnswerFile, CacheEntry
from promptmill.client.cache.answer_folder import AnswerFolder
from promptmill.locks import holding
from promptmill.protocol.rows import FAILED, OK

KEYS = [b"a%05d" % number for number in range(300)]


def write_as(folder, host, *entries):
    with closing(AnswerFile(folder / f"answers-{host}-0-0.db")) as file:
        file.set_up()
        file._db.execute("pragma synchronous = off")
        file.add(entries)


@pytest.fixture
def crowded(tmp_path):
    """It has more files than this process may open."""
    for number, key in enumerate(KEYS):
        twice = CacheEntry(b"everywhere", "m|", OK, key, 2000.0 - number)
        write_as(tmp_path, f"pod{number}", CacheEntry(key, "m|", OK, key, 1000.0 + number), twice)
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, limits[1]))
    with closing(AnswerFolder(tmp_path)) as folder:
        yield folder
    resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def bodies(cache, *keys):
    return [entry and entry.body for entry in cache.find([(key, ["m|"]) for key in keys])]


def test_the_files_of_many_hosts_are_merged_but_for_one_that_is_being_written(crowded):
    with holding(crowded.path / "answers-pod7-0-0.lock"):
        assert bodies(AnswerCache(crowded), *KEYS, b"everywhere") == [*KEYS, KEYS[0]]
    assert [entry.kept_at for entry in crowded.find(KEYS)] == [1000.0 + number for number in range(300)]
    assert len([*crowded.path.iterdir()]) < 12 and (crowded.path / "answers-pod7-0-0.db").exists()


def test_a_folder_that_cannot_be_merged_is_still_read_written_and_pruned(crowded):
    with holding(crowded.path / "merge.lock"):
        crowded.add([CacheEntry(b"new", "m|", OK, b"answer")])
        assert bodies(AnswerCache(crowded), *KEYS, b"new") == [*KEYS, b"answer"]
        assert pruning.measure(crowded).answers == 601
        assert pruning.remove_up_to([crowded], 1099.0) == 100


def test_a_reader_misses_nothing_when_another_merges_the_files_under_it(crowded, caplog):
    with holding(crowded.path / "merge.lock"):
        crowded.find([b"any"])
    with closing(AnswerFolder(crowded.path)) as merging:
        merging.find([b"any"])
    crowded._listed_at = float("inf")  # However long that took, the reader's list of files counts as fresh.
    assert bodies(AnswerCache(crowded), *KEYS) == KEYS and not caplog.text


def test_a_good_answer_wins_then_the_runs_own_and_then_the_newest(tmp_path):
    own, shared = AnswerFolder(tmp_path / "own"), AnswerFolder(tmp_path)
    own.add([CacheEntry(b"a1", "m|", OK, b"own", 1.0), CacheEntry(b"a2", "m|", FAILED, b"failed", 9.0)])
    write_as(tmp_path, "x", *(CacheEntry(key, "m|", OK, b"new", 3.0) for key in (b"a1", b"a2", b"a3")))
    write_as(tmp_path, "y", CacheEntry(b"a2", "m|", FAILED, b"failed", 4.0), CacheEntry(b"a3", "m|", OK, b"old", 2.0))
    assert bodies(AnswerCache(own, shared, reads_shared=False), b"a1", b"a2", b"a3") == [b"own", b"failed", None]
    assert bodies(AnswerCache(own, shared, admits=lambda _, kept_at: kept_at > 3), b"a3") == [None]
    for cache in (AnswerCache(own, shared), AnswerCache(own)):
        assert bodies(cache, b"a1", b"a2", b"a3") == [b"own", b"new", b"new"]
