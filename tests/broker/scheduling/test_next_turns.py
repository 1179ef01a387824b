"""A pipeline's next turns go back to their workers, and new rows go where rows have ended."""

import pytest

from promptmill.client.transport.live_job_state import LiveJobState
from tests.broker.rig import prompts, rows


class Pipeline:
    def __init__(self, rig, client):
        self._rig, self._tracker, self.record = rig, client.tracker, LiveJobState(None, 0)
        self._tracker.open(self.record)

    def start(self, name, how_many):
        self._add([text + " word" * 100 for text in prompts(name, how_many)], ahead=False)

    def answer_and_go_on(self, worker):
        texts = worker.running
        worker.finish()
        self._add([f"{text} and then" for text in texts], ahead=True)

    def _add(self, texts, ahead):
        self.record.add(rows(texts), ahead=ahead)
        self._tracker.touch(self.record)
        self._rig.settle()


@pytest.fixture
def workers(rig):
    return rig.worker("a", limit=200), rig.worker("b", limit=200)


@pytest.fixture
def pipeline(rig, client, workers):
    """Each worker runs the second turns of 50 rows."""
    pipeline = Pipeline(rig, client)
    pipeline.start("row", 100)
    for worker in workers:
        pipeline.answer_and_go_on(worker)
    return pipeline


def test_a_burst_of_next_turns_stays_with_its_worker_while_the_others_rows_are_with_the_client(pipeline, workers):
    a, b = workers
    b.finish()
    pipeline.answer_and_go_on(a)
    assert (len(a.running), len(b.running)) == (50, 0)


def test_new_rows_go_where_rows_have_ended_and_not_where_rows_will_come_back(rig, pipeline, workers):
    a, b = workers
    a.finish()
    rig.wait(0.5)
    b.finish()
    pipeline.start("new", 50)
    assert (len(a.running), len(b.running)) == (50, 0)


def test_rows_that_do_not_come_back_leave_no_worker_idle(rig, pipeline, workers):
    a, b = workers
    a.finish()
    rig.wait(0.5)
    b.finish()
    a.offer(0)
    pipeline.start("new", 50)
    while pipeline.record.counts.finished < pipeline.record.counts.queued:
        rig.wait(2)
        assert b.running
        b.finish()
