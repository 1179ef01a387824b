from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from promptmill import Client
from promptmill.gateway import controls
from tests.gateway.rig import ask, serve
from tests.support import Shell, ready_workers, wait_until


@pytest.fixture(scope="module")
def open_api(tmp_path_factory):
    with Shell(tmp_path_factory.mktemp("controls")) as shell:
        api = serve(shell, "--allow-controls", "--workers", 2, "--step-ms", 1)
        api.client, api.shell = shell.enter_context(Client(api.broker)), shell
        wait_until(lambda: len(ready_workers(api.client)) == 2)
        yield api
        assert "Traceback" not in api.running.stderr, api.running.stderr


def states(api):
    return [worker["state"] for worker in api.client.status()["workers"]]


def test_without_keys_the_controls_are_off_unless_they_are_allowed(api):
    for route in controls.router.routes:
        reply = api.http.request(*route.methods, route.path)
        assert reply.status_code == 403 and "--allow-controls" in reply.text, route.path


def test_a_pause_holds_requests_on_every_worker_until_the_resume(open_api):
    http = open_api.http
    assert http.post("/pause?mode=wait&clear_cache=false").json() == {"status": "paused"}
    assert http.get("/is_paused").json() == {"is_paused": True}
    wait_until(lambda: states(open_api) == ["paused"] * 2)
    with ThreadPoolExecutor() as threads:
        reply = threads.submit(open_api.openai.chat.completions.create, **ask("a b"))
        wait_until(lambda: open_api.metric("backlog_requests") == 1)
        assert http.post("/resume").json() == {"status": "resumed"}
        assert reply.result().choices[0].message.content == "a b"
    assert http.get("/is_paused").json() == {"is_paused": False}


def test_sleep_and_waking_in_parts(open_api):
    http = open_api.http
    assert http.post("/sleep?level=2").json() == {"status": "sleeping", "level": 2}
    wait_until(lambda: states(open_api) == ["asleep"] * 2)
    assert http.post("/wake_up?tags=weights").json() == {"status": "sleeping", "tags": ["weights"]}
    assert http.get("/is_sleeping").json() == {"is_sleeping": True}
    assert http.post("/wake_up").json() == {"status": "awake", "tags": None}
    assert http.get("/is_sleeping").json() == {"is_sleeping": False}


def test_resetting_the_prefix_cache(open_api):
    def cached_tokens():
        return sum(output.num_cached_tokens for output in open_api.client.generate("word " * 200))

    wait_until(cached_tokens)
    assert open_api.http.post("/reset_prefix_cache").json() == {"success": True}
    assert cached_tokens() == 0


def test_an_adapter_can_be_named_as_soon_as_it_is_loaded_and_no_longer_once_it_is_unloaded(open_api, tmp_path):
    (tmp_path / "adapter_config.json").write_text("{}")
    adapter, chat = {"lora_name": "sql", "lora_path": str(tmp_path)}, open_api.openai.chat.completions.create

    def load(**changes):
        return open_api.http.post("/v1/load_lora_adapter", json=adapter | changes)

    assert load().text == "Success: LoRA adapter 'sql' added successfully."
    assert chat(**ask("a", model="sql")).choices
    assert "load_inplace" in load().text
    wrong = [load(lora_name="echo"), load(lora_name="x", lora_path="/missing"), load(is_3d_lora_weight=True)]
    assert [reply.status_code for reply in wrong] == [400] * 3
    assert load(load_inplace=True).is_success
    assert open_api.client.list_loras() == {1}
    unloads = [open_api.http.post("/v1/unload_lora_adapter", json={"lora_name": "sql"}) for _ in range(2)]
    assert [reply.status_code for reply in unloads] == [200, 404]
    with pytest.raises(openai.NotFoundError):
        chat(**ask("a", model="sql"))


def test_reloading_weights(open_api, tmp_path):
    failed = open_api.http.post("/reload_weights", json={"path": "/missing", "version": "bad"})
    assert failed.status_code == 400 and "nothing was changed" in failed.text
    reply = open_api.http.post("/reload_weights", json={"path": str(tmp_path), "version": "step-7"})
    assert reply.json() == {"status": "reloaded", "version": "step-7"}
    assert open_api.client.get_weight_version() == "step-7"


@pytest.mark.parametrize(
    ("path", "named"),
    [
        ("/pause?mode=now", "mode"),
        ("/sleep?level=3", "level"),
        ("/wake_up?tags=x", "tags"),
        ("/reload_weights", "body"),
    ],
)
def test_a_wrong_argument_is_named(open_api, path, named):
    reply = open_api.http.post(path)
    assert reply.status_code == 400 and reply.json()["error"]["message"].startswith(named)


def test_another_site_cannot_pause_the_pool(open_api):
    assert open_api.http.post("/pause", headers={"origin": "http://other.invalid"}).status_code == 403
    assert not open_api.client.is_paused()


def test_a_control_reaches_every_model_unless_one_is_named(open_api):
    open_api.shell.start("worker", "--broker", open_api.broker, "--model", "other", "--engine", "sim")
    wait_until(lambda: len(ready_workers(open_api.client)) == 3)

    def paused():
        return [model["paused"] for model in open_api.client.status()["models"]]

    open_api.http.post("/pause")
    assert paused() == [True, True]
    open_api.http.post("/resume?model=other")
    assert paused() == [True, False]
    answers = [open_api.http.get(f"/is_paused{query}").json()["is_paused"] for query in ("", "?model=echo")]
    assert answers == [False, True]
