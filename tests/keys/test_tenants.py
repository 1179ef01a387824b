import dataclasses
from collections import Counter

import pytest

from promptmill.errors import JobError
from promptmill.protocol import messages as m
from promptmill.protocol.codec import decode, encode
from tests.broker.rig import prompts
from tests.protocol.samples import JOB, SAMPLES


def test_tenants_see_their_own_jobs_and_an_admin_sees_all(rig):
    ann, al, bob, admin = (rig.client(rig.keys[name]) for name in ("ann", "al", "bob", "admin"))
    labs, shops = ann.submit(["a"], name="nightly"), bob.submit(["b"], name="nightly")
    live = ann.generate(["c"]).id
    rig.restart_broker()
    rig.wait(1)
    seen = [{job["id"] for job in client.call(m.GetStatus())["jobs"]} for client in (al, bob, admin)]
    assert seen == [{labs, live}, {shops}, {labs, live, shops}]
    assert [client.call(m.FindJob("nightly"))["id"] for client in (al, bob)] == [labs, shops]
    assert admin.call(m.FindJob("shop/nightly"))["id"] == shops
    with pytest.raises(JobError, match="give one of: lab/nightly, shop/nightly"):
        admin.call(m.FindJob("nightly"))
    bob.submit(["d"], name="lab/nightly")
    assert admin.call(m.FindJob("lab/nightly"))["id"] == labs
    with pytest.raises(JobError, match="no job named"):
        al.call(m.FindJob("shop/nightly"))


def test_knowing_a_jobs_id_gives_another_tenant_no_hold_on_it(rig):
    worker, ann, bob = rig.worker(key=rig.keys["worker"]), rig.client(rig.keys["ann"]), rig.client(rig.keys["bob"])
    stored, live = ann.submit(["a"]), ann.generate(["b"])
    for sample in SAMPLES:
        if isinstance(sample, m.DeleteJob):  # deleting what is not there is no error
            bob.call(m.DeleteJob(stored))
        elif isinstance(sample, m.JobCall):
            with pytest.raises(JobError, match="deleted, or has expired"):
                bob.call(dataclasses.replace(sample, job=stored))
        elif isinstance(sample, m.Open | m.Feed | m.Abort | m.Close):
            bob.tracker.session.send(dataclasses.replace(sample, job=live.id))
    rig.settle()
    worker.finish_everything()
    assert (ann.results(stored), ann.status(stored)["expires_at"], live.is_complete) == (["a"], None, True)
    assert sorted(worker.started) == ["a", "b"]


@pytest.mark.parametrize("kind", ["submit", "generate"])
def test_a_tenant_with_one_job_gets_as_much_as_one_with_many(rig, kind):
    worker = rig.worker(limit=0, key=rig.keys["worker"])
    ann, bob = rig.client(rig.keys["ann"]), rig.client(rig.keys["bob"])
    for _ in range(100):
        getattr(ann, kind)(prompts("lab", 10))
    worker.offer(40)
    getattr(bob, kind)(prompts("shop", 1000))
    for _ in range(20):
        worker.finish(8)
    held = Counter(prompt.split()[0] for prompt in worker.running)
    assert held.total() == 40 and abs(held["lab"] - held["shop"]) <= 8  # the eight that finish together


@pytest.mark.parametrize(
    ("requested", "dialled"),
    [
        ("tcp://198.51.100.1:7000", "tcp://192.0.2.7:7000"),
        ("ipc:///run/something", None),
        ("tcp://host:port", None),
    ],
)
def test_workers_are_sent_only_to_the_machine_that_a_client_called_from(rig, requested, dialled):
    worker, ann = rig.worker(limit=0, key=rig.keys["worker"]), rig.client(rig.keys["ann"])
    ann.tracker.address = requested
    ann.generate(["a"])
    session = worker.tracker.session._counters
    rig.broker.receive(worker.identity, encode(m.Report("ready", 1, 0, 0), session.id, session.sent), rig.now)
    [assign] = [message for _, frame in rig.broker.flush(rig.now) if isinstance(message := decode(frame)[2], m.Assign)]
    assert (assign.route and assign.route.address) == dialled


def test_a_worker_elsewhere_is_not_sent_to_its_own_loopback(rig):
    routes = []
    for worker_host in ("127.0.0.1", "::1", "192.0.2.8"):
        rig.access.prepare(assign := m.Assign(JOB, m.Route("tcp://127.0.0.1:7000", "token"), []), worker_host)
        routes.append(assign.route is not None)
    assert routes == [True, True, False]


def test_documents_belong_to_the_tenant_that_an_admin_acts_for(rig):
    admin = rig.client(rig.keys["admin"])
    admin.call(m.PutDocument(JOB, 0, "shelf", "label", None, b"first", tenant="lab"))
    assert admin.call(m.PutDocument(JOB, 0, "shelf", "label", None, b"other", tenant="shop")) is None
    assert admin.call(m.PutDocument(JOB, 1, "shelf", "label", None, b"other", tenant="shop")) is None
    assert admin.call(m.ListDocuments("", "shelf", None, False, 9, tenant="shop")) == []
    admin.call(m.DeleteDocument(JOB, tenant="shop"))
    for call in (m.GetChunk(JOB, 0, tenant="shop"), m.PutChunk(JOB, 0, b"", tenant="shop")):
        with pytest.raises(JobError, match="deleted"):
            admin.call(call)
    assert admin.call(m.GetDocument(JOB)) == [JOB, "shelf", 1, "lab", b"first"]
