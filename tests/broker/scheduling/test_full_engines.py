"""Rows that wait in a full engine move to an idle one, and a small call does not wait behind them."""

from collections import Counter

import pytest

from promptmill.protocol import messages as m
from tests.broker.rig import prompts

both_kinds = pytest.mark.parametrize("kind", ["generate", "submit"])


@both_kinds
def test_rows_that_wait_move_to_an_idle_worker_and_those_that_have_started_stay(rig, client, kind):
    busy = rig.worker("busy", limit=30, slots=10)
    getattr(client, kind)(prompts("row", 30))
    first, second = rig.worker("first", 30, slots=10), rig.worker("second", 30, slots=10)
    assert busy.running == busy.started[:10]
    assert (len(first.running), len(second.running)) == (10, 10)
    for worker in (busy, first, second):
        worker.finish()
    rig.wait(1)
    totals = client.call(m.GetStatus())["totals"]
    assert (totals["completed"], totals["retries"]) == (30, 0)


def test_no_row_moves_while_every_worker_has_work(rig, client):
    busy, other = rig.worker("busy", limit=20, slots=10), rig.worker("other", limit=20, slots=20)
    client.generate(prompts("row", 40))
    other.finish(12)
    assert (len(busy.running), len(other.running)) == (20, 8)
    other.finish(4)
    assert (len(busy.running), len(other.running)) == (12, 12)


def test_a_row_that_is_pinned_to_its_worker_does_not_move(rig, client):
    busy, idle = rig.worker("busy", limit=20, slots=10, rank=0), rig.worker("idle", rank=1)
    client.generate(prompts("row", 20), rank=0)
    assert (len(busy.started), len(busy.running), idle.running) == (20, 20, [])


@both_kinds
@pytest.mark.parametrize("priority", [-1, 0])
def test_a_small_call_starts_at_once_in_a_full_engine(rig, client, kind, priority):
    worker = rig.worker(limit=100, slots=64)
    client.submit(prompts("batch", 1000))
    getattr(client, kind)(prompts("small", 5), priority=priority)
    assert worker.hurried == prompts("small", 5)


@pytest.mark.parametrize(("rows", "priority"), [(5, 1), (500, -1)], ids=["a later priority", "a large job"])
def test_these_wait_for_room(rig, client, rows, priority):
    worker = rig.worker(limit=100, slots=64)
    client.submit(prompts("batch", 1000))
    client.generate(prompts("other", rows), priority)
    assert len(worker.running) == 100


def test_a_call_is_urgent_beside_small_calls_only_at_an_earlier_priority(rig, client):
    worker = rig.worker(limit=8, slots=8)
    for text in prompts("call", 20):
        client.generate([text])
    client.generate(["urgent"], priority=-1)
    assert worker.hurried == ["urgent"]


def test_small_calls_take_at_most_half_of_an_engine_from_a_batch(rig, client):
    worker = rig.worker(limit=20, slots=16)
    client.submit(prompts("batch", 1000))
    for text in prompts("call", 50):
        client.generate([text], priority=-1)
    assert Counter(text.split()[0] for text in worker.running) == {"batch": 20, "call": 8}


def test_a_small_call_goes_to_an_idle_worker_and_disturbs_no_batch(rig, client):
    busy, idle = rig.worker("busy", 100, slots=100, rank=0), rig.worker("idle", 100, slots=100, rank=1)
    client.generate(prompts("batch", 1000), rank=0)
    client.generate(prompts("small", 5), priority=-1)
    assert (busy.hurried, len(idle.running)) == ([], 5)
