"""Live and stored jobs start their rows in the same order."""

import uuid
from itertools import groupby

import pytest
from hypothesis import given
from hypothesis import strategies as st

from promptmill.client.transport.live_job_state import LiveJobState
from promptmill.protocol import messages as m
from tests.broker.rig import Rig, rows
from tests.protocol.strategies import seeded


def add(client, job, requests, bulk=False):
    batch = [row for text, max_tokens in requests for row in rows([text], max_tokens)]
    client.call(m.AddRows(job, uuid.uuid4().hex, b"", batch, bulk=bulk))


def started(kind, batches):
    """The prompts in the order that one worker gets them. Each comes with its `max_tokens`."""
    rig = Rig()
    worker, client = rig.worker(limit=0), rig.client()
    if kind == "live":
        record = LiveJobState(None, 0)
        record.add([row for batch in batches for text, max_tokens in batch for row in rows([text], max_tokens)])
        client.tracker.open(record)
    else:
        job = client.open_job()
        for batch in batches:
            add(client, job, batch, bulk=True)
        client.call(m.CloseJob(job))
    worker.offer(4)
    worker.finish_everything()
    return worker.started


@pytest.mark.parametrize("kind", ["live", "stored"])
@pytest.mark.parametrize("padding", ["", " word" * 30, " word" * 300])
def test_the_longest_answers_start_first_however_short_the_prompts(kind, padding):
    batches = [[(f"{batch}-{row}{padding}", 10) for row in range(20)] for batch in range(3)]
    batches[1][7], batches[2][19] = (f"long{padding}", 500), (f"unlimited{padding}", 0)
    assert [text.split()[0] for text in started(kind, batches)[:2]] == ["unlimited", "long"]


@pytest.mark.parametrize("kind", ["live", "stored"])
def test_questions_on_a_document_stay_together_and_go_by_their_longest_answer(kind):
    lengths = [{"a": 50, "b": 10, "c": 70}, {"a": 5, "b": 90, "c": 20}, {"a": 60, "b": 30, "c": 1}]
    batches = [[(f"{name * 1000} {length}?", length) for name, length in batch.items()] for batch in lengths]
    assert [name for name, _ in groupby(text[0] for text in started(kind, batches))] == ["b", "c", "a"]


@pytest.mark.parametrize(
    ("count", "words", "limits", "starts"),
    [(1024, 5, [9], True), (1000, 5, [9], False), (1024, 200, [9], False), (1024, 5, [9, 500], False)],
)
def test_a_stored_job_waits_for_more_rows_only_if_sorting_may_help(count, words, limits, starts):
    rig = Rig()
    worker, client = rig.worker(), rig.client()
    batch = [(f"{row}{' word' * words}", limits[row % len(limits)]) for row in range(count)]
    add(client, client.open_job(), batch, bulk=True)
    assert bool(worker.started) == starts


requests = st.tuples(st.sampled_from("abcd"), st.sampled_from([3, 100, 400, 2000]), st.sampled_from([0, 5, 6, 900]))


def with_prompts(batches):
    numbered = iter(range(10**6))
    return [[(f"{name * size} {next(numbered)}", limit) for name, size, limit in batch] for batch in batches]


@seeded(60)
@given(st.lists(st.lists(requests, min_size=1, max_size=8), min_size=1, max_size=5))
def test_a_stored_job_that_arrives_in_batches_runs_in_the_order_of_a_live_one(batches):
    assert started("stored", with_prompts(batches)) == started("live", with_prompts(batches))


@seeded(60)
@given(st.lists(st.tuples(st.lists(requests, min_size=1, max_size=30), st.sampled_from(["bulk", "", "restart"]))))
def test_rows_that_arrive_while_a_job_runs_are_each_answered_once(steps):
    rig = Rig()
    worker, client = rig.worker(limit=2), rig.client()
    job, batches = client.open_job(), with_prompts([batch for batch, _ in steps])
    for batch, (_, how) in zip(batches, steps, strict=True):
        if how == "restart":
            rig.restart_broker()
            rig.wait(3)
        add(client, job, batch, bulk=how == "bulk")
        rig.wait(1)
        worker.finish()
    client.call(m.CloseJob(job))
    rig.wait(3)
    worker.finish_everything()
    assert client.results(job) == [text for batch in batches for text, _ in batch]
    assert rig.database.execute("select count(*) from queue").fetchone() == (0,)
