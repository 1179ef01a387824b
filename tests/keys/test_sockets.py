"""Keys on real sockets. A client that waited for its time-out here would outlast the test's own."""

import contextlib
import json
import select
import signal
import socket
import socketserver
import threading
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import pytest
import zmq

from promptmill import AccessError, Client, PoolError, SamplingParams
from promptmill.launch.key_folder import KeyFolder
from promptmill.protocol import keys, sockets
from promptmill.protocol import messages as m
from promptmill.protocol.bodies import error_output
from promptmill.protocol.codec import encode
from tests.support import SIM, descendants, read_rows, ready_workers, sentences, texts, wait_until

ENDLESS = SamplingParams(ignore_eos=True, max_tokens=100_000)


def client_of(farm, name, address=None):
    return Client(address or farm.address, key=name and farm.key(name), connect_timeout=1000)


@contextlib.contextmanager
def tunnel(address):
    """Gives an address that leads to this one, and all the bytes that pass. With nothing behind, it hangs up."""
    seen = bytearray()

    class Pipe(socketserver.BaseRequestHandler):
        def handle(self):
            with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", urlsplit(address).port)) as far:
                while data := (source := select.select([far, self.request], [], [])[0][0]).recv(65536):
                    seen.extend(data)
                    (far if source is self.request else self.request).sendall(data)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Pipe) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield f"tcp://127.0.0.1:{server.server_address[1]}", seen
        finally:
            server.shutdown()


def test_outputs_go_straight_to_a_client_and_nothing_is_readable_on_the_way(farm):
    with tunnel(farm.address) as (address, seen), client_of(farm, "ann", address) as ann:
        assert texts(ann.generate(sentences(50))) == sentences(50)
        assert texts(ann.submit(["a plain secret"]).results()) == ["a plain secret"]
        assert ann.status()["broker"]["relayed_outputs"] == 0
    assert len(seen) > 2000 and b"r7w3" not in seen and b"plain secret" not in seen


def test_a_missing_or_foreign_key_is_refused_with_the_cause(farm, tmp_path):
    other = KeyFolder(tmp_path)
    other.create()
    for key, cause in [(None, "needs a key"), (other.file("client"), "is for another pool")]:
        with Client(farm.address, key=key, connect_timeout=1000) as client, pytest.raises(AccessError, match=cause):
            client.generate("a")
    worker = ["worker", "--broker", farm.address, *SIM]
    assert "needs a key" in farm.shell.run(*worker, status=1).stderr
    assert "another pool" in farm.shell.run(*worker, "--key", other.file("worker"), status=1).stderr
    gateway = ["gateway", "--broker", farm.address, "--http", "127.0.0.1:0"]
    assert "needs a key" in farm.shell.run(*gateway, status=1).stderr


def test_a_client_with_a_key_never_talks_to_a_broker_without(farm, pool):
    with client_of(farm, "ann", pool.address) as client, pytest.raises(AccessError, match="has no keys"):
        client.status()


def test_a_tunnel_with_no_broker_behind_it_is_not_taken_for_a_refusal(farm):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        with (
            tunnel(f"tcp://127.0.0.1:{unused.getsockname()[1]}") as (address, _),
            Client(address, key=farm.key("ann"), connect_timeout=1.5) as client,
            pytest.raises(PoolError, match="no broker answered"),
        ):
            client.status()


def test_the_broker_goes_by_its_own_list_and_not_by_the_role_in_a_file(farm, tmp_path):
    edited = tmp_path / "edited.key"
    for name, reason in [("ann", "may not control the pool"), ("worker", "may not act as a client")]:
        edited.write_text(json.dumps(json.loads(farm.key(name).read_text()) | {"role": "admin", "tenant": "admin"}))
        edited.chmod(0o600)
        with Client(farm.address, key=edited) as client, pytest.raises(AccessError, match=reason) as refusal:
            client.pause_generation()
        assert refusal.value.code == "forbidden"


def test_a_member_cannot_go_under_the_name_of_an_admins_key(farm):
    ann, admin = keys.read(farm.key("ann"), "client"), keys.read(farm.key("admin"), "admin")
    with zmq.Context() as context, contextlib.ExitStack() as stack:
        lines = []
        for key in (ann, admin):
            lines.append(
                line := stack.enter_context(sockets.dialler(context, zmq.DEALER, farm.address, key, key.broker))
            )
            line.routing_id = f"{admin.as_member().public}{key.name}".encode()
            line.connect(farm.address)
            line.send(encode(m.ClientHello([]), 1, 0))
        assert lines[1].poll(30_000) and not lines[0].poll(100)


def test_a_key_works_once_added_and_stops_once_revoked_with_no_restart(farm):
    farm.folder.add("cy", "client", "lab")
    with client_of(farm, "cy") as cy, client_of(farm, "ann") as ann, ThreadPoolExecutor() as threads:
        job = cy.submit(["a b"])
        call = threads.submit(cy.generate, "a", ENDLESS)
        wait_until(lambda: any(each["kind"] == "live" and each["running"] for each in ann.status()["jobs"]))
        farm.folder.revoke("cy")
        with pytest.raises(AccessError, match="revoked"):
            call.result()
        assert all(each["kind"] == "stored" for each in ann.status()["jobs"])
        assert texts(ann.job(job.name).results()) == ["a b"]
    with client_of(farm, "cy") as cy, pytest.raises(AccessError, match="'cy': it was revoked"):
        cy.status()


