"""Whatever one peer says, the broker carries on, and the others' jobs come out right."""

import contextlib
import dataclasses
import uuid

import msgpack
import pytest
from hypothesis import given
from hypothesis import strategies as st

from promptmill.broker.core import Broker
from promptmill.broker.scheduling.crash_isolation import RESTART_WAIT_S
from promptmill.broker.storage.store import Store
from promptmill.errors import JobError
from promptmill.protocol import limits
from promptmill.protocol import messages as m
from promptmill.protocol.codec import VERSION, decode, encode
from promptmill.protocol.parts import part_ticket
from promptmill.protocol.rows import Request
from tests.broker.rig import Rig, prompts, rows, text_of
from tests.protocol.strategies import instances, seeded
from tests.simulation.invariants import check_broker

OWN_STORED, OWN_LIVE, UNKNOWN, THEIR_STORED, THEIR_LIVE = (digit * 32 for digit in "12345")
OPENINGS = {
    "stranger": [],
    "client": [
        m.ClientHello([]),
        m.OpenJob(OWN_STORED, "own", None, 0, None, "submit"),
        m.Open(OWN_LIVE, None, 0, None),
    ],
    "worker": [m.WorkerHello(m.WorkerInfo("odd", "host", 1, "model"), {}, 0, 0), m.Report("ready", 2, 0, 0)],
}


def absurd(kind):
    # Any client may act on a stored job, and any worker may answer a request, so those would do no wrong.
    job_ids = [OWN_STORED, OWN_LIVE, UNKNOWN]
    if kind is not m.Outputs:
        job_ids += [THEIR_LIVE] if issubclass(kind, m.JobCall) else [THEIR_LIVE, THEIR_STORED]
    if kind is m.ChangeState:  # and a pause is meant to stop the others
        return instances(kind).filter(lambda change: change.model not in (None, "", "model"))
    return instances(kind, st.sampled_from(job_ids))


ABSURD = {kind: absurd(kind) for kind in m.ALL}


def say(rig, messages):
    for number, message in enumerate(messages):
        rig.inbox.append((b"odd", encode(message, 1, number)))
        rig.settle()
        check_broker(rig.broker)


@contextlib.contextmanager
def others_at_work():
    """Gives the rig, and then demands that a stored and a live job end as they should."""
    rig = Rig()
    with contextlib.closing(rig.database):
        client, worker = rig.client(), rig.worker("honest worker", limit=2)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(uuid, "uuid4", lambda: uuid.UUID(THEIR_STORED))
            job = client.submit(prompts("stored", 6))
            patch.setattr(uuid, "uuid4", lambda: uuid.UUID(THEIR_LIVE))
            record = client.generate(prompts("live", 6))
        yield rig
        client.call(m.GetStatus())
        rig.broker.drop(b"odd", rig.now)
        rig.settle()
        worker.finish_everything()
        if not (record.counts.finished == len(client.results(job)) == 6):
            rig.wait(RESTART_WAIT_S + 1)
            worker.finish_everything()
        assert client.results(job) == prompts("stored", 6)
        assert [text_of(output.body) for output in sorted(record.read())] == prompts("live", 6)


@pytest.mark.parametrize("kind", m.ALL)
@seeded(20)
@given(role=st.sampled_from(list(OPENINGS)), data=st.data())
def test_an_absurd_message_of_any_kind_harms_no_one_else(kind, role, data):
    with others_at_work() as rig:
        say(rig, [*OPENINGS[role], data.draw(ABSURD[kind])])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("role", "kinds"),
    [
        ("worker", [m.WorkerHello, m.Report, m.Heartbeat, m.Died, m.Outputs]),
        ("client", [m.ClientHello, m.Open, m.Feed, m.Close, *(kind for kind in m.ALL if issubclass(kind, m.Call))]),
    ],
)
@seeded(100)
@given(data=st.data())
def test_a_series_of_absurd_messages_harms_no_one_else(role, kinds, data):
    messages = data.draw(st.lists(st.one_of([ABSURD[kind] for kind in kinds]), min_size=4, max_size=10))
    with others_at_work() as rig:
        say(rig, OPENINGS[role] + messages)


@seeded(50)
@given(changes=st.lists(instances(m.ChangeState), min_size=1, max_size=8))
def test_any_series_of_controls_is_answered_and_stored(changes):
    rig = Rig()
    with contextlib.closing(rig.database):
        rig.worker("gone")
        rig.broker.drop(next(iter(rig.broker._workers)), rig.now)
        client = rig.client()
        for change in changes:
            with contextlib.suppress(JobError):
                client.call(dataclasses.replace(change, model="model"))
        restarted = Broker(Store(rig.database), rig.now)
        assert restarted.controls.state_of("model") == rig.broker.controls.state_of("model")


def test_a_worker_without_a_model_is_refused():
    with others_at_work() as rig:
        hello = m.WorkerHello(m.WorkerInfo("odd", "host", 1, model=""), {}, 0, 0)
        assert "model" in refusal(rig, encode(hello, 1, 0))
        rig.inbox.append((b"odd", encode(m.Report("ready", 1, 0, 0), 1, 1)))
        assert rig.broker.registry.models == ["model"]


def test_a_live_job_cannot_take_the_id_of_a_stored_job_that_is_at_rest():
    with others_at_work() as rig:
        owner = rig.client()
        owner.call(m.CancelJob(THEIR_STORED))
        say(rig, [m.ClientHello([]), m.Open(THEIR_STORED, None, 0, None)])
        owner.call(m.RetryRows(THEIR_STORED, []))


def test_a_client_cannot_pass_a_request_off_as_a_part_of_another():
    rig = Rig()
    with contextlib.closing(rig.database):
        worker, [row] = rig.worker(), rows(["odd"], params={"n": 2})
        feed = m.Feed(OWN_LIVE, [Request(part_ticket(7, range(1)), row.key, 0, row.body)], [], 0, 0, False, True)
        say(rig, [m.ClientHello([]), m.Open(OWN_LIVE, None, 0, None), feed])
        worker.die()
        assert not (worker.started or rig.broker.live.jobs)


def test_a_message_too_large_to_send_fails_only_its_call(monkeypatch):
    with others_at_work() as rig, monkeypatch.context() as patch:
        patch.setattr(limits, "MESSAGE_BYTES", 300)
        with pytest.raises(JobError, match="over the limit"):
            rig.client().call(m.GetStatus())


@pytest.mark.parametrize(
    ("frame", "reason"), [(b"GET / HTTP/1.1", "not msgpack"), (msgpack.packb([VERSION + 1]), "protocol version")]
)
def test_a_malformed_message_or_another_version_is_refused_with_the_reason(frame, reason):
    with others_at_work() as rig:
        assert reason in refusal(rig, frame)


def refusal(rig, frame):
    rig.broker.receive(b"odd", frame, rig.now)
    ((_, reply),) = rig.broker.flush(rig.now)
    return decode(reply).message.reason
