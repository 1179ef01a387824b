"""Every kind of message, from every role."""

import dataclasses
from typing import get_args

import pytest

from promptmill.protocol import messages as m
from promptmill.protocol.codec import decode, encode
from tests.protocol.samples import SAMPLES

FROM_WORKERS = {"WorkerHello", "Loaded", "Report", "Heartbeat", "Died", "Applied", "RpcReply", "Outputs", "Bye"}
FROM_WORKERS |= {"Returned", "PartOutputs"}
FROM_CLIENTS = {
    *(
        "ClientHello",
        "Ping",
        "Bye",
        "Open",
        "Feed",
        "Abort",
        "Close",
        "GetStatus",
        "GetOverview",
        "GetState",
        "OpenJob",
        "FindJob",
        "ListJobs",
        "BrowseRows",
        "GetJob",
        "ReportRun",
    ),
    *("AddRows", "CloseJob", "ReadRows", "ListFailed", "RetryRows", "TrimJob", "CancelJob", "DeleteJob", "ExpireJob"),
    "AskWorkers",  # the sample asks to tokenize
}
FROM_ADMINS = FROM_CLIENTS | {
    *("CheckToken", "ChangeState", "GetDocument", "PutDocument", "ListDocuments", "DeleteDocument"),
    *("PutChunk", "GetChunk", "GetDemand"),
}
ALLOWED = {"worker": FROM_WORKERS, "ann": FROM_CLIENTS, "admin": FROM_ADMINS}
HELLOS = {"worker": m.WorkerHello(m.WorkerInfo("w", "host", 1, "model"), {}, 0, 0)}


def answers(rig, identity, messages):
    for number, message in enumerate(messages):
        rig.broker.receive(identity, encode(message, 1, number), rig.now)
    return [decode(frame).message for peer, frame in rig.broker.flush(rig.now) if peer == identity]


def is_refused(rig, name, message):
    is_hello = isinstance(message, m.WorkerHello | m.ClientHello)
    messages = [message] if is_hello else [HELLOS.get(name, m.ClientHello([])), message]
    return any(
        isinstance(answer, m.Refused) or (isinstance(answer, m.Reply) and answer.error and "forbidden" in answer.error)
        for answer in answers(rig, rig.keys[name].as_member().public.encode() + b"x", messages)
    )


def test_there_is_a_sample_of_every_kind():
    assert {type(sample) for sample in SAMPLES} == set(m.ALL)


@pytest.mark.parametrize("name", ALLOWED)
def test_a_role_may_send_its_own_kinds_and_no_others(rig, name):
    taken = set()
    for sample in SAMPLES:
        rig.restart_broker()
        if not is_refused(rig, name, sample):
            taken.add(type(sample).__name__)
    assert taken == ALLOWED[name]


def test_a_key_that_is_not_listed_may_send_nothing(rig):
    for sample in SAMPLES:
        [answer] = answers(rig, b"0" * 41, [sample])
        assert (type(answer), answer.code) == (m.Refused, "unauthorized")


def test_a_client_may_ask_workers_only_to_look_things_up(rig):
    refused = set()
    for method in get_args(m.Method):
        rig.restart_broker()
        if is_refused(rig, "ann", m.AskWorkers(None, method, b"")):
            refused.add(method)
    controls = {
        "collective_rpc",
        "reset_prefix_cache",
        "reset_mm_cache",
        "start_profile",
        "stop_profile",
        "do_log_stats",
    }
    assert refused == controls | {"grow", "retire"}


def test_a_client_cannot_act_for_another_tenant(rig):
    for sample in [sample for sample in SAMPLES if isinstance(sample, m.ForTenant)]:
        for tenant in ("shop", "admin"):
            rig.restart_broker()
            assert is_refused(rig, "ann", dataclasses.replace(sample, tenant=tenant)), sample
