import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tests.support import wait_until


def collected(hash_seed):
    command = [sys.executable, "-m", "pytest", "--collect-only", "-q", "-m", "", "-p", "no:cacheprovider"]
    env = os.environ | {"PYTHONHASHSEED": str(hash_seed)}
    listing = subprocess.check_output(command, cwd=Path(__file__).parents[1], env=env, text=True)
    return [line for line in listing.splitlines() if "::" in line]


@pytest.mark.slow
def test_the_ids_of_the_tests_depend_on_neither_the_clock_nor_the_order_of_a_set():
    """Otherwise xdist refuses the whole suite, but only on some runs."""
    first, second_then = collected(1), int(time.time())
    wait_until(lambda: int(time.time()) > second_then)
    assert first
    assert collected(2) == first
