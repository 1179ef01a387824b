"""Bearer tokens on the gateway."""

import re
import signal
import time
from types import SimpleNamespace

import httpx
import openai
import pytest

from promptmill.gateway import controls
from promptmill.gateway.app import PARTS
from promptmill.gateway.dashboard import downloads
from promptmill.protocol import keys
from tests.gateway.rig import ANY_PORT, Api, ask, line, said
from tests.support import SIM, wait_until

ROUTES = [(method, route.path) for part in PARTS for route in part.router.routes for method in route.methods]
OPEN = {"/", "/health", "/dashboard/downloads/{job_id}"}
CONTROLS = {(method, route.path) for route in controls.router.routes for method in route.methods}


def token_of(farm, name):
    return keys.read(farm.key(name), "client", "worker", "admin").token


def api_of(farm, name, running=None):
    return Api(farm.shell, running or farm.api.running, token_of(farm, name))


@pytest.mark.parametrize(
    ("who", "refusal"),
    [(None, 401), ("stranger", 401), ("gone", 401), ("worker", 403), ("ann", None), ("admin", None)],
)
def test_every_route_asks_for_a_clients_or_an_admins_token(farm, who, refusal):
    if who == "gone":
        farm.folder.add(who, "client", "lab")
        wait_until(lambda: api_of(farm, who).http.get("/v1/models").is_success)
        farm.folder.revoke(who)
        wait_until(lambda: not api_of(farm, who).http.get("/v1/models").is_success)
    token = token_of(farm, who) if who not in (None, "stranger") else who
    with httpx.Client(base_url=farm.api.url, headers={"Authorization": f"Bearer {token}"} if token else {}) as http:
        statuses = {(m, path): http.request(m, re.sub("{.*?}", "0" * 32, path)).status_code for m, path in ROUTES}
    refused = {route: status for route, status in statuses.items() if status in (401, 403)}
    assert len(ROUTES) > 20 and max(statuses.values()) < 500
    if refusal:
        assert refused == {route: refusal for route in ROUTES if route[1] not in OPEN}
    else:
        assert refused == ({} if who == "admin" else dict.fromkeys(CONTROLS, 403))


def test_openais_client_understands_a_refusal_and_a_token(farm):
    with pytest.raises(openai.AuthenticationError, match="not one of this pool's"):
        farm.api.openai.models.list()
    assert api_of(farm, "ann").openai.chat.completions.create(**ask("a b")).choices[0].message.content == "a b"


def test_a_tenant_finds_nothing_of_anothers(farm):
    ann, bob, admin = (api_of(farm, name) for name in ("ann", "bob", "admin"))
    batch = ann.ended(ann.submit([line("kept"), b"no"]))
    [job] = ann.http.get("/dashboard/jobs").json()["jobs"]
    for method, path in [
        *((method, f"/v1/files/{batch.output_file_id}") for method in ("GET", "DELETE")),
        ("GET", f"/v1/files/{batch.input_file_id}/content"),
        ("GET", f"/v1/batches/{batch.id}"),
        ("POST", f"/v1/batches/{batch.id}/cancel"),
        *(("GET", f"/dashboard/jobs/{job['id']}{part}") for part in ("", "/rows", "/causes")),
        *(("POST", f"/dashboard/jobs/{job['id']}/{act}") for act in ("cancel", "retry", "download?format=csv")),
        ("DELETE", f"/dashboard/jobs/{job['id']}"),
    ]:
        assert bob.http.request(method, path).status_code == 404, path
    with pytest.raises(openai.NotFoundError):
        bob.openai.batches.create(input_file_id=batch.input_file_id, endpoint=batch.endpoint, completion_window="1h")
    assert [len(api.openai.files.list().data) for api in (ann, bob, admin)] == [3, 0, 3]
    assert [len(api.openai.batches.list().data) for api in (ann, bob, admin)] == [1, 0, 1]
    assert [api.metric("jobs") for api in (ann, bob, admin)] == [1, 0, 1]
    assert bob.http.get("/dashboard/jobs").json()["jobs"] == []
    assert [said(each) for each in ann.lines(batch.output_file_id)] == ["one two three"]


def test_a_request_over_http_is_confined_as_its_tenants(farm):
    request = ask("a", chat_template="{{ 1 }}")
    ann, admin = api_of(farm, "ann"), api_of(farm, "admin")
    assert [api.http.post("/v1/chat/completions", json=request).status_code for api in (ann, admin)] == [403, 200]
    assert [api.http.post("/tokenize", json=request).status_code for api in (ann, admin)] == [403, 200]
    batch = ann.ended(ann.submit([line("x", chat_template="{{ 1 }}")]))
    assert ann.lines(batch.error_file_id)[0]["error"]["code"] == "forbidden"


def test_another_gateway_finishes_a_tenants_batch_for_that_tenant(farm, shell):
    _, address = shell.start_listening("broker", "--key", farm.key("broker"))
    gateway = ["gateway", "--broker", address, "--key", farm.key("admin"), "--http", ANY_PORT]
    first = api_of(farm, "bob", shell.start(*gateway))
    batch = first.submit([line("a")])
    first.running.stop(signal.SIGKILL)
    shell.start("worker", "--broker", address, *SIM, "--key", farm.key("worker"))
    second = api_of(farm, "bob", shell.start(*gateway))
    assert len(second.lines(second.ended(batch).output_file_id)) == 1


def test_a_link_to_results_works_for_one_job_and_for_a_minute(farm, shell):
    gateway = shell.start("gateway", "--broker", farm.address, "--key", farm.key("admin"), "--http", ANY_PORT)
    ann = api_of(farm, "ann", gateway)
    ann.ended(ann.submit([line("mine")]))
    job_id = ann.http.get("/dashboard/jobs").json()["jobs"][0]["id"]
    link = ann.http.post(f"/dashboard/jobs/{job_id}/download?format=jsonl").json()["url"]
    until = int(re.search(r"until=(\d+)", link)[1])
    assert until <= time.time() + 60
    secret = SimpleNamespace(settings=SimpleNamespace(key=keys.read(farm.key("admin"), "admin")))

    def signed(until):
        signature = downloads._signature(secret, job_id, until)
        return f"dashboard/downloads/{job_id}?format=jsonl&until={until}&signature={signature}"

    assert link == signed(until)
    with httpx.Client(base_url=ann.url, trust_env=False) as anyone:
        assert anyone.get(link).json()["custom_id"] == "mine"
        for wrong in (link.replace(job_id, "0" * 32), link.replace(str(until), str(until + 1)), signed(until - 61)):
            assert anyone.get(wrong).status_code == 403
