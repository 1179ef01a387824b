"""A pool without keys serves only the account that started it. The stranger is a child with another user id."""

import os
import socket
import subprocess
import sys
from contextlib import closing

import pytest
import zmq

from promptmill import Client, SamplingParams
from promptmill.launch.key_folder import KeyFolder
from promptmill.protocol import accounts, sockets
from promptmill.protocol import messages as m
from promptmill.protocol.account_door import AccountDoor
from promptmill.protocol.bodies import error_output
from promptmill.protocol.codec import encode
from tests.gateway.rig import Api, serve
from tests.support import SIM, Shell, ready_workers, sentences, texts, wait_until

needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can start a child with another user id")

STRANGER = 54321
# It keeps the right to read any file, since Python may be installed in root's home.
AS_STRANGER = [
    *("setpriv", f"--reuid={STRANGER}", f"--regid={STRANGER}", "--clear-groups"),
    *("--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search"),
]
GET = """
import http.client, sys
connection = http.client.HTTPConnection(sys.argv[1].removeprefix("http://"))
for path in sys.argv[2:]:
    connection.request("GET", path, headers={"X-Forwarded-For": "127.0.0.1"})
    response = connection.getresponse()
    print(response.status, response.read()[:500])
"""
PUSH = """
import sys, zmq
with zmq.Context() as context, context.socket(zmq.PUSH) as push:
    push.linger = 1000
    push.connect(sys.argv[1])
    push.send(bytes.fromhex(sys.argv[2]))
"""


def has_ipv6():
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        return False
    return True


HOSTS = ["127.0.0.1", pytest.param("[::1]", marks=pytest.mark.skipif(not has_ipv6(), reason="there is no IPv6"))]


@pytest.fixture
def stranger(tmp_path):
    with Shell(tmp_path) as shell:
        os.chown(shell.temporary, STRANGER, STRANGER)
        yield shell


def python_as(stranger, *words, status=0):
    command = [*AS_STRANGER, sys.executable, *map(str, words)]
    done = subprocess.run(command, env=stranger.env, capture_output=True, text=True, timeout=100)
    assert done.returncode == status, done.stderr
    return done


def names_the_ways_in(text):
    return "another account" in text and "promptmill keys" in text and "--insecure" in text


@needs_root
@pytest.mark.parametrize("host", HOSTS)
def test_another_account_is_refused_by_the_broker_and_the_gateway_but_for_health(shell, stranger, host):
    running, address = shell.start_listening("serve", *SIM, "--http", f"{host}:0", bind=f"tcp://{host}:*")
    api = Api(shell, running).wait_for_a_worker()

    refusal = python_as(stranger, "-m", "promptmill", "control", "pause", "--broker", address, status=1)
    assert names_the_ways_in(refusal.stderr)
    paths = ["/v1/models", "/v1/files", "/metrics", "/"]
    health, *others = python_as(stranger, "-c", GET, api.url, "/health", *paths).stdout.splitlines()
    assert health.startswith("200")
    assert [line.startswith("403") and names_the_ways_in(line) for line in others] == [True] * len(paths)

    assert all(api.http.get(path).is_success for path in paths)
    with Client(address) as owner:
        assert not owner.is_paused()
        assert texts(owner.generate(sentences(20))) == sentences(20)
        assert owner.status()["broker"]["relayed_outputs"] == 0


@needs_root
def test_another_accounts_worker_is_refused_also_at_an_ipc_socket_that_anyone_may_open(shell, stranger):
    path = shell.temporary / "open"
    _, address = shell.start_listening("broker", bind=f"ipc://{path}")
    path.chmod(0o777)
    refusal = python_as(stranger, "-m", "promptmill", "worker", "--broker", address, *SIM, status=1)
    assert names_the_ways_in(refusal.stderr) and "Restarting" not in refusal.stderr
    with Client(address) as owner:
        assert owner.status()["workers"] == []


