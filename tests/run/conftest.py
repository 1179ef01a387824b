import pytest

from promptmill.client.jobs.live import LiveCall
from promptmill.client.jobs.stored import StoredJob
from promptmill.protocol.bodies import read_body


class Sent:
    """The requests that this process has sent for a model to run."""

    def __init__(self):
        self._rows = []

    def noting(self, rows):
        rows = list(rows)
        self._rows += rows
        return rows

    def take(self):
        """Their bodies, since this was last called."""
        rows, self._rows = self._rows, []
        bodies = [read_body(row.body) for row in rows if row.outcome is None]
        return [body for body in bodies if not body.prompt_only]

    def take_seeds(self):
        return sorted(body.seed or 0 for body in self.take())


@pytest.fixture
def sent(monkeypatch):
    sent, add, load = Sent(), LiveCall.add, StoredJob.load
    monkeypatch.setattr(LiveCall, "add", lambda call, rows, **named: add(call, sent.noting(rows), **named))
    monkeypatch.setattr(StoredJob, "load", lambda job, rows, **named: load(job, sent.noting(rows), **named))
    return sent