def test_a_damaged_key_file_changes_nothing_and_serve_says_so(farm):
    whole = farm.key("broker").read_bytes()
    farm.key("broker").write_bytes(whole[:40])
    try:
        wait_until(lambda: "Keeping the keys as they were" in farm.api.running.stderr)
        with client_of(farm, "ann") as ann:
            assert texts(ann.generate("a b")) == ["a b"]
    finally:
        farm.key("broker").write_bytes(whole)


def test_a_revoked_worker_stops_and_its_rows_run_elsewhere(farm):
    farm.folder.add("node", "worker", None)
    node = farm.shell.start("worker", "--broker", farm.address, *SIM, "--key", farm.key("node"), "--hang-on", "w0")
    with client_of(farm, "ann") as ann:
        wait_until(lambda: len(ready_workers(ann)) == 2)
        job = ann.submit(sentences(40))
        wait_until(lambda: (status := job.status())["completed"] and status["running"])
        farm.folder.revoke("node")
        assert texts(job.results()) == sentences(40)
    assert node.process.wait(30) == 1
    assert "revoked" in node.stderr and "Restarting" not in node.stderr


def test_a_clients_socket_takes_outputs_only_from_a_worker_whose_key_is_listed(farm):
    farm.folder.add("former", "worker", None)
    with client_of(farm, "ann") as ann, zmq.Context() as context, contextlib.ExitStack() as stack:
        session = stack.enter_context(ann.session())
        session.add(["a", "b"], ENDLESS)
        pending = ann._core.connection._pending
        [record] = pending.records.values()
        wait_until(lambda: any(job["running"] == 2 for job in ann.status()["jobs"]))

        def pusher(name):
            key = name and keys.read(farm.key(name), "client", "worker")
            push = stack.enter_context(sockets.dialler(context, zmq.PUSH, pending.address, key, pending.public))
            push.connect(pending.address)
            return push

        def forged(ticket):
            return encode(m.Outputs(record.id, [error_output(ticket, "forged", "")], record.token))

        former, strangers = pusher("former"), [pusher(None), pusher("bob")]
        former.send(forged(0))
        assert [output.error.code for output in session.get(30)] == ["forged"]
        assert not any(stranger.poll(100, zmq.POLLOUT) for stranger in strangers)
        listed = len(pending.worker_keys)
        farm.folder.revoke("former")
        wait_until(lambda: len(pending.worker_keys) < listed)
        former.send(forged(1))
        assert session.get(0.3) == []


def test_a_route_with_a_key_that_is_none_costs_only_the_direct_way(farm):
    with client_of(farm, "ann") as ann:
        ann.generate("a")
        [worker] = ready_workers(ann)
        ann._core.connection._pending.public = "#" * 40
        assert texts(ann.generate("a b", timeout=30)) == ["a b"]
        assert [each["pid"] for each in ready_workers(ann)] == [worker["pid"]]


def test_a_run_takes_workers_with_keys_and_another_run_can_use_a_pool_with_them(farm):
    shell, words = farm.shell, ["--prompt", "a b"]
    early = shell.start("worker", "--broker", "file:run-address", *SIM, "--key", farm.key("worker"))
    own = ["--workers", 0, "--bind", "tcp://127.0.0.1:*", "--address-file", "run-address", "--key", farm.key("broker")]
    assert read_rows(shell.run("run", *words, *SIM, *own).stdout)[0]["text"] == "a b"
    assert early.stop(signal.SIGTERM) == 0
    shared = shell.run("run", *words, "--broker", farm.address, "--key", farm.key("bob"))
    assert read_rows(shared.stdout)[0]["text"] == "a b"


def test_an_admins_list_of_jobs_says_whose_each_is(farm):
    at = ("--broker", farm.address, "--key")
    farm.shell.run("submit", "--prompt", "a", "--name", "listed", *at, farm.key("bob"))
    rows = [line.split() for line in farm.shell.run("jobs", *at, farm.key("admin")).stdout.splitlines()]
    assert {("JOB", "TENANT"), ("listed", "shop")} <= {(row[0], row[-1]) for row in rows}


def test_no_secret_is_in_a_command_line_an_environment_or_a_log(farm):
    files = [json.loads(path.read_text()) for path in farm.folder.path.glob("*.key")]
    broker = keys.read_broker(farm.key("broker"))
    secrets = [each[name] for each in files for name in ("secret", "token") if name in each]
    secrets += [broker.own("worker").secret, broker.own("admin").secret]
    processes, logs = descendants(farm.api.running.pid), list(farm.shell.folder.rglob("*.log"))
    assert processes and logs
    seen = [*(" ".join([*p.cmdline(), *p.environ().values()]) for p in processes), *(log.read_text() for log in logs)]
    assert not any(secret in text for secret in secrets for text in [*seen, farm.api.running.stderr])