@needs_root
def test_insecure_lets_other_accounts_in_and_their_workers_outputs_come_through_the_broker(shell, stranger):
    api = serve(shell, "--insecure", "--workers", 0)
    assert python_as(stranger, "-c", GET, api.url, "/metrics").stdout.startswith("200")
    stranger.start("worker", "--broker", api.broker, *SIM, prefix=AS_STRANGER)
    with Client(api.broker) as owner:
        wait_until(lambda: ready_workers(owner), 60)
        assert texts(owner.generate(sentences(20))) == sentences(20)
        assert owner.status()["broker"]["relayed_outputs"] == 20


@needs_root
def test_a_key_lets_another_account_in(shell, stranger):
    folder = KeyFolder(shell.folder / "keys")
    folder.create()
    _, address = shell.start_listening("broker", "--key", folder.file("broker"))
    program = "import promptmill, sys; print(promptmill.Client(sys.argv[1], key=sys.argv[2]).status()['workers'])"
    assert python_as(stranger, "-c", program, address, folder.file("client")).stdout == "[]\n"


@needs_root
def test_a_clients_socket_takes_no_output_from_another_account(pool, stranger):
    with Client(pool.address, listen="tcp://127.0.0.1:*") as client, client.session() as session:
        session.add(["a", "b"], SamplingParams(ignore_eos=True, max_tokens=100_000))
        pending = client._core.connection._pending
        [record] = pending.records.values()
        wait_until(lambda: any(job["running"] == 2 for job in client.status()["jobs"]))

        def output(ticket, code):
            return encode(m.Outputs(record.id, [error_output(ticket, code, "")], record.token)).hex()

        python_as(stranger, "-c", PUSH, pending.address, output(0, "strangers"))
        subprocess.run([sys.executable, "-c", PUSH, pending.address, output(1, "own")], check=True)
        assert [each.error.code for each in session.get(30)] == ["own"]


@needs_root
def test_another_account_cannot_be_a_node_of_an_engine(shell, stranger):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1] - 1
    engine = [*SIM, "--tp", 2, "--nnodes", 2, "--master-addr", "127.0.0.1", "--master-port", port]
    shell.start_listening("serve", *engine)
    refusal = python_as(stranger, "-m", "promptmill", "worker", *engine, "--node-rank", 1, status=2)
    assert "another account" in refusal.stderr


@needs_root
def test_a_frame_is_judged_by_its_own_connection_when_a_later_one_has_the_same_descriptor(stranger):
    with (
        zmq.Context() as context,
        closing(AccountDoor(context)) as door,
        sockets.bind(context, zmq.PULL, "tcp://127.0.0.1:*", before_bind=door.guard) as inbox,
    ):

        def frame_from(prefix):
            command = [*prefix, sys.executable, "-c", PUSH.replace("1000", "-1"), sockets.bound_address(inbox), "00"]
            with subprocess.Popen(command, env=stranger.env):
                wait_until(lambda: door.answer_all() or inbox.poll(0))
            return inbox.recv(copy=False)

        strangers = frame_from(AS_STRANGER)
        assert door.sender_of(strangers) == "stranger"
        own = frame_from([])
        assert own.get(zmq.SRCFD) == strangers.get(zmq.SRCFD)
        assert (door.sender_of(strangers), door.sender_of(own)) == ("gone", "own")


@pytest.mark.parametrize("host", HOSTS)
def test_the_owner_of_a_connection_is_known_only_while_its_socket_is_open(host):
    family = socket.AF_INET6 if "[" in host else socket.AF_INET
    with socket.create_server((host.strip("[]"), 0), family=family) as server:
        caller = socket.create_connection(server.getsockname()[:2])
        with server.accept()[0] as accepted:
            ends = accepted.getsockname(), accepted.getpeername()
            assert accounts.is_own_connection(*ends)
            # The kernel calls a closed socket root's, and answers for a listener where it finds no connection.
            caller.close()
            assert not accounts.is_own_connection(*ends)
            assert not accounts.is_own_connection((ends[1][0], 1), server.getsockname())


def test_probes_that_only_connect_do_not_hold_a_broker_up(shell):
    _, address = shell.start_listening("broker")
    for _ in range(2500):  # more than ZeroMQ queues for a monitor that nobody reads
        with socket.create_connection(("127.0.0.1", int(address.rpartition(":")[2])), timeout=30) as probe:
            assert probe.recv(1)
    with Client(address, connect_timeout=60) as owner:
        assert owner.status()["workers"] == []
