import http.client
import json
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.gateway.rig import CHAT, Parts, ask
from tests.support import wait_until

MIB = 2**20


def test_bodies_count_against_the_limit_as_they_arrive_and_so_do_transfers(shell):
    api = Parts(shell, "--max-held-bytes", 3 * MIB).api
    file = api.upload([b"x" * 5 * MIB])
    wait_until(lambda: api.metric("held_bytes") == 0)  # A request gives its room back just after it has replied.
    unfinished = http.client.HTTPConnection(api.url.removeprefix("http://"))
    shell.callback(unfinished.close)
    unfinished.request("POST", CHAT, b" " * (3 * MIB - 100), {"Content-Length": str(4 * MIB)})

    def statuses():
        replies = [
            api.http.post(CHAT, content=b"no JSON" * 100),
            api.http.post("/detokenize", json={"tokens": "no list" * 100}),
            api.http.post("/v1/files", data={"purpose": "batch"}, files={"file": b"x" * 1000}),
            api.http.get(f"/v1/files/{file.id}/content"),
            api.http.get("/health"),
        ]
        return [reply.status_code for reply in replies]

    wait_until(lambda: api.metric("held_bytes") == 3 * MIB - 100)
    assert statuses() == [429, 429, 429, 429, 200]
    unfinished.close()
    wait_until(lambda: api.metric("held_bytes") == 0)
    assert statuses() == [400, 400, 200, 200, 200]


@pytest.mark.slow
def test_the_memory_of_a_burst_is_held_once_and_comes_back(shell):
    parts = Parts(shell)
    api, body = parts.api, json.dumps(ask("a", user="x" * MIB))

    def resident_mib():
        return psutil.Process(api.running.pid).memory_info().rss / MIB

    api.http.get("/metrics")
    at_rest = resident_mib()
    with ThreadPoolExecutor(90) as threads:
        replies = [threads.submit(api.http.post, CHAT, content=body) for _ in range(90)]
        wait_until(lambda: api.metric("live_requests") == 90)
        try:
            wait_until(lambda: 80 < resident_mib() - at_rest < 130, 15)
        finally:
            parts.start_worker()
        assert {reply.result().status_code for reply in replies} == {200}
    wait_until(lambda: resident_mib() - at_rest < 25, 15)
