import json
import random

import openai
import pytest
from openai.types import CreateEmbeddingResponse
from openai.types.chat import ChatCompletion

from promptmill import Client, JobError
from tests.gateway.rig import CHAT, line, said, serve
from tests.support import read_rows, wait_until
from tests.worker.engines.api.mock_server import KEY, NAME, MockServer
from tests.worker.engines.api.mock_server import said as said_to

JSON = {"content-type": "application/json"}


def test_a_batch_gives_its_lines_in_order_with_counts_usage_and_metadata(api):
    made = api.submit([line(f"id-{n}", f"row {99 - n}") for n in range(50)], metadata={"team": "<b>é</b>"})
    assert made.status == "validating"
    batch = api.ended(made)
    assert (batch.status, batch.model, batch.metadata) == ("completed", "echo", {"team": "<b>é</b>"})
    assert batch.created_at <= batch.in_progress_at <= batch.finalizing_at <= batch.completed_at
    assert batch.expires_at == batch.created_at + 86_400
    assert batch.request_counts.model_dump() == {"total": 50, "completed": 50, "failed": 0}
    assert (batch.usage.input_tokens, batch.usage.output_tokens, batch.usage.total_tokens) == (100, 100, 200)
    assert batch.error_file_id is None
    lines = api.lines(batch.output_file_id)
    assert [(each["custom_id"], said(each)) for each in lines] == [(f"id-{n}", f"row {99 - n}") for n in range(50)]
    ChatCompletion.model_validate(lines[0]["response"]["body"])
    file = api.openai.files.retrieve(batch.output_file_id)
    assert (file.purpose, file.bytes) == ("batch_output", len(api.openai.files.content(file.id).content))
    assert len(read_rows(api.shell.run("results", batch.id, "--broker", api.broker).stdout)) == 50


def test_a_bad_line_goes_to_the_error_file_and_the_rest_runs(api):
    image = [{"type": "image_url", "image_url": {"url": f"file://{api.shell.folder}/secret.png"}}]
    bad = {
        "mismatched_model": [line("other model", model="ecko")],
        "too_large": [line("huge", "x" * 2_500_000)],
        "invalid_request": [
            *(b'{"custom_id": "cut', b"[1]", b"\xff\xfe\xfd", b"[" * 50_000, line(None), line("\ud800")),
            *(line("url") | {"url": "/v1/embeddings"}, line("get") | {"method": "GET"}, line("body") | {"body": 1}),
            line("local file", image),
        ],
    }
    refused = [line("zero", max_tokens=0), line("stream", stream=True), line("half", "\ud800")]
    good = [line("twice", "a\u2028b"), b"", json.dumps(line("twice")).encode() + b"\r"]
    batch = api.ended(api.submit([*(each for some in bad.values() for each in some), *refused, *good]))
    assert batch.status == "completed"
    assert batch.request_counts.model_dump() == {"total": 17, "completed": 2, "failed": 15}
    assert [each["custom_id"] for each in api.lines(batch.output_file_id)] == ["twice", "twice"]
    errors = api.lines(batch.error_file_id)
    assert [each["error"]["code"] for each in errors[:12]] == [code for code, some in bad.items() for _ in some]
    assert [each["error"]["message"].split(":")[0] for each in errors[:12]] == [f"line {n}" for n in range(1, 13)]
    assert [each["response"]["status_code"] for each in errors[12:]] == [400] * 3
    assert "max_tokens" in errors[12]["response"]["body"]["error"]["message"]


@pytest.mark.parametrize(("lines", "numbers"), [([b"", b"a,b", b"1,2"], [2, 3]), ([], [None])])
def test_a_file_with_no_usable_line_fails_its_batch(api, lines, numbers):
    batch = api.ended(api.submit(lines))
    assert (batch.status, bool(batch.failed_at)) == ("failed", True)
    assert [error.line for error in batch.errors.data] == numbers


@pytest.mark.parametrize("ending", ["cancelled", "expired"])
def test_a_batch_that_is_cut_short_keeps_its_finished_lines(api, ending):
    lines = [line("short"), line("long", ignore_eos=True)]
    batch = api.submit(lines, window="8s" if ending == "expired" else "24h")
    api.when(batch, lambda now: now.request_counts.completed)
    if ending == "cancelled":
        assert api.openai.batches.cancel(batch.id).status == "cancelling"
    batch = api.ended(batch)
    assert (batch.status, bool(getattr(batch, f"{ending}_at"))) == (ending, True)
    assert [each["custom_id"] for each in api.lines(batch.output_file_id)] == ["short"]
    [error] = api.lines(batch.error_file_id)
    assert (error["custom_id"], error["error"]["code"]) == ("long", f"batch_{ending}")
    wait_until(lambda: api.metric("worker_requests") == 0)


