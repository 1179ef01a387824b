"""A run's time left. How near it is to the truth is tested in virtual time, with the broker."""

import contextlib

import pytest

from promptmill import Client
from promptmill.client.progress import Progress
from promptmill.errors import Terminated
from tests.support import SIM, sentences, write_rows


@pytest.mark.slow
def test_the_bar_of_a_run_gets_a_time_left_that_counts_the_rows_which_wait_on_the_disk(shell, monkeypatch):
    def stop_at_an_estimate(_, counts, *args, **kwargs):
        if counts.seconds_left:
            seen.append(counts)
            raise Terminated

    seen = []
    monkeypatch.setattr(Progress, "update", stop_at_an_estimate)
    write_rows(shell.folder / "in.jsonl", sentences(20_000))
    _, address = shell.start_listening("serve", *SIM, "--step-ms", 20, "--max-num-seqs", 8)
    with Client(address) as client, contextlib.suppress(Terminated):
        client.map("{prompt}", shell.folder / "in.jsonl", max_tokens=5)
    # The engine ends at most 80 rows a second, and the pool has been given only a fifth of them.
    assert seen[0].seconds_left > 0.7 * (20_000 - seen[0].finished) / 80
