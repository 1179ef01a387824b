"""The packer that is kept between calls."""

import time
from concurrent.futures import ThreadPoolExecutor

import msgpack
import pytest

from promptmill.packing import Packer


def test_a_value_that_fails_or_is_large_leaves_nothing_in_the_next():
    packer = Packer()
    with pytest.raises(TypeError):
        packer.pack(["half", object()])
    for value in (["next"], "x" * 2**20, {"last": 1}):
        assert packer.pack(value) == msgpack.packb(value)


def test_threads_that_take_turns_within_a_value_do_not_mix_their_bytes():
    packer = Packer(default=lambda value: time.sleep(0.001))
    with ThreadPoolExecutor(4) as threads:
        packed = list(threads.map(lambda number: packer.pack([number, object(), number]), range(40)))
    assert [msgpack.unpackb(each) for each in packed] == [[number, None, number] for number in range(40)]