@pytest.mark.parametrize("position", [0, 1])
def test_a_mistyped_model_fails_alone_among_lines_that_name_none(api, position):
    lines = [line("good", model=None)]
    lines.insert(position, line("bad", model="typo"))
    batch = api.ended(api.submit(lines))
    assert [each["custom_id"] for each in api.lines(batch.output_file_id)] == ["good"]
    assert [each["error"]["code"] for each in api.lines(batch.error_file_id)] == ["mismatched_model"]


def test_a_batch_can_be_cancelled_while_it_is_read(api):
    batch = api.submit([line(str(n), ignore_eos=True) for n in range(20_000)])
    api.openai.batches.cancel(batch.id)
    batch = api.ended(batch)
    assert (batch.status, batch.in_progress_at, api.metric("backlog_requests")) == ("cancelled", None, 0)
    assert api.openai.batches.cancel(batch.id).status == "cancelled"


@pytest.mark.parametrize(("command", "status"), [("cancel", "cancelled"), ("delete", "failed")])
def test_a_batch_follows_what_an_operator_does_to_its_job(api, command, status):
    batch = api.when(api.submit([line("long", ignore_eos=True)]), lambda now: now.status == "in_progress")
    api.shell.run(command, batch.id, "--broker", api.broker)
    assert api.ended(batch).status == status


def test_deleting_the_input_does_not_harm_a_batch_that_has_yet_to_read_it(api):
    batch = api.submit([*[b"no"] * 20_000, line("last")])
    api.openai.files.delete(batch.input_file_id)
    with pytest.raises(openai.NotFoundError):
        api.openai.files.retrieve(batch.input_file_id)
    assert api.ended(batch).request_counts.model_dump() == {"total": 20_001, "completed": 1, "failed": 20_000}


def test_a_batch_of_embeddings(api):
    request = {"custom_id": "a", "method": "POST", "url": "/v1/embeddings", "body": {"input": ["a b", "c"]}}
    batch = api.ended(api.submit([request], "/v1/embeddings"))
    [output] = api.lines(batch.output_file_id)
    assert len(CreateEmbeddingResponse.model_validate(output["response"]["body"]).data) == 2


def test_the_lines_of_embeddings_keep_their_numbers_and_stay_on_one_line(api):
    request = {"custom_id": "é\u2028", "method": "POST", "url": "/v1/embeddings", "body": {"input": "a b c"}}
    batch = api.ended(api.submit([request, request | {"body": {"input": "\ud800"}}], "/v1/embeddings"))
    [output] = map(json.loads, api.openai.files.content(batch.output_file_id).text.splitlines())
    [live] = api.openai.embeddings.create(model="echo", input="a b c", encoding_format="float").data
    assert (output["custom_id"], output["response"]["body"]["data"][0]["embedding"]) == ("é\u2028", live.embedding)
    assert [each["response"]["status_code"] for each in api.lines(batch.error_file_id)] == [400]


def test_a_hosted_models_embeddings_stay_on_one_line_however_it_writes_them(shell):
    body = {"data": [{"embedding": [0.5, -1e-9]}], "usage": {"prompt_tokens": 1, "total_tokens": 1}}
    texts = {"indented": json.dumps(body, indent=2).replace("\n", "\r\n"), "broken": json.dumps(body)[:-1]}
    texts["raw"] = json.dumps(body | {"model": "\u2028"}, ensure_ascii=False)
    shell.env["OPENAI_API_KEY"] = KEY
    with MockServer() as server:
        server.trouble = lambda request: said_to(request) in texts and (200, texts[said_to(request)], {})
        api = serve(shell, "--base-url", server.url, model=("--model", NAME)).wait_for_a_worker()
        requests = [{"custom_id": f'"body": null {name}', "body": {"input": name}} for name in texts]
        batch = api.ended(api.submit(requests, "/v1/embeddings"))
    lines = map(json.loads, api.openai.files.content(batch.output_file_id).text.splitlines())
    bodies = {each["custom_id"].removeprefix('"body": null '): each["response"]["body"] for each in lines}
    assert (bodies["indented"], bodies["raw"]) == (body, body | {"model": "\u2028"})
    assert "data" not in bodies.get("broken", {})


def test_azures_routes_and_mistrals_lines_without_one_make_a_batch(api):
    azure, mistral = line("a", "from azure") | {"url": "/chat/completions"}, line("m", "from mistral", random_seed=1)
    batch = api.ended(api.submit([azure, {key: mistral[key] for key in ("custom_id", "body")}], "/chat/completions"))
    assert batch.endpoint == CHAT
    assert [said(each) for each in api.lines(batch.output_file_id)] == ["from azure", "from mistral"]


def test_lists_come_in_pages(api):
    batches = [api.submit([line("a")]) for _ in range(5)]
    newest_first = [batch.id for batch in reversed(batches)]
    page = api.openai.batches.list(limit=2)
    assert ([batch.id for batch in page.data], page.has_more) == (newest_first[:2], True)
    assert [batch.id for batch in page][:5] == newest_first

    inputs = [batch.input_file_id for batch in batches]
    for batch in batches:
        api.ended(batch)
    api.openai.files.delete(inputs[0])
    assert [
        file.id for file in api.openai.files.list(limit=3, order="asc", purpose="batch", after=inputs[0])
    ] == inputs[1:]
    assert {file.purpose for file in api.openai.files.list()} == {"batch", "batch_output"}


