"""A `map` gives its files back without waiting for a garbage collection, which a large program seldom has."""

import gc
import os
from pathlib import Path

import pytest

from tests.run.functions.rig import echo, questions
from tests.support import wait_until, write_rows


@pytest.fixture
def without_collections():
    gc.disable()
    yield
    gc.enable()


def files_in(folder):
    """Those that this process has open, with any that were deleted."""
    return [path for path in map(os.path.realpath, Path("/proc/self/fd").iterdir()) if path.startswith(str(folder))]


@pytest.mark.usefixtures("without_collections")
@pytest.mark.parametrize("fn", [echo, "{question}"], ids=["function", "template"])
@pytest.mark.parametrize("share", [None, (0, 1)], ids=["whole", "by file"])
def test_no_file_stays_open_once_the_result_is_dropped(pool, tmp_path, fn, share):
    write_rows(tmp_path / "in.jsonl", questions(2))
    rows = iter(pool.map(fn, tmp_path / "in.jsonl", output=f"{tmp_path}/out/", cache=tmp_path / "c", shard_files=share))
    assert [row["index"] for row in rows] == [0, 1]
    wait_until(lambda: not files_in(tmp_path), 10)