def test_a_file_comes_back_as_it_was_and_its_name_is_only_text(api):
    data, name = random.Random(0).randbytes(3 * 2**20), "../../escaped é;.jsonl"
    file = api.openai.files.create(file=(name, data), purpose="user_data")
    assert (file.filename, file.bytes) == (name, len(data))
    response = api.http.get(f"/v1/files/{file.id}/content")
    assert response.content == data
    assert response.headers["content-disposition"] == "attachment; filename*=UTF-8''..%2F..%2Fescaped%20%C3%A9%3B.jsonl"
    assert api.openai.files.delete(file.id).deleted
    for call in (api.openai.files.retrieve, api.openai.files.content, api.openai.files.delete):
        with pytest.raises(openai.NotFoundError):
            call(file.id)


def test_files_expire_when_asked_to(api):
    soon = {"anchor": "created_at", "seconds": 2}
    batch = api.ended(api.submit([line("a")], output_expires_after=soon))
    file = api.upload([b"a"], expires_after=soon)
    assert file.expires_at == file.created_at + 2
    for file_id in (file.id, batch.output_file_id):
        wait_until(lambda file_id=file_id: api.http.get(f"/v1/files/{file_id}").status_code == 404)


def test_wrong_calls_raise_the_right_class(api):
    done = api.ended(api.submit([line("a")]))
    good = {"input_file_id": done.input_file_id, "endpoint": CHAT, "completion_window": "24h"}
    for change in (
        {"endpoint": "/v1/videos"},
        {"completion_window": "soon"},
        {"metadata": {"k": "v" * 513}},
        {"input_file_id": done.output_file_id},
    ):
        with pytest.raises(openai.BadRequestError) as raised:
            api.openai.batches.create(**good | change)
        assert raised.value.param.startswith(*change)
    with pytest.raises(openai.NotFoundError):
        api.openai.batches.create(**good | {"input_file_id": "file-none"})
    with pytest.raises(openai.NotFoundError):
        api.openai.batches.retrieve(done.input_file_id)
    with pytest.raises(openai.ConflictError):
        api.openai.batches.cancel(done.id)
    with pytest.raises(openai.BadRequestError):
        api.openai.files.create(file=b"a", purpose="batch_output")
    with pytest.raises(openai.BadRequestError):
        api.openai.batches.list(limit=0)
    for key in good:
        assert api.http.post("/v1/batches", content=json.dumps(good | {key: "\ud800"}), headers=JSON).status_code == 400
    half = json.dumps(good | {"metadata": {"k": "\ud800"}})
    assert api.http.post("/v1/batches", content=half, headers=JSON).status_code == 400


def test_the_results_command_writes_a_batchs_own_lines_and_python_points_to_it(api):
    batch = api.ended(api.submit([line("good"), line("bad", max_tokens=0)]))
    lines = read_rows(api.shell.run("results", batch.id, "--broker", api.broker, status=3).stdout)
    assert [(each["custom_id"], each["response"]["status_code"]) for each in lines] == [("good", 200), ("bad", 400)]
    with Client(api.broker) as client, pytest.raises(JobError, match="promptmill results"):
        client.job(batch.id).result(0)


def test_openais_client_is_told_not_to_repeat_a_conflict(api):
    refusal = api.http.post(f"/v1/batches/{api.ended(api.submit([line('a')])).id}/cancel")
    assert (refusal.status_code, refusal.headers["X-Should-Retry"]) == (409, "false")


def test_a_file_runs_over_http_as_it_does_from_disk_and_the_dashboard_names_the_same_lines(shell):
    api = serve(shell).wait_for_a_worker()
    lines = [line("lower") | {"method": "post"}, b"", line("get") | {"method": "GET"}, b"", line("none") | {"body": 1}]
    batch = api.ended(api.submit(lines))
    (shell.folder / "in.jsonl").write_bytes(api.openai.files.content(batch.input_file_id).content)
    shell.run("submit", "in.jsonl", "--broker", api.broker, "--name", "from-disk")
    from_disk = read_rows(shell.run("results", "from-disk", "--broker", api.broker, status=3).stdout)
    over_http = api.lines(batch.output_file_id) + api.lines(batch.error_file_id)
    for rows in (from_disk, over_http):
        assert rows[0]["response"]["status_code"] == 200
        assert [row["error"]["message"].partition("line ")[2] for row in rows[1:]] == [
            "3: a batch line's method must be POST",
            "5: a batch line needs a body that is a JSON object",
        ]
    jobs = api.http.get("/dashboard/jobs").json()["jobs"]
    assert len(jobs) == 2
    for job in jobs:
        failures = api.http.get(f"/dashboard/jobs/{job['id']}/rows?show=failed").json()["rows"]
        assert [(each["where"][-6:], each["id"]) for each in failures] == [("line 3", "get"), ("line 5", "none")]
